"""JAX keys of 256 bits, drawn by the operating system and expanded by ChaCha20."""

import functools
import hashlib
import math
import secrets
from typing import Any, NoReturn

import chex
import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

from labeldp_jax.errors import SettingsError, integer
from labeldp_jax.randomness import chacha
from labeldp_jax.runtime import devices

# The first nonce word names the use, so that a child key never appears in its
# parent's stream of bits, and `split` never agrees with `fold_in`.
_BITS, _SPLIT, _FOLD_IN = range(3)


def _words(
    key: jax.Array, count: int, use: int, data: jax.Array | int = 0
) -> jax.Array:
    num_blocks = -(-count // 16)
    if num_blocks >= 2**32:
        raise SettingsError("One key gives at most 256 GiB at once; split the key.")
    nonce = jnp.array([use, data, 0], jnp.uint32)
    counters = jnp.arange(num_blocks, dtype=jnp.uint32)
    return chacha.blocks(key, counters, nonce).reshape(-1)[:count]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    size = math.prod(shape)
    if bit_width == 64:
        pairs = _words(key, 2 * size, _BITS).astype(jnp.uint64).reshape(size, 2)
        return (pairs[:, 0] | (pairs[:, 1] << 32)).reshape(shape)
    return _words(key, size, _BITS).astype(f"uint{bit_width}").reshape(shape)


@functools.partial(jax.jit, static_argnums=1)
def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _words(key, 8 * math.prod(shape), _SPLIT).reshape(*shape, 8)


@jax.jit
def _fold_in(key: jax.Array, data: jax.Array | int) -> jax.Array:
    return _words(key, 8, _FOLD_IN, data)


def _seed(_: jax.Array) -> NoReturn:
    raise SettingsError("A secret key has no seed; call labeldp_jax.secret_key().")


_CHACHA20: Any = jax.extend.random.define_prng_impl(
    key_shape=(8,),
    seed=_seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="labeldp_chacha20",
    tag="secret",
)


def secret_key() -> jax.Array:
    """Returns a fresh JAX random key for privacy noise, which nobody can guess.

    It holds 256 bits from the operating system, is expanded by the ChaCha20 cipher, and
    works with all of `jax.random`.

    Use it for one release. Do not print or store it, and pass it to a jitted
    function as an argument: a closed-over key is compiled into the program.

    >>> is_secret(jax.random.split(secret_key())[0]), is_secret(jax.random.key(0))
    (True, False)

    Raises:
      SettingsError: under `jit` or `scan`, where the key would be drawn once and
        every later call would repeat its noise.
    """
    words = np.frombuffer(secrets.token_bytes(32), np.uint32)
    if isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer):
        raise SettingsError(
            "secret_key() was called in traced code, which would reuse one key on "
            "every call. Call it outside and pass the key as an argument."
        )
    return jax.random.wrap_key_data(jnp.asarray(words), impl=_CHACHA20)


def named_key(key: jax.Array, name: str) -> jax.Array:
    """Returns the child of `key`, secret or not, for one named use."""
    for word in np.frombuffer(hashlib.sha256(name.encode()).digest()[:12], "<u4"):
        key = jax.random.fold_in(key, word)
    return key


def noise_key(seed: int | None) -> jax.Array:
    """Returns the root of a run's noise: secret, unless the user gave a seed."""
    if seed is None:
        return secret_key()
    return named_key(jax.random.key(integer("noise_seed", seed, 0, 2**32 - 1)), "noise")


def is_secret(key: jax.Array) -> bool:
    """Tells whether `key` was derived from `secret_key`. It works on traced keys too."""
    if not devices.is_key(key):
        return False
    return jax.random.key_impl(key) == _CHACHA20


def check_public(key: jax.Array) -> None:
    """Raises if the key of a model's weights is secret.

    Otherwise one key, passed as both keys of an `init`, would tie the weights to the noise.
    """
    if is_secret(key):
        raise SettingsError("The first key is public; use jax.random.key(seed).")


@jax.custom_batching.custom_vmap
def _watch_lanes(key: jax.Array, private: chex.ArrayTree) -> jax.Array:
    """Returns the key, and shows its rule what each `vmap` maps, in compiled code too."""
    return key


@_watch_lanes.def_vmap
def _check_lanes(
    _: int, is_mapped: list, key: jax.Array, private: chex.ArrayTree
) -> tuple[jax.Array, bool]:
    if not is_mapped[0]:
        raise SettingsError(
            "Under vmap, one secret key would give every lane the same noise, which "
            "cancels between them. Split the key outside, and map over its parts too."
        )
    return _watch_lanes(key, private), True


def unshared(key: jax.Array, private: chex.ArrayTree) -> jax.Array:
    """Returns the key, unless a `vmap` maps the `private` values and not their secret key.

    Draw from the result: `grad` drops a check on which nothing depends.
    """
    traced = [x for x in jax.tree.leaves(private) if isinstance(x, jax.core.Tracer)]
    if not (traced and is_secret(key)):
        return key
    return _watch_lanes(key, jax.lax.stop_gradient(traced))
