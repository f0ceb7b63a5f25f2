"""The train state and the pure step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from labeldp_jax import errors
from labeldp_jax.runtime import devices
from labeldp_jax.training import forward, optimizers, shapes
from labeldp_jax.training.adapters import Variables, as_module

Loss = Callable[[jax.Array, Any], jax.Array]
"""Maps logits and a pytree of targets, each with a row an example, to row losses."""

Augment = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps a key and a batch to a batch."""

Mix = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""Blends rows as `labeldp_jax.augment.mixup` does."""

Objective = Callable[[optax.Params], tuple[jax.Array, Variables]]
"""Maps parameters to a batch's loss, and to the other collections as it updates them."""


class TrainState(NamedTuple):
    """The state of a `Trainer`: the weights, their moving average and the optimiser's state.

    Attributes:
      step: The number of steps taken.
      variables: The module's parameters and other collections.
      average: Their exponential moving average, which predictions use.
      opt_state: The optimiser's state.
      key_data: The public key of dropout and augmentation, as storable integers.
    """

    step: jax.Array
    variables: Variables
    average: Variables
    opt_state: optax.OptState
    key_data: jax.Array


class StepInfo(NamedTuple):
    """The diagnostics of one training step: the batch's mean loss."""

    loss: jax.Array


def decayed(params: optax.Params) -> chex.ArrayTree:
    """Returns which parameters weight decay applies to: not biases or scales."""
    return jax.tree.map(lambda p: p.ndim > 1, params)


def _check_targets(x: jax.Array, targets: chex.ArrayTree) -> None:
    """Raises unless some target has a row for each input. Others may be constants."""
    rows = shapes.lengths(x)[0]
    lengths = [length for length in shapes.lengths(targets) if length is not None]
    if rows == 0 or (lengths and rows not in lengths):
        raise errors.DataError(
            "A step needs one or more rows, and a target for each; got "
            f"{rows} rows of inputs and {lengths[0] if lengths else 0} of targets."
        )


def _mixed_losses(
    loss: Loss, logits: jax.Array, targets: chex.ArrayTree, share: jax.Array
) -> jax.Array:
    """Blends each row's losses for its own target and for its partner's."""
    shapes.common_length("With mixup, the logits and targets", (logits, targets))
    losses = loss(logits, targets)
    if np.ndim(share) and (losses.ndim != share.ndim or len(losses) != len(logits)):
        raise errors.SettingsError(
            f"With mixup, the loss must give one value for each of {len(logits)} rows, "
            f"got the shape {losses.shape}."
        )
    partners = jax.tree.map(lambda array: jnp.roll(array, 1, axis=0), targets)
    return share * losses + (1 - share) * loss(logits, partners)


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """Bundles a model, an optimiser and a loss into a pure `init` and a pure training `step`.

    A linen module's `__call__` takes a batch and, if it has dropout or batch norm, one
    of `train`, `training`, `is_training`, `deterministic` or `use_running_average`.

    Attributes:
      model: Any kind that `as_module` takes; it is kept as a linen module.
      optimizer: Any of optax's. `step` also gives it `value`, `grad` and `value_fn`.
      ema_decay: The decay of the moving average. With 0 it is the latest value.
      warm_ema: Whether the decay starts low, so that the first weights fade sooner.
      average_statistics: Whether batch statistics are averaged too, or copied.
      bfloat16: Whether the model computes in that type while it trains.
    """

    model: nn.Module
    optimizer: optax.GradientTransformation
    loss: Loss
    ema_decay: float = 0.0
    augment: Augment | None = None
    mix: Mix | None = None
    warm_ema: bool = True
    average_statistics: bool = True
    bfloat16: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_module(self.model))
        errors.fraction("ema_decay", self.ema_decay)

    def init(self, key: jax.Array, x: jax.Array) -> TrainState:
        """Returns the first state; `x` is a batch that gives the input's shape."""
        init_key, step_key = jax.random.split(key)
        variables = forward.init_variables(self.model, init_key, x)
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            variables=variables,
            average=jax.tree.map(jnp.copy, variables),
            opt_state=optimizers.init(self.optimizer, variables["params"]),
            key_data=jax.random.bits(step_key, (2,), jnp.uint32),
        )

    def step(
        self, state: TrainState, x: jax.Array, targets: chex.ArrayTree
    ) -> tuple[TrainState, StepInfo]:
        """Takes one optimiser step on a batch."""
        _check_targets(x, targets)
        model_key, augment_key, mix_key = jax.random.split(self.step_key(state), 3)
        x = devices.by_rows(x)
        if self.augment is not None:
            x = self.augment(augment_key, x)
        x, share = (x, None) if self.mix is None else self.mix(mix_key, x)

        def objective(params: optax.Params) -> tuple[jax.Array, Variables]:
            variables = {**state.variables, "params": params}
            logits, updated = forward.train_logits(
                self.model, variables, model_key, x, bfloat16=self.bfloat16
            )
            if share is None:
                return self.loss(logits, targets).mean(), updated
            return _mixed_losses(self.loss, logits, targets, share).mean(), updated

        return self.descend(state, objective)

    def descend(
        self, state: TrainState, objective: Objective
    ) -> tuple[TrainState, StepInfo]:
        """Takes one optimiser step on an objective of your own.

        `objective(params)` returns the loss, and the updated collections besides the
        parameters, such as batch statistics.
        """
        (loss, updated), grads = jax.value_and_grad(objective, has_aux=True)(
            state.variables["params"]
        )
        extra = {"value": loss, "grad": grads, "value_fn": lambda p: objective(p)[0]}
        return self.update(state, grads, updated, **extra), StepInfo(loss)

    def step_key(self, state: TrainState) -> jax.Array:
        """Returns the public key of the next step."""
        key = jax.random.wrap_key_data(state.key_data, impl="threefry2x32")
        return jax.random.fold_in(key, state.step)

    def update(
        self,
        state: TrainState,
        grads: optax.Updates,
        updated: Variables,
        **extra: object,
    ) -> TrainState:
        """Applies a gradient; `updated` holds the collections besides parameters.

        The keywords go to an optimiser that takes extra arguments.
        """
        params, opt_state = optimizers.update(
            self.optimizer, grads, state.opt_state, state.variables["params"], **extra
        )
        variables = {**updated, "params": params}
        warming = (1 + state.step) / (10 + state.step) if self.warm_ema else 1.0
        decay = jnp.minimum(self.ema_decay, warming)

        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            if not jnp.issubdtype(new.dtype, jnp.floating):
                return new
            return (decay * old + (1 - decay) * new).astype(new.dtype)

        average = jax.tree.map(blend, state.average, variables)
        if not self.average_statistics:
            average |= updated
        return TrainState(state.step + 1, variables, average, opt_state, state.key_data)

    def logits(self, state: TrainState, x: jax.Array) -> jax.Array:
        """Returns the averaged model's logits in evaluation mode."""
        return forward.eval_logits(self.model, state.average, x)
