"""Adapters: the base class of linen modules that wrap NNX modules and `(init, apply)` pairs."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
from flax import traverse_util

Variables = dict[str, Any]
"""Nested dictionaries of arrays: "params", and any collections of statistics."""

Path = tuple[str, ...]
"""A variable's collection, and then its place."""

MISFIT = (
    "These variables are not of this model. Pass the one that they were trained with."
)


class Adapter(nn.Module):
    """A linen module that stands for a model of another kind."""

    def describe(self) -> dict[str, str | float]:
        """Returns the names of the user's `class`, or of their `init` and `apply`.

        A number under `constants` stands for the arrays that it does not save.
        """
        raise NotImplementedError

    def own_form(self, variables: Variables, x: chex.ArrayTree) -> object:
        """Returns `variables` in the form that goes with the user's model."""
        raise NotImplementedError

    @nn.nowrap
    def put(self, values: Mapping[Path, jax.Array]) -> None:
        """Stores each value whose collection may change in this call."""
        for collection, branches in traverse_util.unflatten_dict(values).items():
            if self.is_mutable_collection(collection):
                for name, branch in branches.items():
                    self.put_variable(collection, name, branch)


def name_of(function: Callable[..., object]) -> str:
    """Returns a name for a class, function or other callable that is alike in every run."""
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__qualname__", type(function).__qualname__)


def is_nnx(model: object) -> bool:
    """Tells whether `model` is an NNX module, without importing NNX, which is slow."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(model, nnx.Module)


def is_bridge(model: object) -> bool:
    """Tells whether `model` is a `ToLinen`, a linen module that builds an NNX one."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(model, nnx.bridge.ToLinen)
