"""Keyed states, for methods that read private rows and draw noise at every step."""

import dataclasses
from typing import Any, Self

import chex
import flax.serialization
import jax
import numpy as np
import optax

from labeldp_jax import array_ops, randomness, training
from labeldp_jax.accounting import traces
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.methods.dp_sgd.clipping import check_precision
from labeldp_jax.runtime import hosts
from labeldp_jax.training.forward import Variables

LOSS = optax.softmax_cross_entropy_with_integer_labels


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KeyedState:
    """A pytree that holds a secret key, which flax's checkpoints and pickle leave out."""

    train: training.TrainState
    noise_key: jax.Array | None = dataclasses.field(repr=False)
    taken: jax.Array | np.int32
    rows: int = dataclasses.field(metadata={"static": True})

    def __init_subclass__(cls) -> None:
        flax.serialization.register_serialization_state(cls, _saved, _restored)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"noise_key": None}

    def replace(self, **fields: object) -> Self:
        """Returns a copy with these fields changed."""
        return dataclasses.replace(self, **fields)  # type: ignore[arg-type]

    def _step_key(self, x: jax.Array) -> jax.Array:
        """Returns the key of the next step, which must be on the rows of `init`."""
        if len(x) != self.rows:
            raise DataError(
                f"init was given {self.rows} rows, and step {len(x)}. Pass all of the "
                "same rows to every step, which draws its own batch."
            )
        if self.noise_key is None:
            raise SettingsError(
                "This state has no noise key. Go on from "
                "state.replace(noise_key=labeldp_jax.secret_key())."
            )
        return jax.random.fold_in(self.noise_key, self.taken)


def _arrays(state: KeyedState) -> dict[str, object]:
    return {
        field.name: getattr(state, field.name)
        for field in dataclasses.fields(state)
        if field.name != "noise_key" and not field.metadata.get("static")
    }


def _saved(state: KeyedState) -> dict[str, object]:
    return flax.serialization.to_state_dict(_arrays(state)) | {"rows": state.rows}


def _restored(template: KeyedState, saved: dict[str, Any]) -> KeyedState:
    arrays = flax.serialization.from_state_dict(_arrays(template), saved)
    return template.replace(**arrays, rows=int(saved["rows"]))


def check_targets(x: jax.Array, y: object) -> None:
    """Raises unless every array of `y` has a row for each of `x`."""
    for shape in map(np.shape, jax.tree.leaves(y)):
        if shape[:1] != (len(x),):
            raise DataError(
                f"Got {len(x)} rows of features and labels of shape {shape}. "
                "Give arrays with one label a row."
            )


def check_variables(variables: Variables) -> None:
    """Raises if the model keeps statistics of its batches, or is in half precision."""
    check_precision(variables)
    if others := sorted(variables.keys() - {"params"}):
        raise SettingsError(
            f"The model keeps {others[0]}, which would carry rows past the noise. "
            "Replace batch norm by flax's GroupNorm or LayerNorm."
        )


def first_train_state(
    trainer: training.Trainer,
    key: jax.Array,
    noise_key: jax.Array,
    x: jax.Array,
    y: chex.ArrayTree,
) -> training.TrainState:
    """Checks the arguments of a method's `init`, and initialises without reading a row."""
    traces.check_eager_init()
    randomness.check_public(key)
    hosts.check_alone("init")
    array_ops.check_features(x)
    check_targets(x, y)
    blank = np.zeros_like(x[:2])
    variables, logits = training.abstract_variables(trainer.model, blank)
    check_variables(variables)
    if trainer.loss is LOSS:
        encode_labels(y, logits.shape[-1])
    return jax.jit(trainer.init)(key, blank)
