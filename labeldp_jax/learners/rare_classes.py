"""Keeps a network's chance of a rare class from collapsing under randomized labels.

A network that starts from even chances reaches a low base rate through its weights, so unusual
rows fall furthest, and those are often the rows of the rare class. Nothing brings them back,
since the gradient of the likelihood vanishes with the chance. So the network starts at the base
rate, and pays a penalty below a floor.
"""

from typing import NamedTuple, Self

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import models
from labeldp_jax.learners.targets import RowTargets
from labeldp_jax.learners.validation import ClassValidation
from labeldp_jax.training.trainer import Loss, TrainState

_RARE = 0.1  # Of the commonest class's share.
# In standard errors of that share, so that noise makes none of even classes rare.
_CLEAR_OF_NOISE = 8.0
_FLOOR = 0.1  # Of the least share that the release tells from 0.
_PENALTY = 0.01
_MAX_CELLS = 2**22


def _unbiased_sample(targets: RowTargets) -> np.ndarray | None:
    """Returns [n, classes] of unbiased one-hot labels, if the loss is their likelihood."""
    validation = targets.validation
    if targets.is_flat or not isinstance(validation, ClassValidation):
        return None
    unbiased = getattr(validation.mechanism, "unbiased_one_hot", None)
    # Where rows were randomized in several ways, only the held-out ones keep their release.
    release = validation.release
    if isinstance(targets.values, tuple):
        release = targets.values[0][targets.rows]
    if unbiased is None or not len(release):
        return None
    step = 1 + len(release) * targets.num_outputs // _MAX_CELLS
    return np.asarray(unbiased(release[::step]), float)


class RareClasses(NamedTuple):
    """The estimated share of each class, and its least chance, which is 0 unless it is rare."""

    shares: np.ndarray
    floors: np.ndarray

    @classmethod
    def of(cls, targets: RowTargets) -> Self | None:
        """Reads them from the release, if it has noise and shows a class to be rare."""
        if (unbiased := _unbiased_sample(targets)) is None:
            return None
        shares = unbiased.mean(0)
        noise = np.sqrt((np.square(unbiased).mean(0) - shares).clip(0))
        is_clear = shares.max() > _CLEAR_OF_NOISE * noise / np.sqrt(len(unbiased))
        is_rare = is_clear & (shares < _RARE * shares.max())
        least = np.minimum(noise / np.sqrt(len(targets.rows)), 1 / len(shares))
        floors = is_rare * _FLOOR * least
        return cls(np.maximum(shares, least), floors) if floors.any() else None

    def with_floors(self, loss: Loss) -> Loss:
        """Returns the loss plus a penalty on each chance below its floor."""
        rare = np.flatnonzero(self.floors)

        def penalised(logits: jax.Array, values: chex.ArrayTree) -> jax.Array:
            below = np.log(self.floors[rare]) - jax.nn.log_softmax(logits)[..., rare]
            penalty = jnp.square(jax.nn.relu(below)).sum(-1)
            return loss(logits, values) + _PENALTY * penalty

        return penalised

    def at_base_rate(self, model: nn.Module, state: TrainState) -> TrainState:
        """Returns a first state that predicts the shares, if the model's last layer is known."""
        if type(model) not in (models.Linear, models.MLP, models.CNN):
            return state
        last = f"Dense_{len(model.widths) if isinstance(model, models.MLP) else 0}"
        params = state.variables["params"]
        layer = {
            "kernel": jnp.zeros_like(params[last]["kernel"]),
            "bias": jnp.log(self.shares.astype(np.float32)),
        }
        return state.starting_from({"params": params | {last: layer}})
