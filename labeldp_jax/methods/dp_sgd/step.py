"""DP-SGD's parts (Abadi et al., 2016), on jax-privacy's sampling."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from labeldp_jax import accounting, errors, randomness, training
from labeldp_jax.methods.dp_sgd import clipping, exact_sum
from labeldp_jax.runtime import devices
from labeldp_jax.training import forward


@dataclasses.dataclass(frozen=True, eq=False)
class DpSgd:
    """A trainer's step, with each row's gradient clipped and noise on their sum.

    Attributes:
      event: The noise and the sampling rate; a step costs one of these.
      clip_norm: The bound on one row's gradient.
      batch_size: The expected one. Sums are divided by it, never by a batch's own.
      microbatch_size: The rows whose gradients are held at once.
      team: The devices that share each microbatch; by default, one.
    """

    trainer: training.Trainer
    event: accounting.SampledGaussianEvent
    clip_norm: float
    batch_size: float
    microbatch_size: int = 32
    team: devices.Team = devices.ALONE

    def __post_init__(self) -> None:
        errors.positive("clip_norm", self.clip_norm)
        errors.integer("microbatch_size", self.microbatch_size, 1)
        if self.event.mu > 1 / randomness.MIN_RELATIVE_STDDEV:
            raise errors.SettingsError(
                "The noise multiplier must be at least 0.1, or 0.2 for replace-one."
            )

    def clipped_sum(
        self, key: jax.Array, params: Any, x: jax.Array, y: Any, is_padding: jax.Array
    ) -> Any:
        """Returns the sum of the rows' gradients, each of length at most 1. It is private.

        `key` is secret too: it drives dropout and augmentation, which must not tell rows apart.

        Changing a row, or its `is_padding`, moves the sum by at most 1, rounding included.
        As float32 holds a large sum coarsely, rows shrink by about 1.2e-7 times their
        number. `step` and `member` keep the sum exact, and do not need that.
        """
        weights = jnp.where(is_padding, 0, 1 / clipping.margin(params, len(x)))
        total = self._add(exact_sum.zeros_like(params), key, params, x, y, weights)
        return jax.tree.map(
            lambda leaf, part: sum(part.parts(leaf.dtype)), params, total
        )

    def _add(
        self,
        total: Any,
        key: jax.Array,
        params: Any,
        x: jax.Array,
        y: Any,
        weights: jax.Array,
    ) -> Any:
        """Adds the rows' clipped gradients, times `weights`, to a tree of `ExactSum`."""

        def loss(params: Any, x: jax.Array, y: Any, key: jax.Array) -> jax.Array:
            augment_key, model_key = jax.random.split(key)
            if self.trainer.augment is not None:
                x = self.trainer.augment(augment_key, x)
            logits = forward.train_logits(
                self.trainer.model, {"params": params}, model_key, x
            )[0]
            return self.trainer.loss(logits, y).sum()

        rows = (
            *devices.by_rows((x[:, None], y[:, None])),
            jax.random.split(key, len(x)),
        )
        return clipping.add_clipped(total, loss, params, rows, weights, self.clip_norm)

    def update(
        self, key: jax.Array, state: training.TrainState, total: Any
    ) -> training.TrainState:
        """Adds the noise to a batch's `clipped_sum`, and takes the optimiser's step."""
        return self._descend(key, state, total, jax.tree.map(jnp.zeros_like, total))

    def _update_exactly(
        self, key: jax.Array, state: training.TrainState, total: Any
    ) -> training.TrainState:
        """As `update`, for a tree of `ExactSum`."""
        params = state.variables["params"]
        wholes = jax.tree.map(lambda p, part: part.parts(p.dtype)[0], params, total)
        fractions = jax.tree.map(lambda p, part: part.parts(p.dtype)[1], params, total)
        return self._descend(key, state, wholes, fractions)

    def _descend(
        self, key: jax.Array, state: training.TrainState, large: Any, small: Any
    ) -> training.TrainState:
        """Steps along `large` plus `small` plus the noise, over the batch size."""
        flat, unravel = ravel_pytree(large)
        noisy = exact_sum.add_noise(
            key, flat, ravel_pytree(small)[0], self.event.noise_multiplier
        )
        return self.trainer.update(
            state, unravel((noisy / self.batch_size).astype(flat.dtype)), {}
        )

    def sample(self, key: jax.Array, rows: int) -> np.ndarray:
        """Returns a Poisson sample as [microbatches, size] of rows, with -1 for padding.

        Its order is uniform. So a sample with one more row can be paired with it in which
        that row takes another's place and the other goes last: two blocks of the sum differ.
        """
        import randomgen
        from jax_privacy import batch_selection

        words = np.asarray(jax.random.bits(key, (8,), jnp.uint32))
        rng = np.random.Generator(
            randomgen.ChaCha(key=int.from_bytes(words.tobytes(), "little"), rounds=20)
        )
        batch = next(
            batch_selection.CyclicPoissonSampling(self.event.rate, 1).batch_iterator(
                rows, rng
            )
        )
        return batch_selection.pad_to_multiple_of(batch, self.microbatch_size).reshape(
            -1, self.microbatch_size
        )

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Any]:
        def add(
            total: Any,
            key: jax.Array,
            index: Any,
            params: Any,
            x: Any,
            y: Any,
            rows: Any,
        ) -> Any:
            key = jax.random.fold_in(key, index)
            weights = jnp.where(rows < 0, 0, 1 / clipping.margin(params))
            return self._add(total, key, params, x[rows], y[rows], weights)

        return self.team.jit(add, donate_argnums=0), self.team.jit(
            self._update_exactly, donate_argnums=1
        )

    def step(
        self, key: jax.Array, state: training.TrainState, x: jax.Array, y: jax.Array
    ) -> training.TrainState:
        """Samples from all of `x` and `y`, and steps. `key` is secret, and used once.

        Call it outside `jit`. Batches of every size share one compilation, and none is cut.
        """
        sample_key, row_key, noise_key = jax.random.split(key, 3)
        (add, update), params = self._compiled, state.variables["params"]
        row_key, noise_key = self.team.copy((row_key, noise_key))
        total = exact_sum.zeros_like(params)
        for index, rows in enumerate(self.sample(sample_key, len(x)).astype(np.int32)):
            total = add(total, row_key, index, params, x, y, rows)
        return update(noise_key, state, total)

    def member(self, steps: int) -> training.Member:
        """Returns it as a member of an ensemble, whose key must be secret.

        Every row of the shard is computed, and those outside the sample count as padding.
        """
        bound = np.uint32(
            max(math.floor(self.event.rate * 2**32) - 1, 0)
        )  # Rounded down.

        def init(key: jax.Array, own: Any, _: Any) -> Any:
            init_key, noise_key = jax.random.split(key)
            return self.trainer.init(init_key, jnp.zeros_like(own[0][:2])), noise_key

        def step(carried: Any, number: jax.Array, own: Any, _: Any) -> Any:
            state, key = carried
            keys = jax.random.split(jax.random.fold_in(key, number), 3)
            is_padding = jax.random.bits(keys[0], (len(own[1]),), jnp.uint32) > bound
            size, params = (
                min(self.microbatch_size, len(is_padding)),
                state.variables["params"],
            )
            is_padding = jnp.pad(
                is_padding, (0, -len(is_padding) % size), constant_values=True
            )
            batches = (np.arange(len(is_padding)) % len(own[1])).reshape(-1, size)

            def add(total: Any, part: Any) -> tuple[Any, None]:
                key, rows, is_padding = part
                weights = jnp.where(is_padding, 0, 1 / clipping.margin(params))
                x, y = own[0][rows], own[1][rows]
                return self._add(total, key, params, x, y, weights), None

            parts = (
                jax.random.split(keys[1], len(batches)),
                batches,
                is_padding.reshape(-1, size),
            )
            total = jax.lax.scan(add, exact_sum.zeros_like(params), parts)[0]
            return (self._update_exactly(keys[2], state, total), key), jnp.float32(0)

        return training.Member(
            init, lambda carried, x: self.trainer.logits(carried[0], x), step, steps
        )
