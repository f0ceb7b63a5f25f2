"""Progress reports on standard error."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator

from labeldp_jax import errors
from labeldp_jax.base import Progress
from labeldp_jax.runtime import hosts


@dataclasses.dataclass(frozen=True)
class ConsoleProgress(Progress):
    """Prints lines and, on a terminal, a bar; or, when disabled, nothing."""

    enabled: bool = False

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
