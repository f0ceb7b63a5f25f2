"""Keyed states, for methods that read private rows and draw noise at every step."""

import dataclasses

import chex
import jax
import numpy as np
import optax

from labeldp_jax import array_ops, randomness, training
from labeldp_jax.accounting import traces
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.methods import one_noise
from labeldp_jax.methods.dp_sgd.clipping import check_precision
from labeldp_jax.methods.state import STATIC, State, compiled_init, has_shapes
from labeldp_jax.runtime import hosts
from labeldp_jax.training import parallel
from labeldp_jax.training.forward import Variables

LOSS = optax.softmax_cross_entropy_with_integer_labels


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KeyedState(State):
    """The weights, with the secret key of every step's batch and noise."""

    train: training.TrainState
    noise_key: jax.Array | None = dataclasses.field(repr=False)
    taken: jax.Array | np.int32
    rows: int = dataclasses.field(metadata=STATIC)


def run_key(noise_key: jax.Array, train: training.TrainState, use: str) -> jax.Array:
    """Returns the child of `noise_key` for a run with this start and these settings.

    If a key is used again, two noises that differ only in scale would cancel.
    """
    return randomness.named_key(noise_key, f"{use} {train.key_data.tolist()}")


def check_targets(x: chex.ArrayTree, y: chex.ArrayTree) -> None:
    """Raises unless every array of `y` has a row for each of `x`."""
    rows = training.count_rows(x)
    for shape in map(np.shape, jax.tree.leaves(y)):
        if shape[:1] != (rows,):
            raise DataError(
                f"Got {rows} rows of features and labels of shape {shape}. "
                "Give arrays with one label a row."
            )


def check_step(
    trainer: training.Trainer, state: KeyedState, x: chex.ArrayTree, y: chex.ArrayTree
) -> None:
    """Raises unless a method's step has the rows of `init`, and knows of all its devices."""
    one_noise.check_devices(
        "Build the method with the map's axis_name, and give every device all the rows.",
        parallel.names(trainer.axis_name),
    )
    parallel.count_devices(trainer.axis_name)
    if (rows := training.count_rows(x)) != state.rows:
        raise DataError(
            f"init was given {state.rows} rows, and step {rows}. Pass all of the "
            "same rows to every step, on every device. It draws its own batch."
        )
    check_targets(x, y)


def check_bare_step(
    trainer: training.Trainer, x: chex.ArrayTree, y: chex.ArrayTree
) -> None:
    """Raises unless a step that is given its key runs on one device, or in an ensemble."""
    remedy = "Use methods.dp_sgd or methods.pd_sgd, with the map's axis_name."
    if parallel.names(trainer.axis_name):
        raise SettingsError(f"A bare step takes no axis_name. {remedy}")
    if trainer.axis_name is None:
        one_noise.check_devices(remedy, [parallel.MEMBERS])
    check_targets(x, y)


def check_variables(variables: Variables) -> None:
    """Raises if the model keeps statistics of its batches, or is in half precision."""
    check_precision(variables)
    if others := sorted(variables.keys() - {"params"}):
        raise SettingsError(
            f"The model keeps {others[0]}, which would carry rows past the noise. "
            "Replace batch norm by flax's GroupNorm or LayerNorm."
        )


def first_train_state(
    trainer: training.Trainer, key: jax.Array, x: chex.ArrayTree, y: chex.ArrayTree
) -> training.TrainState:
    """Checks the arguments of a method's `init`, and initialises without reading a row."""
    traces.check_eager_init()
    randomness.check_public(key)
    hosts.check_alone("init")
    for leaf in jax.tree.leaves(x):
        if not has_shapes(leaf):
            array_ops.check_features(leaf)
    check_targets(x, y)
    blank = training.example_batch(x)
    variables, logits = training.abstract_variables(trainer.model, blank)
    check_variables(variables)
    if trainer.loss is LOSS and not has_shapes(y):
        encode_labels(y, logits.shape[-1])
    return compiled_init(trainer)(key, blank)
