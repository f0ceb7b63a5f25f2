"""Puts a model in training or evaluation mode, however it is switched."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import nnx
from flax.linen.module import InterceptorContext

# Each known name, with its value in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def _open_arguments(function: Callable[..., Any], positional: int) -> list[str]:
    """Returns the names that are left once `positional` arguments are given."""
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.name
        for place, parameter in enumerate(parameters)
        if place >= positional or parameter.kind is parameter.KEYWORD_ONLY
    ]


def switches(
    function: Callable[..., Any], train: bool, positional: int = 0
) -> dict[str, bool]:
    """Returns the keywords that set the mode of `function`, after its positional ones."""
    names = _open_arguments(function, positional)
    return {name: value == train for name, value in _SWITCHES.items() if name in names}


def _attributes(layer: object, train: bool) -> dict[str, bool]:
    """Returns the new values of the switches that `layer` keeps as attributes."""
    return {
        name: value == train
        for name, value in _SWITCHES.items()
        if isinstance(vars(layer).get(name), bool)
    }


def set_mode(module: nnx.Module, train: bool) -> None:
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


def call_nnx(
    module: nnx.Module, *args: Any, in_training: bool, key: jax.Array, **kwargs: Any
) -> jax.Array:
    """Sets the mode of `module` in place, and calls it. Given arguments are kept."""
    set_mode(module, in_training)
    held = {
        type(layer.to_nnx__module)
        for _, layer in nnx.iter_modules(module)
        if isinstance(layer, nnx.bridge.ToNNX)
    }

    def switch_held(
        call: Callable[..., Any], args: Any, kwargs: Any, context: InterceptorContext
    ) -> Any:
        linen = context.module
        is_held = type(linen) in held and not isinstance(linen.parent, nn.Module)
        if is_held and context.method_name == "__call__":
            mode = switches(linen.__call__, in_training, len(args))
            fields = _attributes(linen, in_training)
            kwargs = {n: v for n, v in mode.items() if n not in fields} | kwargs
        return call(*args, **kwargs)

    function: Callable[..., jax.Array] = module.__call__  # type: ignore[operator]
    mode: dict[str, Any] = switches(function, in_training, len(args))
    if "rngs" in _open_arguments(function, len(args)):
        mode["rngs"] = nnx.Rngs(key)
    with nn.intercept_methods(switch_held):
        return function(*args, **mode | kwargs)


def dropout_key(module: nn.Module) -> jax.Array:
    """Returns a fresh key in training, and in evaluation, which has none, a fixed one."""
    has_key = module.has_rng("dropout") or module.has_rng("params")
    return module.make_rng("dropout") if has_key else jax.random.key(0)


def bridged(train: bool) -> contextlib.AbstractContextManager[None]:
    """Within it, each `ToLinen`, at any depth, passes the mode on to its NNX module."""

    def switch(
        call: Callable[..., Any], args: Any, kwargs: Any, context: InterceptorContext
    ) -> Any:
        is_bridge = isinstance(context.module, nnx.bridge.ToLinen)
        if is_bridge and context.method_name == "__call__":

            def method(module: nnx.Module, *args: Any, **kwargs: Any) -> jax.Array:
                key = dropout_key(context.module)
                return call_nnx(module, *args, in_training=train, key=key, **kwargs)

            kwargs = {"nnx_method": method} | kwargs
        return call(*args, **kwargs)

    return nn.intercept_methods(switch)
