"""Spilling to disk: joins the parts of a large input in a memory-mapped temporary file.

The file has no name, so no other user can open it and no kill leaves it behind.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

import numpy as np
import pyarrow as pa

from labeldp_jax.array_ops import rows
from labeldp_jax.errors import StorageError

_Part = TypeVar("_Part", np.ndarray, pa.Table)


def _in_memory(parts: Iterator[_Part]) -> tuple[list[_Part], bool]:
    """Returns as many parts as memory should hold, and whether they are all."""
    kept, room = [], rows.max_bytes()
    for part in parts:
        kept.append(part)
        if (room := room - part.nbytes) < 0:
            return kept, False
    return kept, True


def _mapped(write: Callable[[IO[bytes]], None]) -> mmap.mmap:
    """Returns a read-only map of a temporary file that `write` has filled."""
    try:
        with tempfile.TemporaryFile() as file:
            write(file)
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise StorageError(
            f"Cannot keep the data in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder on a disk with room."
        ) from error


def _drained(kept: list[_Part], rest: Iterator[_Part]) -> Iterator[_Part]:
    """Yields `kept` and then `rest`, and frees each kept part as it goes."""
    while kept:
        yield kept.pop(0)
    yield from rest


def join_arrays(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenates one or more arrays of one type and one shape of row."""
    kept, is_all = _in_memory(parts := iter(parts))
    if is_all:
        return kept[0] if len(kept) == 1 else np.concatenate(kept)
    dtype, shape = kept[0].dtype, kept[0].shape[1:]
    content = _mapped(
        lambda file: file.writelines(p.tobytes() for p in _drained(kept, parts))
    )
    return np.frombuffer(content, dtype).reshape(-1, *shape)


def join_tables(parts: Iterable[pa.Table]) -> pa.Table:
    """Concatenates one or more tables of one schema."""
    kept, is_all = _in_memory(parts := iter(parts))
    if is_all:
        return pa.concat_tables(kept)

    def write(file: IO[bytes]) -> None:
        with pa.ipc.new_stream(file, kept[0].schema) as writer:
            for part in _drained(kept, parts):
                writer.write_table(part)

    return pa.ipc.open_stream(pa.py_buffer(_mapped(write))).read_all()
