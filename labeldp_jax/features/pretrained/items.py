"""What an encoder takes: texts, image files, or the rows of an array."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import xxhash

from labeldp_jax.data.order import row_hashes

Items: TypeAlias = Sequence[str] | Sequence[Path] | np.ndarray

Bar = Callable[[str, int], contextlib.AbstractContextManager[Callable[[], None]]]
"""Maps a title and a total to a progress bar, which yields what advances it by one."""


@contextlib.contextmanager
def no_bar(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Shows nothing."""
    yield lambda: None


class Embedder(Protocol):
    """A fixed function from an item to a vector, which is the first step of a model."""

    @property
    def about(self) -> str:
        """What it is, in a few words."""

    def vectors(self, items: Items) -> np.ndarray:
        """Returns float32[items, width]."""

    def describe(self) -> dict[str, Any]:
        """Returns what a saved model keeps of it."""

    def showing(self, bar: Bar) -> "Embedder":
        """Returns it with a progress bar."""

    def for_private_items(self) -> "Embedder":
        """Returns one that encodes each item by itself, and caches none."""


def hashes(items: Items) -> np.ndarray:
    """Returns a uint64 of each item's content."""
    if not isinstance(items, Sequence):
        return row_hashes(items)
    contents = (i.read_bytes() if isinstance(i, Path) else i.encode() for i in items)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64, len(items))
