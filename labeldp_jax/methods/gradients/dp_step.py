"""DP-SGD's parts (Abadi et al., 2016), on jax-privacy's clipping and sampling."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from labeldp_jax import accounting, errors, randomness, training
from labeldp_jax.methods.gradients import clipping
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
        """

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
        return clipping.clipped_sum(loss, params, rows, is_padding, self.clip_norm)

    def update(
        self, key: jax.Array, state: training.TrainState, total: Any
    ) -> training.TrainState:
        """Adds the noise to a batch's `clipped_sum`, and takes the optimiser's step."""
        flat, unravel = ravel_pytree(total)
        noisy = randomness.add_gaussian_noise(key, flat, self.event.noise_multiplier)
        return self.trainer.update(
            state, unravel((noisy / self.batch_size).astype(flat.dtype)), {}
        )

    def sample(self, key: jax.Array, rows: int) -> np.ndarray:
        """Returns a Poisson sample as [microbatches, size] of rows, with -1 for padding."""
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
            part = self.clipped_sum(
                jax.random.fold_in(key, index), params, x[rows], y[rows], rows < 0
            )
            return optax.tree.add(total, part)

        return self.team.jit(add, donate_argnums=0), self.team.jit(
            self.update, donate_argnums=1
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
        total = optax.tree.zeros_like(params)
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
                return optax.tree.add(
                    total,
                    self.clipped_sum(
                        key, params, own[0][rows], own[1][rows], is_padding
                    ),
                ), None

            parts = (
                jax.random.split(keys[1], len(batches)),
                batches,
                is_padding.reshape(-1, size),
            )
            total = jax.lax.scan(add, optax.tree.zeros_like(params), parts)[0]
            return (self.update(keys[2], state, total), key), jnp.float32(0)

        return training.Member(
            init, lambda carried, x: self.trainer.logits(carried[0], x), step, steps
        )
