"""A disk cache of arrays that can be computed again. Never put labels in it."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import platformdirs
import safetensors

from labeldp_jax import array_ops
from labeldp_jax.errors import StorageError
from labeldp_jax.storage import files

MAX_BYTES = 4 * 10**9


def cache_dir() -> Path:
    """Returns the folder for downloads and for what can be computed again."""
    chosen = os.environ.get("LABELDP_CACHE")
    return Path(chosen) if chosen else platformdirs.user_cache_path("labeldp_jax")


def trim(paths: Iterable[Path], most_bytes: int) -> None:
    """Deletes the files that were touched longest ago, until the rest fit."""
    for path in sorted(paths, key=lambda p: -p.stat().st_mtime):
        if (most_bytes := most_bytes - path.stat().st_size) < 0:
            path.unlink()


def _entries() -> Path:
    return cache_dir() / "features"


def _read(path: Path) -> files.Arrays:
    arrays = files.read_arrays(path)
    with contextlib.suppress(OSError):
        path.touch()
    return arrays


def _keep(name: str, arrays: files.Arrays) -> None:
    if sum(array.nbytes for array in arrays.values()) <= MAX_BYTES // 8:
        with contextlib.suppress(StorageError, OSError):
            files.write_arrays(_entries() / f"{name}.safetensors", arrays, private=True)
            trim(_entries().glob("*.safetensors"), MAX_BYTES)


def cached(name: str, compute: Callable[[], files.Arrays]) -> files.Arrays:
    """Returns `compute()`, which `name` must determine.

    A damaged entry is computed again, and a cache that cannot be written is skipped.
    """
    with contextlib.suppress(StorageError, OSError):
        return _read(_entries() / f"{name}.safetensors")
    arrays = compute()
    _keep(name, arrays)
    return arrays


def keep_rows(name: str, marks: np.ndarray, rows: np.ndarray) -> None:
    """Caches rows, each of which `name` and its own mark must determine."""
    as_bytes = marks.view(np.uint8)
    _keep(
        f"{name}-{array_ops.digest(as_bytes)[:16]}", {"marks": as_bytes, "rows": rows}
    )


def find_rows(name: str, marks: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fills `out` with the cached rows of the sorted `marks`, and tells which were found."""
    is_found = np.zeros(len(marks), bool)
    for path in _entries().glob(f"{name}-*.safetensors"):
        with contextlib.suppress(StorageError, OSError, safetensors.SafetensorError):
            with safetensors.safe_open(path, "numpy") as file:
                own = file.get_tensor("marks").view(marks.dtype)
            places = np.searchsorted(marks, own).clip(max=len(marks) - 1)
            if (is_wanted := marks[places] == own).any():
                out[places[is_wanted]] = _read(path)["rows"][is_wanted]
                is_found[places[is_wanted]] = True
    return is_found
