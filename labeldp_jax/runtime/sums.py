"""Deterministic sums, which give the same bits in every run and on every device."""

import functools

import jax
import jax.numpy as jnp

_RANGE = 2.0**30  # Half that of int32, which leaves room for rounding.


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def segment_sum(values: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """Adds up the rows of `values` by their segment, as `jax.ops.segment_sum` does.

    A GPU adds floats in whatever order its threads arrive, so that sum does not repeat.
    This one adds integers, in units of 2**-30 of the largest sum that could occur.
    """
    sizes = jnp.bincount(segments, length=count)
    largest = jnp.maximum(jnp.abs(values).max() * sizes.max(), 1e-20)
    unit = largest / _RANGE
    units = jnp.rint(values / unit).astype(jnp.int32)
    return jax.ops.segment_sum(units, segments, count) * unit


@segment_sum.defjvp
def _segment_sum_jvp(
    count: int,
    primals: tuple[jax.Array, jax.Array],
    tangents: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    # A gradient takes the transpose of this sum, which is a gather and does repeat.
    slope = jax.ops.segment_sum(tangents[0], primals[1], count)
    return segment_sum(*primals, count), slope
