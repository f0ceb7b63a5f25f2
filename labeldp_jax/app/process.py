"""Speed settings for the whole process, which the library applies only when asked."""

import contextlib
import ctypes
import platform

import jax

from labeldp_jax.storage import cache

_MAX_COMPILED_BYTES = 10**9
# glibc's M_ARENA_MAX, M_MMAP_MAX and M_TRIM_THRESHOLD.
_MALLOC_OPTIONS = {-8: 1, -4: 0, -1: 2**31 - 1}


def _keep_compiled() -> None:
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = cache.cache_dir() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # What is in it will be run. Another user's folder fails here.
        folder.chmod(0o700)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # JAX's own limit would read the whole folder at every write.
        cache.trim(folder.glob("*-cache"), _MAX_COMPILED_BYTES)


def setup() -> None:
    """Turns on process-wide speed settings, as the `labeldp` command does. Call it first.

    Compiled programs are kept in the cache folder, unless JAX has one already. On Linux,
    freed memory is kept for reuse: XLA would otherwise fault its pages in at every step.
    """
    _keep_compiled()
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
