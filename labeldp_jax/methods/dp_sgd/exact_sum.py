"""Fixed-point sums of clipped gradients, whose rounding does not grow with the batch.

A float32 total of 250,000 rows is spaced 1/64 apart, so one row could move it by more
than its own length. Here only `BLOCK` rows at a time are added in floating point. Each
block's sum is rounded to `GRID`, and added to the total in integers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from labeldp_jax import randomness
from labeldp_jax.runtime import devices

BLOCK = 32
_BITS = 24  # A fraction of so many bits is exact in float32, and a block fits in int32.
GRID = 2.0**-_BITS
_MASK = 2**_BITS - 1
_BLOCKS_TOGETHER = 16  # On an accelerator. The fractions of up to 127 fit in int32.


class ExactSum(NamedTuple):
    """The array `whole + fraction * GRID`, in two int32 words with 0 <= fraction < 2**24."""

    whole: jax.Array
    fraction: jax.Array

    def add_rows(self, rows: jax.Array) -> "ExactSum":
        """Adds up the first axis. No entry may be larger than 1 in size."""
        return self._add_blocks(lambda block: block.sum(0), rows)

    def add_products(self, left: jax.Array, right: jax.Array) -> "ExactSum":
        """Adds the outer product of each row of `left` with that of `right`."""
        return self._add_blocks(
            lambda a, b: jnp.matmul(a.T, b, precision="highest"), left, right
        )

    def over_devices(self, axes: tuple[str, ...]) -> "ExactSum":
        """Adds up the sums of all devices along these mapped axes."""
        half = _BITS // 2  # Whole fractions of over 127 devices would not fit in int32.
        mask = 2**half - 1
        words = self.whole, self.fraction >> half, self.fraction & mask
        whole, high, low = jax.lax.psum(words, axes)
        high += low >> half
        return ExactSum(whole + (high >> half), (high & mask) << half | low & mask)

    def parts(self, dtype: jax.typing.DTypeLike) -> tuple[jax.Array, jax.Array]:
        """Returns two floats that add up to the sum. In float32 they are exact up to 2**24."""
        return self.whole.astype(dtype), self.fraction.astype(dtype) * GRID

    def _add_blocks(
        self, block_sum: Callable[..., jax.Array], *arrays: jax.Array
    ) -> "ExactSum":
        def add(total: ExactSum, group: list[jax.Array]) -> tuple[ExactSum, None]:
            units = jnp.rint(jax.vmap(block_sum)(*group) / GRID).astype(jnp.int32)
            fraction = total.fraction + (units & _MASK).sum(0, dtype=jnp.int32)
            carried = (units >> _BITS).sum(0, dtype=jnp.int32) + (fraction >> _BITS)
            return ExactSum(total.whole + carried, fraction & _MASK), None

        together = 1 if devices.on_cpu() else _BLOCKS_TOGETHER
        groups = [_cut(_cut(array, BLOCK), together) for array in arrays]
        return jax.lax.scan(add, self, groups)[0]


def _cut(rows: jax.Array, max_size: int) -> jax.Array:
    """Returns [parts, at most `max_size`, ...], padded with rows of zeros."""
    size = min(len(rows), max_size)
    padding = [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(-1, size, *rows.shape[1:])


def zeros_like(params: list[jax.Array]) -> list[ExactSum]:
    """Returns an empty `ExactSum` in place of each array."""
    return jax.tree.map(
        lambda leaf: ExactSum(
            jnp.zeros_like(leaf, jnp.int32), jnp.zeros_like(leaf, jnp.int32)
        ),
        params,
    )


def add_noise(
    key: jax.Array, large: jax.Array, small: jax.Array, stddev: float
) -> jax.Array:
    """Returns `large + small` plus Gaussian noise, without rounding their sum first.

    Noise is added to a small remainder, which float32 holds precisely. The rest lies on
    the noise's grid, so adding it back only rounds a sum that is already noisy.
    """
    spacing = max(randomness.noise_grid(stddev), 1.0)
    coarse = jnp.rint(large / spacing) * spacing
    remainder = (large - coarse) + small
    return coarse + randomness.add_gaussian_noise(key, remainder, stddev)
