"""The run store: a run's private folder, from which it resumes without drawing its noise again."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax._exports import Deferred
from labeldp_jax.base import Json, Store
from labeldp_jax.errors import StorageError
from labeldp_jax.storage import drafts, files, outputs

if TYPE_CHECKING:
    from labeldp_jax.runtime import hosts
else:
    hosts = Deferred("labeldp_jax.runtime.hosts")


_RUN, _LOCK, _DRAFTS = "run.json", "lock", ".*.draft"


class RunStore(Store):
    """Named sets of arrays in a private folder. Without a folder it keeps nothing.

    Of several hosts only the leader has the folder, and all get what it has.

    Attributes:
      folder: Where it keeps them.
      is_alone: Whether this host makes the run without any others of its job.
    """

    def __init__(self, folder: Path | None = None, *, is_alone: bool = False) -> None:
        self.folder = folder
        self.is_alone = is_alone

    def by_leader(
        self, action: Callable[[], files.Arrays | None]
    ) -> files.Arrays | None:
        """Calls `action` on the run's first host, and returns its arrays on all of them."""
        return action() if self.is_alone else hosts.by_leader(action)

    @property
    def is_lasting(self) -> bool:
        return self.folder is not None

    def _read(self, name: str) -> files.Arrays | None:
        if self.folder is None:
            return None
        path = self.folder / f"{name}.safetensors"
        return files.read_arrays(path) if path.exists() else None

    def _write(self, name: str, arrays: Mapping[str, ArrayLike]) -> None:
        if self.folder is not None:
            files.write_arrays(
                self.folder / f"{name}.safetensors", arrays, private=True
            )

    def get(self, name: str) -> files.Arrays | None:
        """Returns the arrays last stored under `name`, if any."""
        return self.by_leader(lambda: self._read(name))

    def put(self, name: str, arrays: Mapping[str, ArrayLike]) -> None:
        """Stores `arrays` under `name`."""
        self.by_leader(lambda: self._write(name, arrays))

    def drop(self, name: str) -> None:
        """Removes what `put` stored under `name`, if anything."""
        if self.folder is not None:
            (self.folder / f"{name}.safetensors").unlink(missing_ok=True)

    def _listed(self, name: str, stored: files.Arrays | None) -> files.Arrays | None:
        """Notes in the run's file that `stored` was drawn, or checks that nothing was."""
        if self.folder is None:
            return stored
        run = files.read_json(self.folder / _RUN, "run")
        if stored is None and name in run["drawn"]:
            raise StorageError(
                f"{self.folder} has lost {name}.safetensors. Restore it, or "
                "start a new run, which spends epsilon again."
            )
        if stored is not None and name not in run["drawn"]:
            run["drawn"].append(name)
            files.write_json(self.folder / _RUN, "run", run, private=True)
        return stored

    def once(self, name: str, compute: Callable[[], ArrayLike]) -> np.ndarray:
        """Returns the array stored under `name`, calling `compute` only the first time.

        The array is on disk, and listed in the run's file, before anything can use
        it. If it later goes missing the run stops, and does not draw it again. Every host
        calls `compute`, which may need them all, but only the leader's array is kept or used.
        """
        stored = self.by_leader(lambda: self._listed(name, self._read(name)))
        if stored is None:
            drawn = {"value": np.asarray(compute())}

            def keep() -> files.Arrays | None:
                self._write(name, drawn)
                return self._listed(name, drawn)

            stored = self.by_leader(keep)
        assert stored is not None
        return stored["value"]


def has_run(folder: Path | None) -> bool:
    """Tells whether a run has begun in this private folder."""
    return folder is not None and (folder / _RUN).exists()


def stored_identity(folder: Path | None) -> Json | None:
    """Returns the settings and data digests of the run begun in `folder`, if there is one."""
    if folder is None or not has_run(folder):
        return None
    return files.read_json(folder / _RUN, "run")["identity"]


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Makes the folder its owner's alone, and locks it against a second process."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        foreign = [
            p for p in folder.iterdir() if p.name != _LOCK and not p.match(_DRAFTS)
        ]
        if has_run(folder):
            # Raises if the file is another program's, with the same name.
            files.read_json(folder / _RUN, "run")
        elif foreign:
            raise StorageError(
                f"{folder} holds other files. Choose an empty or new private folder."
            )
        outputs.check_lock(folder / _LOCK)
        folder.chmod(0o700)
        lock = filelock.FileLock(folder / _LOCK, timeout=0, mode=0o600)
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(f"Another run is using {folder}. Wait for it.") from None
    except OSError as error:
        raise StorageError(f"Cannot use {folder}: {error.strerror}.") from error
    return lock


def _as_integers(classes: Iterable[str]) -> list[int] | None:
    """Returns classes as version 0.1 stored them, for which "01" was the number 1."""
    try:
        return [int(name, 10) for name in classes]
    except (TypeError, ValueError):
        return None


def _begin(folder: Path, identity: Mapping[str, object]) -> None:
    """Checks the run's file against `identity`, or writes it if the run is new."""
    now = json.loads(json.dumps(identity))
    if (before := stored_identity(folder)) is not None:
        numbers = _as_integers(now.get("classes"))
        if numbers and numbers == before.get("classes"):
            now["classes"] = numbers
        # A setting that a later version adds is None unless the user sets it.
        # The digest of the features covers an encoder's revision, which older folders lack.
        names = (before.keys() | now.keys()) - {"revision"}
        if changed := sorted(n for n in names if before.get(n) != now.get(n)):
            raise StorageError(
                f"{folder} belongs to a run with other {', '.join(changed)}. Repeat "
                "that run's data and settings, or choose a new folder, which "
                "spends epsilon again."
            )
    else:
        run = {"identity": now, "drawn": []}
        files.write_json(folder / _RUN, "run", run, private=True)
    for draft in folder.glob(_DRAFTS):
        drafts.remove(draft)


def _check_hosts_agree(folder: Path | None, identity: Mapping[str, object]) -> None:
    """Raises unless all hosts describe one run, and the leader has any folder of it."""
    hosts.check_same({**identity, "private folder": folder is None})
    if folder is None:
        return
    begun = hosts.poll(has_run(folder))
    if begun.any() and not begun[0]:
        raise StorageError(
            f"{folder} is on host {begun.argmax()}, and host 0 would draw the noise "
            "again. Move the folder to host 0."
        )


@contextlib.contextmanager
def open_store(
    folder: Path | None, identity: Mapping[str, object], *, is_alone: bool = False
) -> Iterator[RunStore]:
    """Opens the private folder of the run that `identity` describes, on all its hosts.

    Args:
      is_alone: Whether this host makes the run without any others of its job.

    Raises:
      StorageError: if the folder belongs to a run with other data or settings.
    """
    if not is_alone:
        _check_hosts_agree(folder, identity)
    if folder is None:
        yield RunStore(is_alone=is_alone)
        return
    with contextlib.ExitStack() as held:
        with contextlib.nullcontext() if is_alone else hosts.all_or_none():
            store = RunStore()
            if hosts.is_leader():
                held.callback(_lock(folder).release)
                _begin(folder, identity)
                store = RunStore(folder, is_alone=is_alone)
        yield store
