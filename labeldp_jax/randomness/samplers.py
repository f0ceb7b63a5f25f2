"""Samplers that do not lose the rare events on which a proof relies."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

TOTAL_WEIGHT = 2**64
"""The integer weights of a table add up to this."""

MIN_RELATIVE_STDDEV = 0.1
"""The least Gaussian noise for each unit by which one coordinate can move.

`normal` reaches 18 standard deviations. At this floor a neighbour
lies 10 of them away, and the mass that the sampler cannot cover is below 1e-15.
"""


def cumulative_words(weights: Sequence[int]) -> np.ndarray:
    """Returns uint32[2, n]: high and low words of where each weight starts."""
    if min(weights) < 1 or sum(weights) != TOTAL_WEIGHT:
        raise ValueError("Weights must be positive and add up to 2**64.")
    starts = itertools.accumulate(weights[:-1], initial=0)
    return np.array([divmod(start, 2**32) for start in starts], np.uint32).T


def invert_table(bits: jax.Array, table: jax.Array, *row: jax.Array) -> jax.Array:
    """Returns the last index whose start is at most the 64-bit value `bits`.

    With a `row` for each value, `table` is [2, rows, n].
    """
    size = table.shape[-1]
    index = jnp.zeros(bits.shape[1:], jnp.int32)
    for power in reversed(range((size - 1).bit_length())):
        trial = jnp.minimum(index + 2**power, size - 1)
        high, low = table[0][*row, trial], table[1][*row, trial]
        reached = (bits[0] > high) | ((bits[0] == high) & (bits[1] >= low))
        index = jnp.where(reached, trial, index)
    return index


def sample_table(
    key: jax.Array, weights: Sequence[int], shape: tuple[int, ...]
) -> jax.Array:
    """Draws index i with probability exactly `weights[i] / 2**64`."""
    bits = jax.random.bits(key, (2, *shape), jnp.uint32)
    return invert_table(bits, jnp.asarray(cumulative_words(weights)))


def sample_rows(
    key: jax.Array, weights: Sequence[Sequence[int]], rows: jax.Array
) -> jax.Array:
    """For each of `rows`, draws index i with probability exactly `weights[row][i] / 2**64`."""
    bits = jax.random.bits(key, (2, *rows.shape), jnp.uint32)
    table = np.stack([*map(cumulative_words, weights)], 1)
    return invert_table(bits, jnp.asarray(table), rows)


def random_words(key: jax.Array, count: int) -> np.ndarray:
    """Returns uint64[count, 2] of random bits, on the host."""
    # A TPU may lay the array out by columns, which NumPy cannot view as wider words.
    return np.ascontiguousarray(jax.random.bits(key, (count, 4), jnp.uint32)).view(
        np.uint64
    )


def permutation(key: jax.Array, count: int) -> np.ndarray:
    """Returns a uniformly random permutation of `range(count)`, as a NumPy array.

    It sorts the items by 128 random bits each. With a secret key, use it to shuffle
    rows into teachers' shards.
    """
    words = random_words(key, count)
    order = np.argsort(words[:, 0])
    is_tied = (np.diff(words[order, 0]) == 0).any()
    return np.lexsort((words[:, 1], words[:, 0])) if is_tied else order


def normal_from_bits(high: jax.Array, low: jax.Array) -> jax.Array:
    """Maps 64 bits to a standard normal value, out to 9 standard deviations."""
    tail = (high >> 1).astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32
    magnitude = -jax.scipy.special.ndtri(tail * 2.0**-32)
    return jnp.where(high & 1, magnitude, -magnitude)


@functools.partial(jax.jit, static_argnums=1)
def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws standard normal noise whose tails reach 18 standard deviations.

    Use it for privacy noise in place of `jax.random.normal`, which stops near 5.4. An
    output past that edge would prove which input it came from, at times more often than
    delta allows. This function sums four draws with long tails.
    """
    bits = jax.random.bits(key, (2, 4, *shape), jnp.uint32)
    return normal_from_bits(bits[0], bits[1]).sum(0) / 2


def noise_grid(stddev: float) -> float:
    """Returns the spacing of the outputs of `add_gaussian_noise`."""
    return 2.0 ** (math.floor(math.log2(stddev)) - 8)


def add_gaussian_noise(key: jax.Array, values: jax.Array, stddev: float) -> jax.Array:
    """Returns `values` plus N(0, stddev^2), in float32.

    The result is rounded to a grid of about stddev / 256 that does not depend on
    `values`, which drops the low bits that floating-point attacks read.
    """
    noise = normal(key, values.shape)
    grid = noise_grid(stddev)
    noisy = jnp.round((values.astype(jnp.float32) + stddev * noise) / grid) * grid
    return jnp.where(noisy == 0, 0.0, noisy)  # One zero, not two.
