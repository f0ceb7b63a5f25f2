"""Atomic writes: a file appears whole or not at all, even if the writer is killed.

A draft lies in a temporary folder beside its destination. Only its owner can open that folder, so
the draft can have its final mode from the start.
"""

import contextlib
import errno
import functools
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from labeldp_jax.errors import StorageError

_ABANDONED_SECONDS = 3600  # Since a draft was last written to.


def remove(draft: Path) -> None:
    """Removes a draft's folder, or the single file that earlier versions left."""
    shutil.rmtree(draft, ignore_errors=True)
    draft.unlink(missing_ok=True)


def _sweep(path: Path) -> None:
    """Removes what killed writers of `path` have left."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.????????.draft"):
        with contextlib.suppress(OSError):
            written = max(part.stat().st_mtime for part in (draft, *draft.glob("*")))
            if time.time() - written > _ABANDONED_SECONDS:
                remove(draft)


@contextlib.contextmanager
def _draft(path: Path, *, private: bool = False) -> Iterator[IO[bytes]]:
    """Yields a file that is gone afterwards, unless it was moved."""
    mode = 0o600 if private else 0o666
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep(path)
        with (
            tempfile.TemporaryDirectory(
                ".draft", f".{path.name}.", path.parent
            ) as folder,
            open(
                Path(folder, "part"), "xb", opener=functools.partial(os.open, mode=mode)
            ) as file,
        ):
            yield file
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}."
        ) from error


def _finished(file: IO[bytes]) -> Path:
    """Syncs and closes a draft, which is where a full disk shows. Returns its path."""
    file.flush()
    os.fsync(file.fileno())
    file.close()
    return Path(file.name)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_to_new(draft: Path, path: Path) -> None:
    """Names a draft `path`, and raises if that exists."""
    try:
        os.link(draft, path)  # Unlike a rename, it fails if another writer came first.
    except OSError:  # Or if the file system has no links.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        draft.replace(path)


@contextlib.contextmanager
def drafted(path: Path, *, private: bool = False) -> Iterator[IO[bytes]]:
    """Yields a file that becomes `path` whole or not at all, and durably."""
    with _draft(path, private=private) as file:
        yield file
        _finished(file).replace(path)
        _sync_folder(path.parent)


@contextlib.contextmanager
def drafted_with_sidecar(
    path: Path, sidecar: Path
) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields a new file, and one beside it that describes it. Both appear, or neither.

    No system call names two files, so a kill between two calls can leave `path` without its own
    sidecar. The reverse cannot happen: `path` is named first, which only one writer can do.
    """
    with _draft(path) as main, _draft(sidecar) as side:
        yield main, side
        first, second = _finished(main), _finished(side)
        _move_to_new(first, path)
        try:
            second.replace(sidecar)
            _sync_folder(path.parent)
        except BaseException:
            for written in (sidecar, path):
                written.unlink(missing_ok=True)
            raise
