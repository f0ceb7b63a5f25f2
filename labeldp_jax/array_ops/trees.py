"""Pytrees as flat dictionaries of named arrays, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from labeldp_jax._exports import Deferred
from labeldp_jax.errors import StorageError

if TYPE_CHECKING:
    import jax
else:
    jax = Deferred("jax")


_Tree = TypeVar("_Tree")


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: object) -> dict[str, np.ndarray]:
    """Returns the leaves, named by their paths. JAX refuses to convert a key, by design."""
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): np.asarray(leaf) for path, leaf in leaves}


def unflatten(like: _Tree, arrays: Mapping[str, np.ndarray]) -> _Tree:
    """Returns a tree of the structure and shapes of `like`, filled from `arrays`."""
    leaves = jax.tree.leaves_with_path(like)
    wanted = {_name(path): np.shape(leaf) for path, leaf in leaves}
    stored = {name: array.shape for name, array in arrays.items()}
    for name in sorted(wanted.keys() | stored.keys()):
        if wanted.get(name) != stored.get(name):
            raise StorageError(
                f"The stored arrays do not fit this model: {name} is "
                f"{stored.get(name, 'absent')} in the file and "
                f"{wanted.get(name, 'absent')} in the model."
            )
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], like)


def nested(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Undoes `flatten` of a tree of dicts."""
    branches = {name.partition("/")[0] for name in arrays}
    return {
        b: arrays[b] if b in arrays else nested(under(arrays, b))
        for b in sorted(branches)
    }


def under(arrays: Mapping[str, np.ndarray], branch: str) -> dict[str, np.ndarray]:
    """Returns the arrays of one branch of a flattened tree, by their names in it."""
    prefix = f"{branch}/"
    return {
        n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)
    }
