"""Lloyd's k-means from a greedy k-means++ start (Arthur and Vassilvitskii, 2007).

It runs on the device. The numbers of rows and centres are values, not shapes, so sets of
many sizes share one compiled program. Sums are matrix products, which repeat on a GPU.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_ITERATIONS = 10
_SAMPLE_PER_CENTRE = 20
_TRIALS = 6  # Candidates for each first centre, of which the best is kept.
_MIN_TILE, _MAX_TILE = 256, 4096


class Room(NamedTuple):
    """The shapes of a compiled program: tiles of rows, and the most centres."""

    tiles: int
    tile: int
    centres: int

    @classmethod
    def of(cls, rows: int, centres: int) -> "Room":
        """Returns one that holds so many. Sizes are rounded up, so that few programs occur."""
        tile = int(np.clip(_rounded_up(rows) // 16, _MIN_TILE, _MAX_TILE))
        return cls(_rounded_up(math.ceil(rows / tile)), tile, _rounded_up(centres))


def _rounded_up(number: int) -> int:
    """Keeps the three leading bits."""
    unit = 1 << max(number.bit_length() - 3, 0)
    return math.ceil(number / unit) * unit


def _seeds(
    sample: jax.Array, size: jax.Array, count: jax.Array, draws: jax.Array
) -> jax.Array:
    """Picks `count` of the first `size` rows, each likely far from those before it."""
    squares = jnp.square(sample).sum(1)

    def distances(points: jax.Array) -> jax.Array:
        own = jnp.square(points).sum(1, keepdims=True)
        return jnp.maximum(own - 2 * points @ sample.T + squares, 0)

    def add(index: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple:
        centres, gaps = so_far
        totals = jnp.cumsum(gaps)
        drawn = (totals < draws[index][:, None] * totals[-1]).sum(1)
        candidates = sample[jnp.minimum(drawn, size - 1)]
        narrowed = jnp.minimum(gaps, distances(candidates))
        best = narrowed.sum(1).argmin()
        return centres.at[index].set(candidates[best]), narrowed[best]

    centres = jnp.zeros((len(draws), sample.shape[1])).at[0].set(sample[0])
    gaps = jnp.where(jnp.arange(len(sample)) < size, distances(sample[:1])[0], 0)
    return jax.lax.fori_loop(1, count, add, (centres, gaps))[0]


@functools.partial(jax.jit, static_argnames="room")
@jax.default_matmul_precision("highest")
def _assign(
    x: jax.Array, rows: jax.Array, count: jax.Array, draws: jax.Array, room: Room
) -> jax.Array:
    """Clusters the first `rows` of `x`, which are in a random order."""
    sample = x[: _SAMPLE_PER_CENTRE * room.centres]
    first = _seeds(sample, jnp.minimum(_SAMPLE_PER_CENTRE * count, rows), count, draws)
    tiles = x.reshape(room.tiles, room.tile, -1)
    numbers = jnp.arange(room.centres)

    def iterate(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple:
        centres, clusters = state
        offsets = jnp.where(numbers < count, jnp.square(centres).sum(1) / 2, jnp.inf)

        def add_tile(index: jax.Array, totals: tuple[jax.Array, ...]) -> tuple:
            sums, sizes, clusters = totals
            nearest = (tiles[index] @ centres.T - offsets).argmax(1)
            is_row = index * room.tile + jnp.arange(room.tile) < rows
            members = ((nearest == numbers[:, None]) & is_row).astype(x.dtype)
            sums += members @ tiles[index]
            return sums, sizes + members.sum(1), clusters.at[index].set(nearest)

        empty = jnp.zeros_like(centres), jnp.zeros(room.centres), clusters
        filled = (rows + room.tile - 1) // room.tile
        sums, sizes, clusters = jax.lax.fori_loop(0, filled, add_tile, empty)
        means = sums / jnp.maximum(sizes, 1)[:, None]
        return jnp.where(sizes[:, None] > 0, means, centres), clusters

    unassigned = jnp.zeros(tiles.shape[:2], int)
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, (first, unassigned))[1].ravel()


def k_means(
    rng: np.random.Generator, x: np.ndarray, count: int, room: Room
) -> np.ndarray:
    """Returns each row's cluster, of `count`. Some may be empty."""
    clusters = np.zeros(len(x), int)
    if count <= 1:
        return clusters
    order = rng.permutation(len(x))
    padded = np.zeros((room.tiles * room.tile, x.shape[1]), np.float32)
    np.take(x, order, axis=0, out=padded[: len(x)], mode="clip")
    draws = rng.random((room.centres, _TRIALS), np.float32)
    found = _assign(padded, np.int32(len(x)), np.int32(count), draws, room)
    clusters[order] = np.asarray(found)[: len(x)]
    return clusters
