"""Atomic, versioned files. Nothing here uses pickle."""

from labeldp_jax.storage.cache import cache_dir, cached
from labeldp_jax.storage.files import (
    checksum,
    digest,
    drafted,
    header,
    is_figure,
    read_arrays,
    read_json,
    write_arrays,
    write_bytes,
    write_figure,
    write_json,
)
from labeldp_jax.storage.outputs import check_lock, check_replaceable, locked
from labeldp_jax.storage.rows import (
    Rows,
    chunks,
    most_bytes,
    padded_batches,
    prefetched,
    take,
)
from labeldp_jax.storage.trees import flatten, under, unflatten
from labeldp_jax.storage.workspace import (
    Begun,
    Workspace,
    begun,
    has_run,
    open_workspace,
    stored_identity,
)
