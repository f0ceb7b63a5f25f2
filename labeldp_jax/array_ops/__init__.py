"""Array operations that all of the library shares: checks, digests, batches and pytrees."""

from labeldp_jax.array_ops.checks import check_features, check_votes
from labeldp_jax.array_ops.digests import checksum, digest
from labeldp_jax.array_ops.order import canonical_order
from labeldp_jax.array_ops.rows import (
    Rows,
    chunks,
    max_bytes,
    padded_batches,
    prefetched,
    take,
)
from labeldp_jax.array_ops.trees import flatten, nested, under, unflatten
