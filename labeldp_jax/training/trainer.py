"""The train state and the pure step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from labeldp_jax import errors
from labeldp_jax.runtime import devices
from labeldp_jax.training import forward, optimizers, parallel, shapes
from labeldp_jax.training.adapters import Variables, as_module

Loss = Callable[[jax.Array, Any], jax.Array]
"""Maps logits and a pytree of targets, each with a row an example, to row losses."""

Figures = Mapping[str, jax.Array]

Measure = Callable[[jax.Array, Any], Figures]
"""Maps what a `Loss` takes to named figures, each with a value a row."""

Augment = Callable[[jax.Array, Any], Any]
"""Maps a key and a batch to a batch."""

Mix = Callable[[jax.Array, Any], tuple[Any, jax.Array]]
"""Blends rows as `labeldp_jax.augment.mixup` does."""

Objective = Callable[
    [optax.Params], tuple[jax.Array, Variables] | tuple[jax.Array, Variables, Figures]
]
"""Maps parameters to a batch's loss, the other collections as it updates them, and any figures."""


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

    def starting_from(self, variables: Variables) -> "TrainState":
        """Returns the state with copies of `variables` as its weights and as their average."""
        weights, average = (jax.tree.map(jnp.array, variables) for _ in range(2))
        return self._replace(variables=weights, average=average)


class StepInfo(NamedTuple):
    """The diagnostics of one training step.

    Attributes:
      loss: The batch's mean loss.
      figures: The method's further scalars by name, such as FixMatch's "confident".
    """

    loss: jax.Array
    figures: Figures = {}  # noqa: RUF012  A read-only mapping is no pytree.


def decayed(params: optax.Params) -> chex.ArrayTree:
    """Returns which parameters weight decay applies to: not biases or scales."""
    return jax.tree.map(lambda p: p.ndim > 1, params)


def _check_targets(x: chex.ArrayTree, targets: chex.ArrayTree) -> None:
    """Raises unless some target has a row for each input. Others may be constants."""
    rows = shapes.count_rows_or_zero(x)
    lengths = [length for length in shapes.lengths(targets) if length is not None]
    if rows == 0 or (lengths and rows not in lengths):
        raise errors.DataError(
            "A step needs one or more rows, and a target for each; got "
            f"{rows} rows of inputs and {lengths[0] if lengths else 0} of targets."
        )


def _check_row_losses(
    losses: jax.Array, rows: int, setting: str, *, flat: bool
) -> None:
    if (losses.shape if flat else losses.shape[:1]) != (rows,):
        raise errors.SettingsError(
            f"With {setting}, the loss must give one value for each of {rows} rows, "
            f"got the shape {losses.shape}."
        )


class _Blend(NamedTuple):
    """What mixup did: each row's own share, and its partner's targets."""

    share: jax.Array
    partners: chex.ArrayTree


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """Bundles a model, an optimiser and a loss into a pure `init` and a pure training `step`.

    A linen module's `__call__` takes a batch and, if it has dropout or batch norm, one
    of `train`, `training`, `is_training`, `deterministic` or `use_running_average`.
    A batch is an array, or any pytree of arrays whose first axis is the rows.

    Attributes:
      model: Any kind that `as_module` takes; it is kept as a linen module.
      optimizer: Any of optax's. `step` also gives it `value`, `grad` and `value_fn`.
      ema_decay: The decay of the moving average. With 0 it is the latest value.
      warm_ema: Whether the decay starts low, so that the first weights fade sooner.
      average_statistics: Whether batch statistics are averaged too, or copied.
      bfloat16: Whether the model computes in that type while it trains.
      axis_name: The axis, or axes, of a `pmap`, `shard_map` or `vmap` that gives each
        device a share of the batch. Every device then takes the step of the whole
        batch, batch norm included, with its own draws of dropout and augmentation.
        `()` says that each device trains its own model. `jit` on a mesh needs none.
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
    axis_name: parallel.AxisName = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_module(self.model))
        errors.fraction("ema_decay", self.ema_decay)
        parallel.names(self.axis_name)

    def init(self, key: jax.Array, x: chex.ArrayTree) -> TrainState:
        """Returns the first state; `x` is a batch, or `ShapeDtypeStruct`s of its shape."""
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x)):
            x = shapes.example_batch(x)
        init_key, step_key = jax.random.split(key)
        variables = forward.init_variables(self.model, init_key, x)
        forward.check_statistics(self.model, variables, x, self.axis_name)
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            variables=variables,
            average=jax.tree.map(jnp.copy, variables),
            opt_state=optimizers.init(self.optimizer, variables["params"]),
            key_data=jax.random.bits(step_key, (2,), jnp.uint32),
        )

    def step(
        self,
        state: TrainState,
        x: chex.ArrayTree,
        targets: chex.ArrayTree,
        *,
        measure: Measure | None = None,
        keep_logits: bool = False,
    ) -> tuple[TrainState, StepInfo]:
        """Takes one optimiser step on a batch.

        `measure(logits, targets)` gives a dict of figures with a value for each row.
        Their means over the batch become the info's `figures`. With `keep_logits`, the
        figure "logits" is what the model gave for the rows of all devices, as augmented.
        """
        _check_targets(x, targets)
        step = functools.partial(self._step, measure=measure, keep_logits=keep_logits)
        return parallel.step_on_any_mesh(step, state, x, targets)

    def _step(
        self,
        state: TrainState,
        x: chex.ArrayTree,
        targets: chex.ArrayTree,
        *,
        measure: Measure | None,
        keep_logits: bool,
    ) -> tuple[TrainState, StepInfo]:
        key = parallel.own_key(self.step_key(state), self.axis_name)
        model_key, augment_key, mix_key = jax.random.split(key, 3)
        x = devices.by_rows(x)
        if self.augment is not None:
            x = self.augment(augment_key, x)
        x, blend = self._mixed(mix_key, x, targets)

        def scores(logits: jax.Array, targets: chex.ArrayTree) -> chex.ArrayTree:
            losses = self.loss(logits, targets)
            if blend is not None and np.ndim(blend.share):
                _check_row_losses(losses, len(logits), "mixup", flat=True)
            if parallel.names(self.axis_name):
                # Over devices, a total and a mean would combine differently.
                _check_row_losses(losses, shapes.count_rows(x), "axis_name", flat=False)
            figures = measure(jax.lax.stop_gradient(logits), targets) if measure else {}
            return losses, dict(figures)

        def objective(params: optax.Params) -> tuple[jax.Array, Variables, Figures]:
            variables = {**state.variables, "params": params}
            logits, updated = self.train_logits(variables, model_key, x)
            by_row = scores(logits, targets)
            if blend is not None:
                by_row = jax.tree.map(
                    lambda own, other: blend.share * own + (1 - blend.share) * other,
                    by_row,
                    scores(logits, blend.partners),
                )
            loss, figures = jax.tree.map(jnp.mean, by_row)
            if keep_logits:
                kept = jax.lax.stop_gradient(logits)
                figures["logits"] = parallel.all_rows(kept, self.axis_name)
            return loss, updated, figures

        return self.descend(state, objective)

    def _mixed(
        self, key: jax.Array, x: chex.ArrayTree, targets: chex.ArrayTree
    ) -> tuple[chex.ArrayTree, _Blend | None]:
        """Blends each row with the one before it, which may be on another device."""
        if self.mix is None:
            return x, None
        shapes.common_length("With mixup, the features and targets", (x, targets))
        if parallel.count_devices(self.axis_name) == 1:
            x, share = self.mix(key, x)
            partners = jax.tree.map(lambda array: jnp.roll(array, 1, axis=0), targets)
            return x, _Blend(share, partners)
        x, targets = parallel.with_row_before((x, targets), self.axis_name)
        x, share = self.mix(key, x)
        share = share[1:] if np.ndim(share) else share
        partners = shapes.take(targets, slice(-1))
        return shapes.take(x, slice(1, None)), _Blend(share, partners)

    def train_logits(
        self, variables: Variables, key: jax.Array, x: chex.ArrayTree
    ) -> tuple[jax.Array, Variables]:
        """Returns the logits in training mode, and the updated collections, for `descend`.

        `key` draws the dropout. Batch norm takes its statistics over `axis_name` too.
        """
        return forward.train_logits(
            self.model,
            variables,
            key,
            x,
            bfloat16=self.bfloat16,
            axis_name=self.axis_name,
        )

    def descend(
        self, state: TrainState, objective: Objective
    ) -> tuple[TrainState, StepInfo]:
        """Takes one optimiser step on an objective of your own.

        `objective(params)` returns the loss, and the updated collections besides the
        parameters, such as batch statistics. It may add a dict of scalars, for the info's
        `figures`. With `axis_name`, all are means over this device's rows.
        """

        def paired(params: optax.Params) -> tuple[jax.Array, tuple[Variables, Figures]]:
            loss, updated, *figures = objective(params)
            return loss, (updated, dict(*figures))

        (loss, (updated, figures)), grads = parallel.value_and_grad(
            paired, state.variables["params"], self.axis_name
        )
        updated = parallel.varying_like(updated, state.step)
        value_fn = parallel.mean_function(paired, self.axis_name)
        extra = {"value": loss, "grad": grads, "value_fn": value_fn}
        return self.update(state, grads, updated, **extra), StepInfo(loss, figures)

    def step_key(self, state: TrainState) -> jax.Array:
        """Returns the public key of the next step, which is the same on every device."""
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

        The keywords go to an optimiser that takes extra arguments. Nothing is averaged
        over devices, so each must pass the whole batch's gradient.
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

    def logits(self, state: TrainState, x: chex.ArrayTree) -> jax.Array:
        """Returns the averaged model's logits in evaluation mode."""
        apply = functools.partial(forward.eval_logits, self.model)
        return parallel.rows_on_any_mesh(apply, state.average, x)
