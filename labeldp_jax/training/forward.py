"""The forward pass, in training or evaluation mode. No other module calls a model."""

import functools
import math
from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.runtime import devices
from labeldp_jax.training import modes, parallel, shapes
from labeldp_jax.training.adapters import Model, Variables, as_module, bridged

_VALUES_PER_BATCH = 2**18
_ACCELERATED_BATCHES = 16


def _keys(key: jax.Array) -> dict[str, jax.Array]:
    """Returns flax's random streams. It serves any other stream from "params"."""
    return dict(zip(("params", "dropout"), jax.random.split(key), strict=True))


def init_variables(model: nn.Module, key: jax.Array, x: chex.ArrayTree) -> Variables:
    """Returns the parameters and the other collections, such as batch statistics."""
    with bridged(True):
        return dict(model.init(_keys(key), x, **modes.switches(model.__call__, True)))


def abstract_variables(
    model: nn.Module, x: chex.ArrayTree
) -> tuple[Variables, jax.ShapeDtypeStruct]:
    """Returns the shapes of the variables and of the logits, computing neither."""
    init = functools.partial(init_variables, model)
    variables = jax.eval_shape(init, jax.random.key(0), x)
    logits = jax.eval_shape(functools.partial(eval_logits, model), variables, x)
    return variables, logits


def check_logits(model: nn.Module, batch: chex.ArrayTree, num_classes: int) -> None:
    """Raises unless `model` maps `batch` to one logit a class."""
    logits = abstract_variables(model, batch)[1]
    wanted = (shapes.count_rows(batch), num_classes)
    if getattr(logits, "shape", None) != wanted:
        raise SettingsError(
            f"The model must return logits of shape {wanted} "
            f"for this batch, but returns {getattr(logits, 'shape', type(logits))}."
        )


def _in_bfloat16(value: jax.Array) -> jax.Array:
    return value.astype(jnp.bfloat16) if value.dtype == jnp.float32 else value


def train_logits(
    model: nn.Module,
    variables: Variables,
    key: jax.Array,
    x: chex.ArrayTree,
    *,
    bfloat16: bool = False,
    axis_name: parallel.AxisName = None,
) -> tuple[jax.Array, Variables]:
    """Returns the logits in training mode, and the collections that it updated.

    With `bfloat16` the model sees its parameters and inputs in that type. Their
    gradients, the logits and the batch statistics stay in float32. With `axis_name`,
    batch norm takes its statistics over the rows of all devices.
    """
    if bfloat16:
        params, x = jax.tree.map(_in_bfloat16, (variables["params"], x))
        variables = {**variables, "params": params}
    with bridged(True, parallel.names(axis_name)):
        logits, updated = model.apply(
            variables,
            x,
            rngs=_keys(key),
            mutable=[name for name in variables if name != "params"],
            **modes.switches(model.__call__, True),
        )
    return logits.astype(jnp.float32) if bfloat16 else logits, dict(updated)


def check_statistics(
    model: nn.Module,
    variables: Variables,
    x: chex.ArrayTree,
    axis_name: parallel.AxisName,
) -> None:
    """Raises if training would update a collection from one device's rows alone."""
    if not parallel.names(axis_name) or len(variables) == 1:
        return

    def update(variables: Variables, x: chex.ArrayTree) -> Variables:
        key = jax.random.key(0)
        return train_logits(model, variables, key, x, axis_name=axis_name)[1]

    differs = parallel.differs(update, variables, shapes.example_batch(x), axis_name)
    for path, is_own in jax.tree.leaves_with_path(differs):
        if is_own:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise SettingsError(
                f"The model would compute {name} from one device's rows. Use flax's "
                f"BatchNorm, or take the mean over {axis_name!r} with jax.lax.pmean."
            )


def eval_logits(model: nn.Module, variables: Variables, x: chex.ArrayTree) -> jax.Array:
    """Returns the logits in evaluation mode."""
    with bridged(False):
        return model.apply(variables, x, **modes.switches(model.__call__, False))  # type: ignore[return-value]


_shared_eval_logits = jax.jit(eval_logits, static_argnums=0)


def _compiled(model: nn.Module) -> Callable[[Variables, chex.ArrayTree], jax.Array]:
    try:
        hash(model)
    except TypeError:  # A module with a list for a field.
        return jax.jit(functools.partial(eval_logits, model))
    return functools.partial(_shared_eval_logits, model)


def rows_per_batch(x: chex.ArrayTree, *, accelerated: bool) -> int:
    """Returns how many rows of `x` to predict at once: more, to fill an accelerator."""
    values = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))
    rows = int(np.clip(_VALUES_PER_BATCH // values, 1, 4096))
    return _ACCELERATED_BATCHES * rows if accelerated else rows


def predict_logits(model: Model, variables: Variables, x: chex.ArrayTree) -> np.ndarray:
    """Returns the logits in evaluation mode for any number of rows, in batches of one size.

    `x` is an array, or a pytree of arrays whose first axis is the rows.
    """
    if not (count := shapes.count_rows_or_zero(x)):
        raise DataError("There are no rows to predict.")
    apply = _compiled(as_module(model))
    variables = jax.device_put(variables)
    size = rows_per_batch(x, accelerated=not devices.on_cpu())
    size = min(size, 1 << (count - 1).bit_length())
    batches = shapes.padded_batches(x, size)
    parts = [*devices.fetched(apply(variables, batch) for batch in batches)]
    if parts[0].shape[:1] != (size,):
        raise SettingsError(
            f"The model must give logits for each row, but gave the shape "
            f"{parts[0].shape} for {size} rows."
        )
    return np.concatenate(parts)[:count]
