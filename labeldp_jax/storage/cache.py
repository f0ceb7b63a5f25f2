"""A disk cache of arrays that can be computed again. Never put labels in it."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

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


def cached(name: str, compute: Callable[[], files.Arrays]) -> files.Arrays:
    """Returns `compute()`, which `name` must determine.

    A damaged entry is computed again, and a cache that cannot be written is skipped.
    """
    path = cache_dir() / "features" / f"{name}.safetensors"
    with contextlib.suppress(StorageError, OSError):
        arrays = files.read_arrays(path)
        with contextlib.suppress(OSError):
            path.touch()
        return arrays
    arrays = compute()
    if sum(array.nbytes for array in arrays.values()) <= MAX_BYTES // 8:
        with contextlib.suppress(StorageError, OSError):
            files.write_arrays(path, arrays, private=True)
            trim(path.parent.glob("*.safetensors"), MAX_BYTES)
    return arrays
