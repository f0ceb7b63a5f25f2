"""The ChaCha20 block function of RFC 8439, in `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")

_Rows = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def _rotate(x: jax.Array, bits: int) -> jax.Array:
    return (x << bits) | (x >> (32 - bits))


def _quarter_rounds(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> _Rows:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = _rotate(d ^ a, first)
        c = c + d
        b = _rotate(b ^ c, second)
    return a, b, c, d


def _double_round(_: int, rows: _Rows) -> _Rows:
    a, b, c, d = _quarter_rounds(*rows)
    # Shifting row i by i places turns the diagonals into columns.
    a, b, c, d = _quarter_rounds(
        a, jnp.roll(b, -1, 0), jnp.roll(c, -2, 0), jnp.roll(d, -3, 0)
    )
    return a, jnp.roll(b, 1, 0), jnp.roll(c, 2, 0), jnp.roll(d, 3, 0)


def blocks(key: jax.Array, counters: jax.Array, nonce: jax.Array) -> jax.Array:
    """Returns uint32[n, 16]: one block of key stream for each counter.

    Args:
      key: uint32[8].
      counters: uint32[n].
      nonce: uint32[3].
    """

    def spread(words: jax.Array | np.ndarray) -> jax.Array:
        return jnp.broadcast_to(words[:, None], (len(words), len(counters)))

    last = jnp.concatenate([counters[None], spread(nonce)])
    start = (spread(_CONSTANTS), spread(key[:4]), spread(key[4:]), last)
    # In a shard_map, a loop's carry must vary over the devices as its result does.
    zero = (key[0] ^ nonce[0]) & np.uint32(0)
    start = jax.tree.map(lambda row: row | zero, start)
    end = jax.lax.fori_loop(0, 10, _double_round, start)
    return (jnp.concatenate(start) + jnp.concatenate(end)).T
