"""The adapter of flax NNX modules, bridged or not, which runs them in the right mode."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from flax.linen.module import InterceptorContext

from labeldp_jax.errors import SettingsError
from labeldp_jax.models import adapter
from labeldp_jax.models.adapter import Path, Variables
from labeldp_jax.training import modes
from labeldp_jax.training.modes import SWITCHES, open_arguments, switches


def _attributes(layer: object, train: bool) -> dict[str, Any]:
    """Returns the new values of the switches that `layer` keeps as attributes."""
    return {
        name: value == train
        for name, value in SWITCHES.items()
        if isinstance(vars(layer).get(name), bool)
    }


def _set_mode(module: nnx.Module, train: bool) -> None:
    """Sets the attributes and the views of every layer, in place."""
    for _, layer in nnx.iter_modules(module):
        for name, value in _attributes(layer, train).items():
            setattr(layer, name, value)
        if isinstance(layer, nnx.bridge.ToNNX):
            linen = layer.to_nnx__module
            layer.to_nnx__module = linen.clone(**_attributes(linen, train))
        elif hasattr(layer, "set_view"):
            layer.set_view(**switches(layer.set_view, train))
    switch = module.train if train else module.eval
    if callable(switch):  # An attribute named `train` may hide the method.
        switch()


@functools.cache
def _unmasked(kind: type) -> type:
    """Returns a subclass of a batch norm that refuses a mask. NNX has no interceptors."""

    def call(self: nnx.BatchNorm, *args: Any, **kwargs: Any) -> jax.Array:
        modes.check_unmasked(self, args, kwargs)
        return kind.__call__(self, *args, **kwargs)

    return type(
        kind.__name__, (kind,), {"__call__": functools.wraps(kind.__call__)(call)}
    )


def _join_norms(module: nnx.Module, axes: tuple[str, ...]) -> None:
    """Has every batch norm take its statistics over the mapped `axes`, in place."""
    for _, layer in nnx.iter_modules(module):
        if axes and isinstance(layer, nnx.BatchNorm):
            layer.axis_name = modes.norm_axes(layer, axes)  # type: ignore[assignment]
            object.__setattr__(layer, "__class__", _unmasked(type(layer)))


def _call(
    module: nnx.Module, *args: Any, in_training: bool, key: jax.Array, **kwargs: Any
) -> jax.Array:
    """Sets the mode of `module` in place, and calls it. Given arguments are kept."""
    _set_mode(module, in_training)
    held = {
        type(layer.to_nnx__module)
        for _, layer in nnx.iter_modules(module)
        if isinstance(layer, nnx.bridge.ToNNX)
    }

    def switch_held(
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: InterceptorContext,
    ) -> object:
        linen = context.module
        is_held = type(linen) in held and not isinstance(linen.parent, nn.Module)
        if is_held and context.method_name == "__call__":
            mode = switches(linen.__call__, in_training, len(args))
            fields = _attributes(linen, in_training)
            kwargs = {n: v for n, v in mode.items() if n not in fields} | kwargs
        return call(*args, **kwargs)

    function: Callable[..., jax.Array] = module.__call__  # type: ignore[operator]
    mode: dict[str, Any] = switches(function, in_training, len(args))
    if "rngs" in open_arguments(function, len(args)):
        mode["rngs"] = nnx.Rngs(key)
    with nn.intercept_methods(switch_held):
        return function(*args, **mode | kwargs)


def _dropout_key(module: nn.Module) -> jax.Array:
    """Returns a fresh key in training, and in evaluation, which has none, a fixed one."""
    has_key = module.has_rng("dropout") or module.has_rng("params")
    return module.make_rng("dropout") if has_key else jax.random.key(0)


def bridge_method(
    bridge: nn.Module, train: bool, axes: tuple[str, ...]
) -> Callable[..., jax.Array]:
    """Returns the `nnx_method` by which a `ToLinen` calls its module in that mode."""

    def method(module: nnx.Module, *args: Any, **kwargs: Any) -> jax.Array:
        key = _dropout_key(bridge)
        _join_norms(module, axes)
        return _call(module, *args, in_training=train, key=key, **kwargs)

    return method


def _variables(module: nnx.Module) -> dict[Path, nnx.Variable]:
    """Returns the module's own variables, but for keys, by collection and place."""
    variables = {}
    for path, leaf in nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState))):
        if isinstance(leaf, nnx.Variable) and leaf.get_raw_value() is not None:
            kind = nnx.Param if isinstance(leaf, nnx.Param) else type(leaf)
            collection = nnx.variable_name_from_type(kind, allow_register=True)
            variables[collection, *map(str, path)] = leaf
    return variables


def _values(module: nnx.Module) -> dict[Path, jax.Array]:
    return {path: v.get_raw_value() for path, v in _variables(module).items()}


def _reseed(module: nnx.Module, key: jax.Array) -> None:
    streams = nnx.to_flat_state(nnx.state(module, nnx.RngKey))
    for index, (_, stream) in enumerate(streams):
        stream.set_value(jax.random.split(jax.random.fold_in(key, index), stream.shape))


@dataclasses.dataclass(frozen=True, eq=False)
class _Snapshot:
    """A copy of an NNX module. Copies of an unchanged one are equal, and compile once.

    `build` is the function of `rngs` that made it, if one did.
    """

    module: nnx.Module
    build: Callable[..., nnx.Module] | None = None

    def _arrays(self) -> tuple[int, ...]:
        if self.build is not None:
            return (id(self.build),)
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


class FromNnx(adapter.Adapter):
    """An NNX module, whose initial weights are its present ones, or its builder's.

    The variables are its parameters and whatever else training changes. Its keys are
    drawn anew at each call, and its constants stay where they are.
    """

    snapshot: _Snapshot

    @nn.compact
    def __call__(
        self, x: chex.ArrayTree, train: bool = False, axes: tuple[str, ...] = ()
    ) -> jax.Array:
        if self.is_initializing():
            self.put(self._first_values(x))
        module = self._holding(dict(self.variables))
        _join_norms(module, axes)
        logits = self._run(module, x, train)
        if not self.is_initializing():
            kept = traverse_util.flatten_dict(dict(self.variables))
            after = _values(module)
            self.put({path: after[path] for path in kept})
        return logits

    def _run(self, module: nnx.Module, x: chex.ArrayTree, train: bool) -> jax.Array:
        stream_key, call_key = jax.random.split(_dropout_key(self))
        _reseed(module, stream_key)
        return _call(module, x, in_training=train, key=call_key)

    def _first_values(self, x: chex.ArrayTree) -> dict[Path, jax.Array]:
        """Returns the variables that are not constants, found by running a copy."""
        module = self.snapshot.module
        if self.snapshot.build is not None:
            module = self.snapshot.build(rngs=nnx.Rngs(self.make_rng("params")))
        module = nnx.clone(module)
        before = _values(module)
        self._run(module, x, True)
        after = _values(module)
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
    def own_form(self, variables: Variables, x: chex.ArrayTree) -> nnx.Module:
        """Returns a new copy of the module that holds `variables`, in evaluation mode."""
        module = self._holding(variables)
        _set_mode(module, False)
        return module

    @nn.nowrap
    def _holding(self, variables: Variables) -> nnx.Module:
        module = nnx.clone(self.snapshot.module)
        places = _variables(module)
        values = traverse_util.flatten_dict(variables)
        params = {path for path in places if path[0] == "params"}
        if not params <= values.keys() <= places.keys():
            raise SettingsError(adapter.MISFIT)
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


def from_nnx(module: nnx.Module) -> FromNnx:
    """Returns a linen module that stands for `module` as it is now."""
    return FromNnx(_Snapshot(nnx.clone(module)), parent=None)


def from_builder(build: Callable[..., nnx.Module]) -> FromNnx:
    """Returns a linen module that draws its weights by `build(rngs=...)`.

    Its constants, which are not saved, are those that the seed 0 gives.
    """
    module = build(rngs=nnx.Rngs(0))
    if not isinstance(module, nnx.Module) or not callable(module):
        raise SettingsError(
            f"{adapter.name_of(build)}(rngs) must return a callable NNX module, got an "
            f"object of type {type(module).__name__}."
        )
    return FromNnx(_Snapshot(nnx.clone(module), build), parent=None)
