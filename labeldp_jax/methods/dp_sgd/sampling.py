"""Poisson sampling in compiled code: exact, never cut short, and in a uniform order."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Sample(NamedTuple):
    """A batch, which is private: the first `size` of `rows`. Any others are padding."""

    rows: jax.Array
    size: jax.Array | int


def poisson(key: jax.Array, rows: int, rate: float) -> Sample:
    """Takes each row independently, at `rate` rounded down to a multiple of 2**-32.

    It draws the sample's size, and then so many distinct rows. Their order is uniform.
    So a sample with one more row can be paired with it in which that row takes
    another's place and the other goes last: two blocks of the sum differ.
    """
    words, rows_key = _words_and_key(key, rows)
    count = _count_below(words, math.floor(rate * 2**32))
    per_round = 3 * math.ceil(rate * rows) + 32
    return Sample(_distinct(rows_key, rows, count, per_round), count)


def _words_and_key(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns random words and a fresh key from one stream, which compiles faster."""
    size = jax.random.key_data(key).size
    words = jax.random.bits(key, (size + count,), jnp.uint32)
    fresh = jax.random.wrap_key_data(words[:size], impl=jax.random.key_impl(key))
    return words[size:], fresh


def _count_below(words: jax.Array, bound: int) -> jax.Array:
    if bound == 0:
        return jnp.int32(0)
    return jnp.sum(words <= np.uint32(bound - 1), dtype=jnp.int32)


class _Drawn(NamedTuple):
    """The key of the next round of draws, and the rows found so far.

    `first_draw` has each row's first place in the last round. It is -1 if an earlier
    round drew the row, and the length of a round if none has.
    """

    key: jax.Array
    size: jax.Array
    order: jax.Array
    first_draw: jax.Array


def _distinct(key: jax.Array, rows: int, count: jax.Array, per_round: int) -> jax.Array:
    """Returns [rows] that begin with `count` distinct rows, each such list equally likely.

    Numbers are drawn uniformly below a power of two. Each is kept if it is a row that
    has not been drawn before, so no remainder favours any row.
    """
    mask = np.uint32(2 ** (rows - 1).bit_length() - 1)
    draws = jnp.arange(per_round, dtype=jnp.int32)

    def draw(drawn: _Drawn) -> _Drawn:
        words, key = _words_and_key(drawn.key, per_round)
        picks = (words & mask).astype(jnp.int32)
        earlier = jnp.where(drawn.first_draw < per_round, -1, per_round)
        first_draw = earlier.astype(jnp.int32).at[picks].min(draws, mode="drop")
        is_new = first_draw.at[picks].get(mode="fill", fill_value=-1) == draws
        counts = drawn.size + jnp.cumsum(is_new, dtype=jnp.int32)
        places = jnp.where(is_new, counts - 1, rows)
        order = drawn.order.at[places].set(picks, mode="drop")
        return _Drawn(key, counts[-1], order, first_draw)

    start = _Drawn(
        key=key,
        size=jnp.int32(0),
        order=jnp.zeros(rows, jnp.int32),
        first_draw=jnp.full(rows, per_round, jnp.int32),
    )
    return jax.lax.while_loop(lambda drawn: drawn.size < count, draw, start).order
