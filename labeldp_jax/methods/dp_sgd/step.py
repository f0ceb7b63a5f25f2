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
from labeldp_jax.methods.dp_sgd import clipping, exact_sum, sampling
from labeldp_jax.methods.dp_sgd.exact_sum import ExactSum
from labeldp_jax.methods.keyed_state import check_targets
from labeldp_jax.runtime import devices
from labeldp_jax.training import forward

_GRADIENT_VALUES = 2**28  # Of one microbatch on an accelerator: 1 GiB.
_INPUT_VALUES = 2**21  # A network's activations grow with these.
_MAX_ROWS = 512

_Rows = tuple[jax.Array, chex.ArrayTree]
"""Features, and a pytree of targets with as many rows."""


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
        x: jax.Array,
        y: chex.ArrayTree,
        is_padding: jax.Array,
    ) -> optax.Updates:
        """Returns the sum of the rows' gradients, each of length at most 1. It is private.

        `key` is secret too: it drives dropout and augmentation, which must not tell rows apart.

        Changing a row, or its `is_padding`, moves the sum by at most 1, rounding included.
        As float32 holds a large sum coarsely, rows shrink by about 1.2e-7 times their
        number. `step` and `member` keep the sum exact, and do not need that.
        """
        weights = jnp.where(is_padding, 0, 1 / clipping.margin(params, len(x)))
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
        large = jax.tree.leaves(total)
        return self._descend(key, state, large, optax.tree.zeros_like(large))

    def step(
        self,
        key: jax.Array,
        state: training.TrainState,
        x: jax.Array,
        y: chex.ArrayTree,
    ) -> training.TrainState:
        """Draws a Poisson sample from all of `x` and `y`, and takes one noisy step on it.

        `key` is secret, and used once. The step is pure, and works under `jit` and
        `scan`. Batches of every size share one compilation, and none is truncated. It
        keeps no account; `dp_sgd` does.
        """
        check_targets(x, y)
        if not isinstance(key, jax.core.Tracer):
            key = self.team.copy(key)
        return self._compiled(key, state, x, y)

    def member(self, steps: int) -> training.Member:
        """Returns `steps` of DP-SGD as a member of an ensemble, whose key must be secret."""
        Carried = tuple[training.TrainState, jax.Array]

        def init(key: jax.Array, examples: _Rows, _: object) -> Carried:
            init_key, noise_key = jax.random.split(key)
            return self.trainer.init(
                init_key, jnp.zeros_like(examples[0][:2])
            ), noise_key

        def step(
            carried: Carried, number: jax.Array, examples: _Rows, _: object
        ) -> tuple[Carried, jax.Array]:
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
        x: jax.Array,
        y: chex.ArrayTree,
    ) -> training.TrainState:
        sample_key, row_key, noise_key = jax.random.split(key, 3)
        params = state.variables["params"]
        totals = self._sum(row_key, params, (x, y), self._sample(sample_key, len(x)))
        parts = [
            total.parts(leaf.dtype)
            for leaf, total in zip(jax.tree.leaves(params), totals, strict=True)
        ]
        return self._descend(noise_key, state, *zip(*parts, strict=True))

    def _sample(self, key: jax.Array, rows: int) -> sampling.Sample:
        if self.event.rate == 1 and self.event.replaces:
            # Neighbouring full batches differ in one place, whatever their order.
            return sampling.Sample(jnp.arange(rows), rows)
        return sampling.poisson(key, rows, self.event.rate)

    def _usual_size(self, params: optax.Params, x: jax.Array) -> int:
        """Returns the default microbatch size. Only public sizes decide it."""
        if devices.on_cpu():
            return exact_sum.BLOCK
        values = sum(leaf.size for leaf in jax.tree.leaves(params))
        fitting = min(_GRADIENT_VALUES // values, _INPUT_VALUES * len(x) // x.size)
        rows = min(fitting, self.batch_size, _MAX_ROWS)
        return exact_sum.BLOCK * max(math.ceil(rows / exact_sum.BLOCK), 1)

    def _sum(
        self, key: jax.Array, params: optax.Params, data: _Rows, sample: sampling.Sample
    ) -> list[ExactSum]:
        """Adds up the sample's clipped gradients, in as many microbatches as it fills."""
        size = min(
            self.microbatch_size or self._usual_size(params, data[0]), len(sample.rows)
        )
        weight = 1 / clipping.margin(params)

        def add(index: jax.Array, totals: list[ExactSum]) -> list[ExactSum]:
            places = index * size + jnp.arange(size)
            rows = sample.rows.at[places].get(mode="clip")
            batch = jax.tree.map(lambda array: jnp.asarray(array)[rows], data)
            weights = jnp.where(places < sample.size, weight, 0)
            batch_key = jax.random.fold_in(key, index)
            return self._add(totals, batch_key, params, batch, weights)

        empty = exact_sum.zeros_like(jax.tree.leaves(params))
        return jax.lax.fori_loop(0, (sample.size + size - 1) // size, add, empty)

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
            leaves: list[jax.Array], x: jax.Array, y: chex.ArrayTree, key: jax.Array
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

    def _descend(
        self,
        key: jax.Array,
        state: training.TrainState,
        large: Sequence[jax.Array],
        small: Sequence[jax.Array],
    ) -> training.TrainState:
        """Steps along `large` plus `small` plus the noise, over the batch size."""
        flat, unravel = ravel_pytree(large)
        noisy = exact_sum.add_noise(
            key, flat, ravel_pytree(small)[0], self.event.noise_multiplier
        )
        mean = unravel((noisy / self.batch_size).astype(flat.dtype))
        structure = jax.tree.structure(state.variables["params"])
        return self.trainer.update(state, jax.tree.unflatten(structure, mean), {})
