"""DP-SGD's step (Abadi et al., 2016): sampling, clipping, summing and adding noise."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from labeldp_jax import accounting, errors, randomness, training
from labeldp_jax.methods import keyed_state, one_noise
from labeldp_jax.methods.dp_sgd import clipping, exact_sum, sampling
from labeldp_jax.methods.dp_sgd.exact_sum import ExactSum
from labeldp_jax.runtime import devices
from labeldp_jax.training import forward, parallel, shapes

_GRADIENT_VALUES = 2**28  # Of one microbatch on an accelerator: 1 GiB.
_INPUT_VALUES = 2**21  # A network's activations grow with these.
_MAX_ROWS = 512

_Rows = tuple[chex.ArrayTree, chex.ArrayTree]
"""Pytrees of features and of targets, with as many rows."""


@dataclasses.dataclass(frozen=True, eq=False)
class DpSgd:
    """One step of differentially private stochastic gradient descent (DP-SGD), with no ledger.

    It clips each row's gradient, adds Gaussian noise to their sum, and hands that to
    the trainer's optimiser. `dp_sgd` adds the accounting.

    Attributes:
      event: The noise and the sampling rate; a step costs one of these.
      clip_norm: The bound on one row's gradient.
      batch_size: The expected one. Sums are divided by it, never by the actual size.
      microbatch_size: The rows whose gradients are held at once. By default 32 on a
        CPU, and on an accelerator up to 512, fewer for large models or images.
      team: The devices that share each microbatch; by default, one.
    """

    trainer: training.Trainer
    event: accounting.SampledGaussianEvent
    clip_norm: float
    batch_size: float
    microbatch_size: int | None = None
    team: devices.Team = devices.ALONE

    def __post_init__(self) -> None:
        errors.positive("clip_norm", self.clip_norm)
        if self.microbatch_size is not None:
            errors.integer("microbatch_size", self.microbatch_size, 1)
        if self.event.mu > 1 / randomness.MIN_RELATIVE_STDDEV:
            raise errors.SettingsError(
                "The noise multiplier must be at least 0.1, or 0.2 for replace-one."
            )

    def clipped_sum(
        self,
        key: jax.Array,
        params: optax.Params,
        x: chex.ArrayTree,
        y: chex.ArrayTree,
        is_padding: jax.Array,
    ) -> optax.Updates:
        """Returns the sum of the rows' gradients, each of length at most 1. It is private.

        `key` is secret too: it drives dropout and augmentation, which must not tell rows apart.

        Changing a row, or its `is_padding`, moves the sum by at most 1, rounding included.
        As float32 holds a large sum coarsely, rows shrink by about 1.2e-7 times their
        number. `step` and `member` keep the sum exact, and do not need that.
        """
        weights = jnp.where(is_padding, 0, 1 / clipping.margin(params, len(is_padding)))
        leaves, structure = jax.tree.flatten(params)
        totals = self._add(exact_sum.zeros_like(leaves), key, params, (x, y), weights)
        return jax.tree.unflatten(
            structure,
            [
                sum(total.parts(leaf.dtype))
                for leaf, total in zip(leaves, totals, strict=True)
            ],
        )

    def update(
        self, key: jax.Array, state: training.TrainState, total: optax.Updates
    ) -> training.TrainState:
        """Adds the noise to a batch's `clipped_sum`, and takes the optimiser's step."""
        key = randomness.unshared(key, total)
        mean = self._noisy_mean(key, total, optax.tree.zeros_like(total))
        return self.trainer.update(state, mean, {})

    def step(
        self,
        key: jax.Array,
        state: training.TrainState,
        x: chex.ArrayTree,
        y: chex.ArrayTree,
    ) -> training.TrainState:
        """Draws a Poisson sample from all of `x` and `y`, and takes one noisy step on it.

        `key` is secret, and used once. The step is pure, and works under `jit` and
        `scan`. Batches of every size share one compilation, and none is truncated. It
        keeps no account; `dp_sgd` does.
        """
        keyed_state.check_bare_step(self.trainer, x, y)
        key = randomness.unshared(key, (state, x, y))
        if not isinstance(key, jax.core.Tracer):
            key = self.team.copy(key)
        return self._compiled(key, state, x, y)

    def member(self, steps: int) -> training.Member:
        """Returns `steps` of DP-SGD as a member of an ensemble, whose key must be secret."""
        Carried = tuple[training.TrainState, jax.Array]

        def init(key: jax.Array, examples: _Rows, _: object) -> Carried:
            init_key, noise_key = jax.random.split(key)
            blank = training.example_batch(examples[0])
            return self.trainer.init(init_key, blank), noise_key

        def step(
            carried: Carried, number: jax.Array, examples: _Rows, _: object
        ) -> tuple[Carried, jax.Array]:
            keyed_state.check_bare_step(self.trainer, *examples)
            state, key = carried
            state = self._step(jax.random.fold_in(key, number), state, *examples)
            return (state, key), jnp.float32(0)

        return training.Member(
            init, lambda carried, x: self.trainer.logits(carried[0], x), step, steps
        )

    @functools.cached_property
    def _compiled(self) -> Callable[..., training.TrainState]:
        return self.team.jit(self._step)

    def _step(
        self,
        key: jax.Array,
        state: training.TrainState,
        x: chex.ArrayTree,
        y: chex.ArrayTree,
    ) -> training.TrainState:
        mean = self.noisy_gradient(key, state.variables["params"], x, y)
        return self.trainer.update(state, mean, {})

    def noisy_gradient(
        self,
        key: jax.Array,
        params: optax.Params,
        x: chex.ArrayTree,
        y: chex.ArrayTree,
        lanes: tuple[Sequence[float], jax.Array] | None = None,
    ) -> optax.Updates:
        """Returns a Poisson sample's noisy mean gradient, in units of `clip_norm`.

        With the trainer's `axis_name`, all devices must hold one `key` and one `params`.
        The caller checks that no `vmap` shares the key among its lanes, as `step` does.

        Args:
          lanes: The noise multipliers of a sweep, and the index of the one to use.
        """
        sample_key, row_key, noise_key = jax.random.split(key, 3)
        sample = self._sample(sample_key, training.count_rows(x))
        totals = self._sum(row_key, params, (x, y), sample)
        leaves, structure = jax.tree.flatten(params)
        parts = [
            total.parts(leaf.dtype) for leaf, total in zip(leaves, totals, strict=True)
        ]
        large, small = (
            jax.tree.unflatten(structure, p) for p in zip(*parts, strict=True)
        )
        return self._noisy_mean(noise_key, large, small, lanes)

    def _sample(self, key: jax.Array, rows: int) -> sampling.Sample:
        if self.event.rate == 1 and self.event.replaces:
            # Neighbouring full batches differ in one place, whatever their order.
            return sampling.Sample(jnp.arange(rows), rows)
        return sampling.poisson(key, rows, self.event.rate)

    def _usual_size(self, params: optax.Params, x: chex.ArrayTree) -> int:
        """Returns the default microbatch size. Only public sizes decide it."""
        if devices.on_cpu():
            return exact_sum.BLOCK
        values = sum(leaf.size for leaf in jax.tree.leaves(params))
        inputs = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))
        fitting = min(_GRADIENT_VALUES // values, _INPUT_VALUES // inputs)
        share = self.batch_size / parallel.count_devices(self.trainer.axis_name)
        rows = min(fitting, share, _MAX_ROWS)
        return exact_sum.BLOCK * max(math.ceil(rows / exact_sum.BLOCK), 1)

    def _sum(
        self, key: jax.Array, params: optax.Params, data: _Rows, sample: sampling.Sample
    ) -> list[ExactSum]:
        """Adds up the sample's clipped gradients, in as many microbatches as it fills.

        Devices take the microbatches in turn, all cut from the first one's rows. So the
        sum is the one that the first would find alone, whatever the others were given.
        """
        size = min(
            self.microbatch_size or self._usual_size(params, data[0]), len(sample.rows)
        )
        weight = 1 / clipping.margin(params)
        axis_name = self.trainer.axis_name
        count = parallel.count_devices(axis_name)
        data = jax.tree.map(jnp.asarray, data)
        # A shard_map would add up the devices' gradients of what they share, unclipped.
        params = parallel.as_varying(params, axis_name)

        def add(turn: jax.Array, totals: list[ExactSum]) -> list[ExactSum]:
            indices = turn * count + jnp.arange(count)
            places = indices[:, None] * size + jnp.arange(size)
            batches = shapes.take(data, sample.rows.at[places].get(mode="clip"))
            weights = jnp.where(places < sample.size, weight, 0)
            index, batch, weights = one_noise.own_part(
                (indices, batches, weights), axis_name
            )
            batch_key = jax.random.fold_in(key, index)
            return self._add(totals, batch_key, params, batch, weights)

        empty = exact_sum.zeros_like(jax.tree.leaves(params))
        turns = (sample.size + count * size - 1) // (count * size)
        totals = jax.lax.fori_loop(0, turns, add, empty)
        axes = parallel.names(axis_name)
        return [total.over_devices(axes) for total in totals] if axes else totals

    def _add(
        self,
        totals: list[ExactSum],
        key: jax.Array,
        params: optax.Params,
        batch: _Rows,
        weights: jax.Array,
    ) -> list[ExactSum]:
        """Adds the rows' clipped gradients, times `weights`, to each parameter's total."""
        leaves, structure = jax.tree.flatten(params)

        def loss(
            leaves: list[jax.Array],
            x: chex.ArrayTree,
            y: chex.ArrayTree,
            key: jax.Array,
        ) -> jax.Array:
            augment_key, model_key = jax.random.split(key)
            if self.trainer.augment is not None:
                x = self.trainer.augment(augment_key, x)
            variables = {"params": jax.tree.unflatten(structure, leaves)}
            logits, _ = forward.train_logits(
                self.trainer.model, variables, model_key, x
            )
            return self.trainer.loss(logits, y).sum()

        alone = devices.by_rows(jax.tree.map(lambda array: array[:, None], batch))
        rows = (*alone, jax.random.split(key, len(weights)))
        return clipping.add_clipped(totals, loss, leaves, rows, weights, self.clip_norm)

    def _noisy_mean(
        self,
        key: jax.Array,
        large: optax.Updates,
        small: optax.Updates,
        lanes: tuple[Sequence[float], jax.Array] | None = None,
    ) -> optax.Updates:
        """Returns `large` plus `small` plus the noise, over the batch size."""
        multipliers, index = lanes or ([self.event.noise_multiplier], jnp.int32(0))
        noises = [functools.partial(exact_sum.add_noise, stddev=m) for m in multipliers]
        flat, unravel = ravel_pytree(large)
        noisy = jax.lax.switch(index, noises, key, flat, ravel_pytree(small)[0])
        return unravel((noisy / self.batch_size).astype(flat.dtype))
