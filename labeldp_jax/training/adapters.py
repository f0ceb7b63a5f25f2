"""Presents an NNX module, or an `(init, apply)` pair, as a flax linen module."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from labeldp_jax import models
from labeldp_jax.errors import SettingsError
from labeldp_jax.training import modes

Variables = dict[str, Any]
"""Nested dictionaries of arrays: "params", and any collections of statistics."""

Init = Callable[[jax.Array, jax.Array], chex.ArrayTree]
Apply = Callable[[Any, jax.Array], jax.Array]
Model = nn.Module | nnx.Module | tuple[Init, Apply]
"""Any kind of model that `as_module` takes."""

_Path = tuple[str, ...]


def _put(module: nn.Module, values: Mapping[_Path, jax.Array]) -> None:
    """Stores each value whose collection, the first name of its path, may change."""
    for collection, branches in traverse_util.unflatten_dict(values).items():
        if module.is_mutable_collection(collection):
            for name, branch in branches.items():
                module.put_variable(collection, name, branch)


def _misfit() -> SettingsError:
    return SettingsError(
        "These variables are not of this model. Pass the model that they were trained with."
    )


def _pair_path(path: jax.tree_util.KeyPath) -> _Path:
    names = [jax.tree_util.keystr((entry,), simple=True) for entry in path]
    return ("params", *(names or ["value"]))


class FromPair(models.Adapter):
    """Two pure functions, whose parameters may be any pytree of arrays."""

    init_function: Init
    apply_function: Apply

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if self.is_initializing():
            _put(self, self._first_values(x))
        params = self.own_form(dict(self.variables), x)
        return self.apply_function(
            params, x, **modes.switches(self.apply_function, train, 2)
        )

    def _first_values(self, x: jax.Array) -> dict[_Path, jax.Array]:
        params = self.init_function(self.make_rng("params"), x)
        leaves = jax.tree.leaves_with_path(params)
        values = {_pair_path(path): jnp.array(leaf) for path, leaf in leaves}
        are_floats = [jnp.issubdtype(v.dtype, jnp.floating) for v in values.values()]
        has_statistics = any(path[1] == "batch_stats" for path in values)
        if not values or not all(are_floats) or has_statistics:
            raise SettingsError(
                "init(key, x) must return a pytree of float arrays, all of which are "
                "trained. A model with keys, counters or statistics needs a flax module."
            )
        return values

    @nn.nowrap
    def own_form(self, variables: Variables, x: jax.Array) -> chex.ArrayTree:
        """Returns the parameters in the pytree that `init` gives for `x`."""
        values = traverse_util.flatten_dict(variables)
        like = jax.eval_shape(self.init_function, jax.random.key(0), x)
        if values.keys() != {_pair_path(p) for p, _ in jax.tree.leaves_with_path(like)}:
            raise _misfit()
        return jax.tree.map_with_path(lambda path, _: values[_pair_path(path)], like)

    @nn.nowrap
    def describe(self) -> dict[str, str | float]:
        names = map(models.name_of, (self.init_function, self.apply_function))
        return dict(zip(("init", "apply"), names, strict=True))


def _nnx_variables(module: nnx.Module) -> dict[_Path, nnx.Variable]:
    """Returns the module's own variables, but for keys, by collection and place."""
    found = {}
    for path, leaf in nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState))):
        if isinstance(leaf, nnx.Variable) and leaf.get_raw_value() is not None:
            kind = nnx.Param if isinstance(leaf, nnx.Param) else type(leaf)
            collection = nnx.variable_name_from_type(kind, allow_register=True)
            found[collection, *map(str, path)] = leaf
    return found


def _nnx_values(module: nnx.Module) -> dict[_Path, jax.Array]:
    return {path: v.get_raw_value() for path, v in _nnx_variables(module).items()}


def _reseed(module: nnx.Module, key: jax.Array) -> None:
    streams = nnx.to_flat_state(nnx.state(module, nnx.RngKey))
    for index, (_, stream) in enumerate(streams):
        stream.set_value(jax.random.split(jax.random.fold_in(key, index), stream.shape))


@dataclasses.dataclass(frozen=True, eq=False)
class _Snapshot:
    """A copy of an NNX module. Copies of an unchanged one are equal, and compile once."""

    module: nnx.Module

    def _arrays(self) -> tuple[int, ...]:
        return tuple(map(id, jax.tree.leaves(nnx.state(self.module))))

    def __hash__(self) -> int:
        return hash(self._arrays())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Snapshot)
            and self._arrays() == other._arrays()
            and nnx.graphdef(self.module) == nnx.graphdef(other.module)
        )

    def __repr__(self) -> str:
        return f"{type(self.module).__qualname__}(...)"


class FromNnx(models.Adapter):
    """An NNX module, whose present weights are the initial ones.

    The variables are its parameters and whatever else training changes. Its keys are
    drawn anew at each call, and its constants stay where they are.
    """

    snapshot: _Snapshot

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if self.is_initializing():
            _put(self, self._first_values(x))
        module = self.own_form(dict(self.variables), x)
        logits = self._run(module, x, train)
        if not self.is_initializing():
            kept = traverse_util.flatten_dict(dict(self.variables))
            after = _nnx_values(module)
            _put(self, {path: after[path] for path in kept})
        return logits

    def _run(self, module: nnx.Module, x: jax.Array, train: bool) -> jax.Array:
        stream_key, call_key = jax.random.split(modes.dropout_key(self))
        _reseed(module, stream_key)
        return modes.call_nnx(module, x, in_training=train, key=call_key)

    def _first_values(self, x: jax.Array) -> dict[_Path, jax.Array]:
        """Tries a copy in training mode, to see which variables are not constants."""
        module = nnx.clone(self.snapshot.module)
        before = _nnx_values(module)
        self._run(module, x, True)
        after = _nnx_values(module)
        params = [path for path in after if path[0] == "params"]
        if not params or any(path not in before for path in params):
            raise SettingsError(
                f"{self.snapshot} lacks its parameters. Each is an nnx.Param, and a "
                "ToNNX layer gets its own from nnx.bridge.lazy_init(model, x)."
            )
        return {
            path: jnp.array(value)  # A copy, since a step may donate its buffer.
            for path, value in before.items()
            if path[0] in ("params", "batch_stats") or after[path] is not value
        }

    @nn.nowrap
    def own_form(self, variables: Variables, x: jax.Array) -> nnx.Module:
        """Returns a new copy of the module that holds `variables`."""
        module = nnx.clone(self.snapshot.module)
        places = _nnx_variables(module)
        values = traverse_util.flatten_dict(variables)
        params = {path for path in places if path[0] == "params"}
        if not params <= values.keys() <= places.keys():
            raise _misfit()
        for path, value in values.items():
            places[path].set_raw_value(jnp.asarray(value))
        return module

    @nn.nowrap
    def describe(self) -> dict[str, str | float]:
        module = self.snapshot.module
        described: dict[str, str | float] = {"class": type(module).__qualname__}
        others = nnx.Not((nnx.Param, nnx.BatchStat, nnx.RngState, nnx.Intermediate))
        if constants := jax.tree.leaves(nnx.state(module, others)):
            # Unlike a hash, this sum survives the rounding of another machine.
            flat = np.concatenate([np.ravel(c).astype(float) for c in constants])
            described["constants"] = float(flat @ np.cos(np.arange(len(flat))))
        return described


def as_module(model: Model) -> nn.Module:
    """Returns any kind of model as a flax linen module; a linen module stays as it is.

    Args:
      model: A flax linen module; a flax NNX module, which is copied and whose present
        weights are the initial ones; a bridge between the two; or a pair of
        `init(key, x) -> params` and `apply(params, x) -> logits`.

    >>> module = as_module(nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
    >>> jax.tree.map(jnp.shape, module.init(jax.random.key(0), jnp.ones((1, 4))))
    {'params': {'bias': (3,), 'kernel': (4, 3)}}
    """
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, nnx.Module) and callable(model):
        return FromNnx(_Snapshot(nnx.clone(model)), parent=None)
    is_pair = isinstance(model, tuple | list) and len(model) == 2
    if is_pair and all(map(callable, model)):  # type: ignore[arg-type]
        return FromPair(*model, parent=None)  # type: ignore[misc]
    given = (
        f"the class {model.__name__}, not an instance"
        if isinstance(model, type)
        else f"an object of type {type(model).__name__}"
    )
    raise SettingsError(
        "A model is a callable flax linen or NNX module, or a pair of functions "
        f"(init, apply); got {given}."
    )


def own_form(
    model: Model, variables: Variables, x: jax.Array
) -> nnx.Module | chex.ArrayTree:
    """Returns trained variables in the form that goes with the user's own model.

    That is a new NNX module in evaluation mode, the pytree of a pair's parameters, or
    for a linen module the variables as they are.

    Args:
      model: The model, or what `as_module` made of it.
      variables: Its variables, such as a `TrainState`'s `average`.
      x: A batch of the model's inputs, of which only the shape and type are read.

    >>> pair = (lambda key, x: [jnp.ones(x.shape[1])], lambda params, x: x * params[0])
    >>> x = jnp.ones((1, 2))
    >>> own_form(pair, as_module(pair).init(jax.random.key(0), x), x)
    [Array([1., 1.], dtype=float32)]
    """
    module = as_module(model)
    if not isinstance(module, FromNnx | FromPair):
        return variables
    form = module.own_form(variables, x)
    if isinstance(form, nnx.Module):
        modes.set_mode(form, False)
    return form
