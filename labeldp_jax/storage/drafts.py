"""Makes files appear whole or not at all, even if the writer is killed.

On Linux a draft has no name until it is whole, so it vanishes with its process. Elsewhere
it is a hidden file that its owner alone can read, and that the next write clears away. A
writer holds a lock on its draft, which tells it from one that was left behind.
"""

import contextlib
import errno
import glob
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from labeldp_jax.errors import StorageError

_OWNER_ONLY = 0o600


def _lock(file: IO[bytes], *, wait: bool) -> None:
    """Locks until the file is closed. Windows needs none: it removes no open file.

    Raises:
      BlockingIOError: if another holds the lock, and `wait` is false.
    """
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:  # A file system without locks must still be writable.
        if isinstance(error, BlockingIOError) or not wait:
            raise


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove_locked(file: IO[bytes], path: Path) -> None:
    if sys.platform == "win32":
        file.close()
    path.unlink(missing_ok=True)


def _clear_abandoned(path: Path) -> None:
    """Removes the drafts of `path` that no writer holds."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.draft"):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            _lock(file, wait=False)
            _remove_locked(file, draft)


def _hidden_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")


def _create(path: Path, mode: int) -> IO[bytes]:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def _open_nameless(folder: Path, mode: int) -> IO[bytes] | None:
    """Returns None where the system has no such files."""
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    except (AttributeError, OSError):
        return None
    return os.fdopen(descriptor, "wb")


def _open_hidden(path: Path) -> tuple[IO[bytes], Path]:
    while True:
        name = _hidden_name(path)
        file = _create(name, _OWNER_ONLY)
        _lock(file, wait=True)
        if _is_at(file, name):  # Until it was locked, it passed for abandoned.
            return file, name
        file.close()


def _granted(path: Path, mode: int) -> int:
    """Returns what the umask, or the folder's own rule, leaves of `mode`."""
    probe = _hidden_name(path)
    try:
        with _create(probe, mode) as file:
            return stat.S_IMODE(os.fstat(file.fileno()).st_mode)
    finally:
        probe.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))


class _Draft:
    """An open file that is to become `path`."""

    def __init__(self, path: Path, *, private: bool = False) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(path)
        mode = _OWNER_ONLY if private else 0o666
        self.path = path
        self._name: Path | None = None
        if nameless := _open_nameless(path.parent, mode):
            self.file = nameless
            self._mode = stat.S_IMODE(os.fstat(nameless.fileno()).st_mode)
        else:
            self._mode = _granted(path, mode)
            self.file, self._name = _open_hidden(path)

    def sync(self) -> None:
        """Puts the content on the disk, which is where a full disk shows."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def _link_nameless(self, name: Path) -> None:
        descriptor = self.file.fileno()
        # The absolute path overrides `src_dir_fd`, which makes Python follow the link.
        os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)

    def _take_name(self) -> Path:
        """Gives a nameless draft a hidden name; where links fail, by copying it."""
        name = _hidden_name(self.path)
        try:
            os.fchmod(self.file.fileno(), _OWNER_ONLY)
            _lock(self.file, wait=True)
            self._link_nameless(name)
            self._name = name
        except OSError:
            with self.file as nameless:
                self.file, self._name = _open_hidden(self.path)
                with os.fdopen(nameless.fileno(), "rb", closefd=False) as content:
                    content.seek(0)
                    shutil.copyfileobj(content, self.file)
            self.sync()
        return self._name

    def publish(self, *, replace: bool) -> None:
        """Makes the synced draft `path`."""
        if self._name is None:
            with contextlib.suppress(OSError):  # A link replaces nothing.
                self._link_nameless(self.path)
                return
        if not replace:
            _check_absent(self.path)
        name = self._name or self._take_name()
        if sys.platform == "win32":  # It renames no open file.
            self.file.close()
        if replace:
            name.replace(self.path)
        else:
            try:
                os.link(name, self.path)  # Fails if another writer came first.
            except OSError:  # Or if the file system has no links.
                _check_absent(self.path)
                name.replace(self.path)
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            self.path.chmod(self._mode)

    def close(self) -> None:
        """Leaves nothing but what was published."""
        with contextlib.suppress(OSError):  # Only a failed draft has more to flush.
            self.file.close()
        if self._name is not None:
            self._name.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}."
        ) from error


@contextlib.contextmanager
def drafted(
    path: Path, *, private: bool = False, replace: bool = True
) -> Iterator[IO[bytes]]:
    """Yields a file that becomes `path` whole or not at all, and durably."""
    with _writing(path), contextlib.closing(_Draft(path, private=private)) as draft:
        yield draft.file
        draft.sync()
        draft.publish(replace=replace)
        _sync_folder(path.parent)


def _clear_stale(sidecar: Path, path: Path) -> None:
    """Removes a sidecar whose file is gone, and never one that another writer just made."""
    try:
        file = sidecar.open("rb")
    except (FileNotFoundError, PermissionError):
        return
    with file:
        _lock(file, wait=True)
        _check_absent(path)
        if _is_at(file, sidecar):
            _remove_locked(file, sidecar)
            _sync_folder(sidecar.parent)


@contextlib.contextmanager
def drafted_with_sidecar(
    path: Path, sidecar: Path
) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields a new file, and one beside it that describes it. Both appear, or neither.

    No system call names two files, so a kill between two calls can leave `path` alone. The
    sidecar is never left alone, nor beside another writer's file: `path` is named first,
    which only one writer can do.
    """
    with (
        _writing(path),
        contextlib.closing(_Draft(path)) as main,
        contextlib.closing(_Draft(sidecar)) as side,
    ):
        yield main.file, side.file
        main.sync()
        side.sync()
        _clear_stale(sidecar, path)
        main.publish(replace=False)
        try:
            side.publish(replace=True)
            _sync_folder(path.parent)
        except BaseException:
            with contextlib.suppress(OSError):
                sidecar.unlink()
            path.unlink()
            raise
