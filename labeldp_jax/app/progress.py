"""Progress reports on standard error."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator

from labeldp_jax import errors
from labeldp_jax.base import Json, Progress
from labeldp_jax.runtime import hosts


@dataclasses.dataclass(frozen=True)
class ConsoleProgress(Progress):
    """Prints lines and, on a terminal, a bar; or, when disabled, nothing.

    Attributes:
      callback: Gets each entry of a history, whether or not anything is printed.
      recorded: The entries that it has had.
    """

    enabled: bool = False
    callback: Callable[[Json], object] | None = None
    recorded: list[Json] = dataclasses.field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if self.enabled not in (True, False, None):
            raise errors.SettingsError(
                f"progress is True or False, got {self.enabled!r}. To get each epoch's "
                "figures, give fit a callback."
            )
        if not (self.callback is None or callable(self.callback)):
            raise errors.SettingsError(
                f"callback must be a function, got {self.callback!r}."
            )

    def record(self, figures: Json) -> None:
        self.recorded.append(figures)
        if self.callback is not None and hosts.is_leader():
            self.callback(dict(figures))

    def say(self, text: str) -> None:
        """Prints a line."""
        if self.enabled and hosts.is_leader():
            print(errors.printable(text), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def bar(
        self, title: str, total: int, done: int = 0
    ) -> Iterator[Callable[[], None]]:
        """Shows a bar, and yields the function that advances it by one."""
        if not (self.enabled and hosts.is_leader() and sys.stderr.isatty()):
            yield lambda: None
            return
        from rich import console, progress

        with progress.Progress(
            console=console.Console(stderr=True), transient=True, redirect_stdout=False
        ) as display:
            task = display.add_task(title, total=total, completed=done)
            yield lambda: display.advance(task)
