"""One noise for one release, when devices or the lanes of a `vmap` run a noisy step.

Two results with the same noise differ by no noise at all. So devices take one step
together, on the first one's state and rows, and lanes must each hold another key.
"""

from collections.abc import Sequence
from typing import TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.errors import SettingsError
from labeldp_jax.runtime import devices
from labeldp_jax.training import parallel

_Tree = TypeVar("_Tree")


def check_devices(remedy: str, allowed: Sequence[str] = ()) -> None:
    """Raises under a `pmap` or `shard_map` of several devices, but for the `allowed` axes.

    The mesh is part of the key of JAX's caches, so a compiled caller gets here again.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if any(mesh.shape[a] > 1 for a in mesh.manual_axes if a not in allowed):
        raise SettingsError(
            "Under pmap or shard_map, the devices would make many releases with one "
            f"noise, charged as one. {remedy}"
        )


def _own_index(axis_name: parallel.AxisName) -> jax.Array | int:
    return jax.lax.axis_index(axes) if (axes := parallel.names(axis_name)) else 0


def _of_device(
    array: jax.Array, is_chosen: jax.Array, axes: tuple[str, ...]
) -> jax.Array:
    """Returns each entry from the one device on which it is chosen."""
    array = jnp.asarray(array)
    if devices.is_key(array):
        words = _of_device(jax.random.key_data(array), is_chosen, axes)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    chosen = jnp.where(is_chosen, array, jnp.zeros((), array.dtype))
    return jax.lax.psum(chosen, axes).astype(array.dtype)


def of_first_device(tree: _Tree, axis_name: parallel.AxisName) -> _Tree:
    """Returns the first device's arrays on all devices, whatever the others held."""
    if not (axes := parallel.names(axis_name)):
        return tree
    is_first = jax.lax.axis_index(axes) == 0
    return jax.tree.map(lambda array: _of_device(array, is_first, axes), tree)


def own_part(parts: _Tree, axis_name: parallel.AxisName) -> _Tree:
    """Returns this device's entry of the first device's [devices, ...] arrays."""
    index = _own_index(axis_name)
    return jax.tree.map(lambda array: array[index], of_first_device(parts, axis_name))


def of_each_device(scalar: jax.Array, axis_name: parallel.AxisName) -> jax.Array:
    """Returns [devices] of their scalars, on all of them."""
    if not (axes := parallel.names(axis_name)):
        return scalar[None]
    places = jnp.arange(parallel.count_devices(axis_name))
    return _of_device(scalar, places == jax.lax.axis_index(axes), axes)


@jax.custom_batching.custom_vmap
def _all_differ(tags: list[jax.Array], result: chex.ArrayTree) -> jax.Array:
    """Tells whether no array of [*lanes, words] holds the same words in two lanes."""
    lanes = [tag.reshape(-1, tag.shape[-1]) for tag in tags]
    if len(lanes[0]) == 1:
        return jnp.array(True)
    equal_pairs = [(words[:, None] == words).all(-1).sum() for words in lanes]
    return (jnp.stack(equal_pairs) == len(lanes[0])).all()


@_all_differ.def_vmap
def _compare_lanes(
    _: int, is_batched: list, tags: list[jax.Array], result: chex.ArrayTree
) -> tuple[jax.Array, bool]:
    if not all(is_batched[0]):
        raise SettingsError(
            "Under vmap, many runs from one state would share its noise, and be charged "
            "as one. Call init for each with a fresh key, and join them by methods.stack."
        )
    return _all_differ(tags, result), False


def _fingerprint(record: jax.Array) -> jax.Array:
    """Returns uint32[2] that equal vectors share, and others almost never."""
    weights = np.random.default_rng(0).integers(2**32, size=(2, len(record)))
    return (weights.astype(np.uint32) * record.astype(jnp.uint32)).sum(1)


def unless_shared(
    new: _Tree, old: _Tree, noise_key: jax.Array, ledger: object = None
) -> tuple[_Tree, jax.Array]:
    """Returns a noisy step's result `new` and true, if every lane around it is its own run.

    If two lanes of a `vmap` hold one key or one ledger, all get false, and `old` with
    NaN for its floats. If `vmap` does not map those at all, it raises.
    """
    tags = [jax.random.key_data(noise_key), *map(_fingerprint, jax.tree.leaves(ledger))]
    are_apart = _all_differ(tags, new)

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(new.dtype, jnp.floating)
        return jnp.where(are_apart, new, jnp.nan if is_float else old)

    return jax.tree.map(choose, new, old), are_apart
