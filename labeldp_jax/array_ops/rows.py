"""Lazy arrays, for data too large to copy: they stay where they are, and are read in batches."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from labeldp_jax._exports import Deferred
from labeldp_jax.errors import SettingsError

if TYPE_CHECKING:
    from labeldp_jax.runtime import devices
else:
    devices = Deferred("labeldp_jax.runtime.devices")


_VALUES_PER_CHUNK = 2**22
_AHEAD = 4
_CGROUP_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)
_Item = TypeVar("_Item")
_Loaded = TypeVar("_Loaded")


def _memory() -> int:
    """Returns the bytes of memory that this process may use."""
    if os.name != "posix":
        return 2**33
    import resource

    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_DATA)[0],
    ]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def max_bytes() -> int:
    """Returns the size above which data stream: $LABELDP_STREAM_MB, or an eighth of memory."""
    if not (megabytes := os.environ.get("LABELDP_STREAM_MB")):
        return _memory() // 8
    if not megabytes.isdecimal():
        raise SettingsError(
            f"LABELDP_STREAM_MB must be a whole number, got {megabytes!r}."
        )
    return int(megabytes) * 10**6


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A read-only array whose rows are made on demand. Indexing gives a plain array.

    Attributes:
      read: Maps a vector of indices to those rows.
    """

    read: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> Rows:
        """Wraps an array, which may be memory-mapped."""
        return cls(np.asarray(array).__getitem__, array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ArrayLike | slice) -> np.ndarray:
        if isinstance(index, tuple):
            raise TypeError("Rows are indexed along their first axis alone.")
        rows = (
            np.arange(*index.indices(len(self)))
            if isinstance(index, slice)
            else np.asarray(index)
        )
        if rows.dtype == bool:
            rows = np.flatnonzero(rows)
        if not rows.size:
            return np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        return self.read(rows.ravel()).reshape(*rows.shape, *self.shape[1:])

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> Rows:
        """Returns the rows with `change` applied, which must treat each row alone."""
        like = change(self[:1])
        return Rows(
            lambda rows: change(self.read(rows)),
            (len(self), *like.shape[1:]),
            like.dtype,
        )

    def reshape(self, _: int, *shape: int) -> Rows:
        """Returns the rows in another shape. The first argument is their number."""
        return self.map(lambda batch: batch.reshape(len(batch), *shape))

    def astype(self, dtype: DTypeLike, *, copy: bool = False) -> Rows:
        """Returns the rows in another type."""
        return self.map(lambda batch: batch.astype(dtype, copy=False))


def take(x: Any, rows: np.ndarray) -> Any:
    """Returns `x[rows]` for a vector of indices. `Rows` stay lazy."""
    if not isinstance(x, Rows):
        return x[rows]
    return Rows(lambda wanted: x.read(rows[wanted]), (len(rows), *x.shape[1:]), x.dtype)


def chunks(x: np.ndarray | Rows) -> Iterator[np.ndarray]:
    """Yields an array or `Rows` in order, a few million values at a time."""
    size = max(1, _VALUES_PER_CHUNK // max(math.prod(x.shape[1:]), 1))
    return (x[start : start + size] for start in range(0, len(x), size))


def padded_batches(x: np.ndarray | Rows, size: int) -> Iterator[np.ndarray]:
    """Yields `x` in batches of one size; the last is filled with copies of its last row."""
    for start in range(0, len(x), size):
        yield x[np.minimum(np.arange(start, start + size), len(x) - 1)]


def prefetched(
    load: Callable[[_Item], _Loaded], items: Iterable[_Item]
) -> Iterator[_Loaded]:
    """Yields `load(item)` in order, while threads load the next few."""
    load = devices.on_same_default(load)
    with futures.ThreadPoolExecutor(_AHEAD) as pool:
        waiting: collections.deque[futures.Future[_Loaded]] = collections.deque()
        for item in items:
            waiting.append(pool.submit(load, item))
            if len(waiting) > _AHEAD:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
