"""The core's types for what it leaves to its caller: storing, caching and reporting progress.

Each default does nothing, so a method in a notebook only computes. `fit` passes subclasses
that write to a run's private folder and to the terminal.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Json = dict[str, Any]
Arrays = dict[str, np.ndarray]

Cache = Callable[[str, Callable[[], Arrays]], Arrays]
"""Maps a name, and a function whose result that name determines, to that result."""


class Store:
    """Named arrays that a resumed run must find unchanged. This one keeps nothing."""

    @property
    def is_lasting(self) -> bool:
        """Whether what is put here outlives the process."""
        return False

    def get(self, name: str) -> Arrays | None:
        """Returns the arrays last stored under `name`, if any."""
        return None

    def put(self, name: str, arrays: Mapping[str, ArrayLike]) -> None:
        """Stores `arrays` under `name`."""

    def drop(self, name: str) -> None:
        """Removes what `put` stored under `name`, if anything."""

    def once(self, name: str, compute: Callable[[], ArrayLike]) -> np.ndarray:
        """Returns the array stored under `name`, calling `compute` only if there is none."""
        return np.asarray(compute())


class Progress:
    """Where a long computation says what it is doing. This one is silent."""

    def say(self, text: str) -> None:
        """Reports a line."""

    def status(self, text: str) -> None:
        """Reports a line that the next of its kind outdates, such as an epoch's loss."""
        self.say(text)

    def record(self, figures: Json) -> None:
        """Reports an epoch's entry of the history, all of which may be published."""

    @contextlib.contextmanager
    def bar(
        self, title: str, total: int, done: int = 0
    ) -> Iterator[Callable[[], None]]:
        """Shows a bar, and yields the function that advances it by one."""
        yield lambda: None

    def announced(
        self, title: str, total: int
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Returns `bar`, and prints a line too, since a log shows no bar."""
        if total > 1:
            self.say(f"{title}: {total:,}")
        return self.bar(title, total)
