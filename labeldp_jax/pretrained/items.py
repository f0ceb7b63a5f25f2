"""The `Embedder` protocol, and the items that it takes: texts, image files, or rows."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from labeldp_jax.data.pictures import File

Item: TypeAlias = str | File | np.ndarray
Items: TypeAlias = Sequence[str] | Sequence[File] | np.ndarray

Bar = Callable[[str, int], contextlib.AbstractContextManager[Callable[[], None]]]
"""Maps a title and a total to a progress bar, which yields what advances it by one."""


class Embedder(Protocol):
    """A fixed function from an item to a vector, which is the first step of a model."""

    @property
    def description(self) -> str:
        """The embedder in a few words, for messages."""

    def vectors(self, items: Items) -> np.ndarray:
        """Returns one vector an item, float32[items, width]."""

    def describe(self) -> dict[str, Any]:
        """Returns the JSON by which a saved model identifies the embedder."""

    def showing(self, bar: Bar) -> "Embedder":
        """Returns a copy that reports its progress to `bar`."""

    def for_private_items(self) -> "Embedder":
        """Returns a copy that encodes each item by itself, and caches none."""

    def for_pairs(self) -> "Embedder":
        """Returns a copy for the items of preferences, which may differ only at their ends."""


def _content(item: Item) -> bytes:
    if isinstance(item, File):
        return item.read_bytes()
    return item.encode() if isinstance(item, str) else item.tobytes()


class Distinct(NamedTuple):
    """The different items, in an order that their content alone decides.

    Attributes:
      hashes: Their hashes, sorted. Were two to collide, the items' order would choose one.
      rows: Where each of them is among the items.
      places: Where each item is among them.
    """

    hashes: np.ndarray
    rows: np.ndarray
    places: np.ndarray

    @classmethod
    def of(cls, items: Items) -> "Distinct":
        """Returns the distinct ones of `items`, reading each once."""
        contents = (_content(items[row]) for row in range(len(items)))
        hashes = np.array([hashlib.sha256(c).digest()[:16] for c in contents], "S16")
        return cls(*np.unique(hashes, return_index=True, return_inverse=True))
