"""Overwrite guards and file locks, for a command's outputs."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from labeldp_jax.errors import StorageError


def _is_same(first: Path, second: Path) -> bool:
    """Tells whether two paths name one file, through links, even if it does not exist yet."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def check_replaceable(
    path: str | os.PathLike[str],
    inputs: Iterable[object],
    is_ours: Callable[[Path], object],
) -> None:
    """Raises unless a command may write the file `path`.

    Args:
      path: The output.
      inputs: What the command reads. Those that are not paths, such as None, are passed over.
      is_ours: Tells whether a file is the command's own earlier output. One that it
        cannot read is not.
    """
    path = Path(path)
    for source in inputs:
        if isinstance(source, str | os.PathLike) and _is_same(path, Path(source)):
            raise StorageError(
                f"{path} is an input, and writing there would replace it. "
                "Choose another name."
            )
    if not os.path.lexists(path):
        return
    try:
        is_replaceable = path.is_file() and is_ours(path)
    except (OSError, ValueError):
        is_replaceable = False
    if not is_replaceable:
        raise StorageError(
            f"{path} exists, and is not this command's earlier output. "
            "Choose another name, or remove it."
        )


def check_lock(path: Path) -> None:
    """Raises if taking a lock would empty a file. Our own locks hold nothing."""
    if path.is_symlink() or _size(path):
        raise StorageError(
            f"{path} is in the way of a lock. Choose another folder, or remove it."
        )


@contextlib.contextmanager
def locked(path: Path, *, private: bool = False) -> Iterator[None]:
    """Waits for any other holder of the lock `path`. A killed one holds nothing."""
    lock = filelock.FileLock(path, mode=0o600) if private else filelock.FileLock(path)
    try:
        lock.acquire()
    except OSError as error:
        raise StorageError(f"Cannot lock {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
