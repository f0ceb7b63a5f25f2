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
    if configured := os.environ.get("LABELDP_CACHE"):
        return Path(configured)
    return platformdirs.user_cache_path("labeldp_jax")


def trim(paths: Iterable[Path], max_bytes: int) -> None:
    """Deletes the files that were touched longest ago, until the rest fit."""
    for path in sorted(paths, key=lambda p: -p.stat().st_mtime):
        if (max_bytes := max_bytes - path.stat().st_size) < 0:
            path.unlink()


def _folder() -> Path:
    return cache_dir() / "features"


def _read(path: Path) -> files.Arrays:
    """Returns an entry's arrays, and marks it as recently used."""
    arrays = files.read_arrays(path)
    with contextlib.suppress(OSError):
        path.touch()
    return arrays


def _write(name: str, arrays: files.Arrays) -> None:
    """Stores an entry unless it is very large, and evicts the least recently used."""
    if sum(array.nbytes for array in arrays.values()) <= MAX_BYTES // 8:
        with contextlib.suppress(StorageError, OSError):
            files.write_arrays(_folder() / f"{name}.safetensors", arrays, private=True)
            trim(_folder().glob("*.safetensors"), MAX_BYTES)


def cached(name: str, compute: Callable[[], files.Arrays]) -> files.Arrays:
    """Returns `compute()`, which `name` must determine.

    A damaged entry is computed again, and a cache that cannot be written is skipped.
    """
    with contextlib.suppress(StorageError, OSError):
        return _read(_folder() / f"{name}.safetensors")
    arrays = compute()
    _write(name, arrays)
    return arrays


def keep_rows(name: str, hashes: np.ndarray, rows: np.ndarray) -> None:
    """Caches `rows`, each of which must follow from `name` and its entry of `hashes`."""
    as_bytes = hashes.view(np.uint8)
    _write(
        f"{name}-{array_ops.digest(as_bytes)[:16]}", {"marks": as_bytes, "rows": rows}
    )


def find_rows(name: str, hashes: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fills `out` with the cached rows of the sorted `hashes`. Returns bool[rows] of hits."""
    is_found = np.zeros(len(hashes), bool)
    for path in _folder().glob(f"{name}-*.safetensors"):
        with contextlib.suppress(StorageError, OSError, safetensors.SafetensorError):
            with safetensors.safe_open(path, "numpy") as file:
                stored_hashes = file.get_tensor("marks").view(hashes.dtype)
            places = np.searchsorted(hashes, stored_hashes).clip(max=len(hashes) - 1)
            if (is_wanted := hashes[places] == stored_hashes).any():
                out[places[is_wanted]] = _read(path)["rows"][is_wanted]
                is_found[places[is_wanted]] = True
    return is_found
