"""Progress reports on standard error."""

import contextlib
import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator

from labeldp_jax import errors
from labeldp_jax.base import Json, Progress
from labeldp_jax.runtime import hosts

_SECONDS_BETWEEN_LINES = 60


@dataclasses.dataclass(eq=False)
class ConsoleProgress(Progress):
    """Prints lines and, on a terminal, a bar; or, when disabled, nothing.

    Attributes:
      callback: Gets each entry of a history, whether or not anything is printed.
      recorded: The entries that it has had.
      clock: Gives the time in seconds.
    """

    enabled: bool = False
    callback: Callable[[Json], object] | None = None
    recorded: list[Json] = dataclasses.field(default_factory=list, repr=False)
    clock: Callable[[], float] = time.monotonic
    _retitle: Callable[[str], None] | None = dataclasses.field(default=None, init=False)
    _status_time: float = dataclasses.field(default=-math.inf, init=False)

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

    def status(self, text: str) -> None:
        """Shows the line beside the bar. Without a bar it prints at most one a minute."""
        if self._retitle is not None:
            self._retitle(errors.printable(text))
        elif (now := self.clock()) - self._status_time >= _SECONDS_BETWEEN_LINES:
            self._status_time = now
            self.say(text)

    def _by_lines(self, title: str, total: int, done: int) -> Callable[[], None]:
        """Returns what advances a bar that a log cannot show, and says the time left."""
        counter = itertools.count()
        first = said = self.clock()

        def advance() -> None:
            nonlocal first, said
            now = self.clock()
            if not (timed := next(counter)):  # The first step compiles.
                first = now
            elif now - said >= _SECONDS_BETWEEN_LINES:
                said, reached = now, done + timed + 1
                minutes = math.ceil((total - reached) * (now - first) / timed / 60)
                self.say(f"{title}: {reached / total:.0%}, about {minutes} min left")

        return advance

    @contextlib.contextmanager
    def bar(
        self, title: str, total: int, done: int = 0
    ) -> Iterator[Callable[[], None]]:
        """Shows a bar with the time left, and yields the function that advances it by one."""
        if not (self.enabled and hosts.is_leader() and sys.stderr.isatty()):
            yield self._by_lines(title, total, done)
            return
        from rich import console, markup, progress

        with progress.Progress(
            console=console.Console(stderr=True), transient=True, redirect_stdout=False
        ) as display:
            task = display.add_task(title, total=total, completed=done)
            outer = self._retitle
            self._retitle = lambda text: display.update(
                task, description=markup.escape(text)
            )
            try:
                yield lambda: display.advance(task)
            finally:
                self._retitle = outer
