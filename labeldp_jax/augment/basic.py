"""Flips and crops of [batch, height, width, ...] images, and mixup of anything."""

import chex
import jax
import jax.numpy as jnp

from labeldp_jax.errors import DataError


def _per_row(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def random_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors each image left to right with probability 1/2."""
    flipped = jax.random.bernoulli(key, 0.5, (len(images),))
    return jnp.where(_per_row(flipped, images), images[:, :, ::-1], images)


def random_crop(key: jax.Array, images: jax.Array, *, padding: int) -> jax.Array:
    """Pads by reflection, then crops each image to its old size at a random place."""
    rest = images.ndim - 3
    widths = [(0, 0), (padding, padding), (padding, padding)] + [(0, 0)] * rest
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * padding + 1, jnp.int32)

    def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
        start = (corner[0], corner[1], *[jnp.int32(0)] * rest)
        return jax.lax.dynamic_slice(image, start, images.shape[1:])

    return jax.vmap(crop)(jnp.pad(images, widths, mode="reflect"), corners)


def mixup(
    key: jax.Array, x: chex.ArrayTree, *, alpha: float
) -> tuple[chex.ArrayTree, jax.Array]:
    """Applies mixup (Zhang et al., 2018), which blends each row with the one before it.

    `x` is an array, or a pytree of float arrays whose first axis is the rows.

    Returns:
      The blended batch, and each row's own share, drawn from Beta(alpha, alpha).
      Row i's partner is row i of `jnp.roll(x, 1, axis=0)`.
    """
    leaves = jax.tree.leaves(x)
    are_floats = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves)
    if not (are_floats or jax.tree_util.all_leaves([x])):
        raise DataError(
            "Mixup cannot blend the tokens or masks of a pytree. All of its arrays must "
            "be floats."
        )
    share = jax.random.beta(key, alpha, alpha, (len(leaves[0]),))

    def blend(rows: jax.Array) -> jax.Array:
        weight = _per_row(share, rows)
        return weight * rows + (1 - weight) * jnp.roll(rows, 1, axis=0)

    return jax.tree.map(blend, x), share
