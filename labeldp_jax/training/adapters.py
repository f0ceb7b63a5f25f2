"""Model adapters, which present an NNX module or an `(init, apply)` pair as a linen module."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Union

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.linen.module import InterceptorContext

from labeldp_jax.errors import SettingsError
from labeldp_jax.models import adapter
from labeldp_jax.models.adapter import Path, Variables
from labeldp_jax.training import modes

if TYPE_CHECKING:
    from flax import nnx

Init = Callable[[jax.Array, Any], chex.ArrayTree]
Apply = Callable[[Any, Any], jax.Array]
Model = Union[nn.Module, "nnx.Module", Callable[..., "nnx.Module"], tuple[Init, Apply]]
"""Any kind of model that `as_module` takes."""


def _pair_path(path: jax.tree_util.KeyPath) -> Path:
    names = [jax.tree_util.keystr((entry,), simple=True) for entry in path]
    if names[:1] == ["params"]:  # flax refuses that name directly inside its own.
        names[0] = "(params)"
    return ("params", *(names or ["value"]))


class FromPair(adapter.Adapter):
    """Two pure functions, whose parameters may be any pytree of arrays."""

    init_function: Init
    apply_function: Apply

    @nn.compact
    def __call__(
        self, x: chex.ArrayTree, train: bool = False, axes: tuple[str, ...] = ()
    ) -> jax.Array:
        if self.is_initializing():
            self.put(self._first_values(x))
        params = self.own_form(dict(self.variables), x)
        return self.apply_function(
            params, x, **modes.switches(self.apply_function, train, 2)
        )

    def _first_values(self, x: chex.ArrayTree) -> dict[Path, jax.Array]:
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
    def own_form(self, variables: Variables, x: chex.ArrayTree) -> chex.ArrayTree:
        """Returns the parameters in the pytree that `init` gives for `x`."""
        values = traverse_util.flatten_dict(variables)
        like = jax.eval_shape(self.init_function, jax.random.key(0), x)
        if values.keys() != {_pair_path(p) for p, _ in jax.tree.leaves_with_path(like)}:
            raise SettingsError(adapter.MISFIT)
        return jax.tree.map_with_path(lambda path, _: values[_pair_path(path)], like)

    @nn.nowrap
    def describe(self) -> dict[str, str | float]:
        names = map(adapter.name_of, (self.init_function, self.apply_function))
        return dict(zip(("init", "apply"), names, strict=True))


def _constructor(function: Callable[..., object]) -> Callable[..., object]:
    """Returns a function with the signature that NNX's metaclass hides in a class."""
    if isinstance(function, functools.partial):
        inner = _constructor(function.func)
        return functools.partial(inner, *function.args, **function.keywords)
    if isinstance(function, type):
        return functools.partial(function.__init__, None)  # type: ignore[misc]
    return function


def _takes_only_rngs(function: Callable[..., object]) -> bool:
    try:
        signature = inspect.signature(_constructor(function))
        signature.bind(rngs=None)
    except (TypeError, ValueError):
        return False
    return "rngs" in signature.parameters


def as_module(model: Model | object) -> nn.Module:
    """Wraps any supported kind of model as a flax linen module; a linen module stays as it is.

    Args:
      model: A flax linen module; a flax NNX module, which is copied and whose present
        weights are the initial ones; a function or class that builds an NNX module
        from the one argument `rngs`, so that each key gives new weights; a bridge
        between linen and NNX; or a pair of
        `init(key, x) -> params` and `apply(params, x) -> logits`.

    >>> from flax import nnx
    >>> module = as_module(nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
    >>> jax.tree.map(jnp.shape, module.init(jax.random.key(0), jnp.ones((1, 4))))
    {'params': {'bias': (3,), 'kernel': (4, 3)}}
    """
    if isinstance(model, nn.Module):
        return model
    if adapter.is_nnx(model) and callable(model):
        from labeldp_jax.training import nnx_adapter

        return nnx_adapter.from_nnx(model)  # type: ignore[arg-type]
    if callable(model) and _takes_only_rngs(model):
        from labeldp_jax.training import nnx_adapter

        return nnx_adapter.from_builder(model)
    if isinstance(model, tuple | list) and [*map(callable, model)] == [True, True]:
        return FromPair(model[0], model[1], parent=None)
    kind = (
        f"the class {model.__name__}, not an instance"
        if isinstance(model, type)
        else f"an object of type {type(model).__name__}"
    )
    raise SettingsError(
        "A model is a callable flax linen or NNX module, a function from `rngs` to an "
        f"NNX module, or a pair of functions (init, apply); got {kind}."
    )


def own_form(model: Model, variables: Variables, x: chex.ArrayTree) -> Any:
    """Converts trained variables back to the form that your own kind of model uses.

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
    if isinstance(module, adapter.Adapter):
        return module.own_form(variables, x)
    return variables


def bridged(
    train: bool, axes: tuple[str, ...] = ()
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which each `ToLinen` passes the mode on to its NNX module.

    In it, every batch norm of either kind takes its statistics over the mapped `axes`.
    """

    def switch(
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: InterceptorContext,
    ) -> object:
        module = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if adapter.is_bridge(module):
            from labeldp_jax.training import nnx_adapter

            method = nnx_adapter.bridge_method(module, train, axes)
            kwargs = {"nnx_method": method} | kwargs
        elif axes and isinstance(module, adapter.Adapter):
            kwargs = {"axes": axes} | kwargs
        elif axes and isinstance(module, nn.BatchNorm):
            modes.check_unmasked(module, args, kwargs)
            # A bound module is frozen, and is a copy that lasts for one `apply`.
            object.__setattr__(module, "axis_name", modes.norm_axes(module, axes))
        return call(*args, **kwargs)

    return nn.intercept_methods(switch)
