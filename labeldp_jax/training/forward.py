"""Calls a flax linen module, whichever name it gives to its training switch."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

Variables = dict[str, Any]

# Each known argument, with its value in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_VALUES_PER_BATCH = 2**18


def _mode(model: nn.Module, train: bool) -> dict[str, Any]:
    names = inspect.signature(model.__call__).parameters
    return {name: value == train for name, value in _SWITCHES.items() if name in names}


def init_variables(model: nn.Module, key: jax.Array, x: jax.Array) -> Variables:
    """Returns the parameters and the other collections, such as batch statistics."""
    keys = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
    return dict(model.init(keys, x, **_mode(model, True)))


def abstract_variables(model: nn.Module, x: Any) -> tuple[Variables, Any]:
    """Returns the shapes of the variables and of the logits, computing neither."""
    variables = jax.eval_shape(
        functools.partial(init_variables, model), jax.random.key(0), x
    )
    return variables, jax.eval_shape(
        functools.partial(eval_logits, model), variables, x
    )


def _halved(value: jax.Array) -> jax.Array:
    return value.astype(jnp.bfloat16) if value.dtype == jnp.float32 else value


def train_logits(
    model: nn.Module,
    variables: Variables,
    key: jax.Array,
    x: jax.Array,
    *,
    bfloat16: bool = False,
) -> tuple[jax.Array, Variables]:
    """Returns the logits in training mode, and the collections that it updated.

    With `bfloat16` the model sees its parameters and inputs in that type. Their
    gradients, the logits and the batch statistics stay in float32.
    """
    if bfloat16:
        params, x = jax.tree.map(_halved, (variables["params"], x))
        variables = {**variables, "params": params}
    logits, updated = model.apply(
        variables,
        x,
        # Flax serves every stream that has no key of its own from "params".
        rngs=dict(zip(("params", "dropout"), jax.random.split(key), strict=True)),
        mutable=[name for name in variables if name != "params"],
        **_mode(model, True),
    )
    return logits.astype(jnp.float32) if bfloat16 else logits, dict(updated)


def eval_logits(model: nn.Module, variables: Variables, x: jax.Array) -> jax.Array:
    """Returns the logits in evaluation mode."""
    return model.apply(variables, x, **_mode(model, False))  # type: ignore[return-value]


_shared_eval_logits = jax.jit(eval_logits, static_argnums=0)


def _compiled(model: nn.Module) -> Callable[[Variables, Any], jax.Array]:
    try:
        hash(model)
    except TypeError:  # A module with a list for a field.
        return jax.jit(functools.partial(eval_logits, model))
    return functools.partial(_shared_eval_logits, model)


def rows_per_batch(x: Any) -> int:
    """Returns how many rows of `x` to predict at once."""
    return int(np.clip(_VALUES_PER_BATCH // x[0].size, 1, 4096))


def padded_batches(x: Any, size: int) -> Iterator[np.ndarray]:
    """Yields `x` in batches of one size; the last is filled with copies of its last row."""
    for start in range(0, len(x), size):
        yield x[np.minimum(np.arange(start, start + size), len(x) - 1)]


def predict_logits(model: nn.Module, variables: Variables, x: np.ndarray) -> np.ndarray:
    """Returns `eval_logits` for any number of rows, in batches of one size."""
    apply, variables = _compiled(model), jax.device_put(variables)
    size = min(rows_per_batch(x), 1 << (len(x) - 1).bit_length())
    parts = [np.asarray(apply(variables, batch)) for batch in padded_batches(x, size)]
    return np.concatenate(parts)[: len(x)]
