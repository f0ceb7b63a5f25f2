"""Pytrees as flat dictionaries of named arrays, and back."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np

from labeldp_jax.errors import StorageError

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


def under(arrays: Mapping[str, np.ndarray], branch: str) -> dict[str, np.ndarray]:
    """Returns the arrays of one branch of a flattened tree, by their names in it."""
    prefix = f"{branch}/"
    return {
        n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)
    }
