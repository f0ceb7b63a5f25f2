"""Atomic, versioned files. Nothing here uses pickle."""

from labeldp_jax.storage.cache import cache_dir, cached
from labeldp_jax.storage.files import (
    drafted,
    header,
    is_figure,
    parse_json,
    read_arrays,
    read_json,
    write_arrays,
    write_bytes,
    write_figure,
    write_json,
)
from labeldp_jax.storage.outputs import check_lock, check_replaceable, locked
