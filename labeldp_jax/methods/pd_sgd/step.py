"""PD-SGD's step (Bao et al., 2025): a noisy gradient counts only if it passes the test."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from labeldp_jax import randomness, training
from labeldp_jax.mechanisms import PrivacyTest
from labeldp_jax.methods import keyed_state, one_noise
from labeldp_jax.runtime import devices
from labeldp_jax.training import forward, parallel, shapes

_Tally = tuple[jax.Array, jax.Array]
"""The other batches that were checked, and those that were plausible."""


class PdInfo(NamedTuple):
    """The diagnostics of one step of PD-SGD. They are private.

    Attributes:
      accepted: Whether the state changed.
      rows: The seed batch.
      checked: How many other batches' gradients were computed.
    """

    accepted: jax.Array
    rows: jax.Array
    checked: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class PdSgd:
    """One step of plausibly deniable stochastic gradient descent (PD-SGD), which has no epsilon.

    It applies a batch's noisy gradient only if that passes a `PrivacyTest`. The
    trainer's loss may be any function of a batch. The model must have no batch norm.
    """

    trainer: training.Trainer
    batch_size: int

    def batches(self, key: jax.Array, rows: int) -> jax.Array:
        """Returns a fresh partition, [batches, size]; the first is the seed."""
        order = jax.random.permutation(key, rows)
        count = rows // self.batch_size
        return order[: count * self.batch_size].reshape(-1, self.batch_size)

    def gradient(
        self,
        state: training.TrainState,
        x: chex.ArrayTree,
        targets: chex.ArrayTree,
        rows: jax.Array,
    ) -> optax.Updates:
        """Returns the mean gradient on `rows`, unclipped."""
        return self._gradient(state, *shapes.take((x, targets), rows))

    def _gradient(
        self, state: training.TrainState, x: chex.ArrayTree, targets: chex.ArrayTree
    ) -> optax.Updates:
        augment_key, model_key = jax.random.split(self.trainer.step_key(state))
        augment = self.trainer.augment or (lambda _, batch: batch)
        batch = augment(augment_key, devices.by_rows(x))

        def loss(params: optax.Params) -> jax.Array:
            logits = forward.train_logits(
                self.trainer.model, {"params": params}, model_key, batch
            )[0]
            return self.trainer.loss(logits, targets).mean()

        return jax.grad(loss)(state.variables["params"])

    def step(
        self,
        key: jax.Array,
        state: training.TrainState,
        test: PrivacyTest,
        x: chex.ArrayTree,
        targets: chex.ArrayTree,
    ) -> tuple[training.TrainState, PdInfo]:
        """Proposes one update from all of `x`. It is pure; `key` is secret, and used once.

        It holds one other gradient at a time, and stops when the outcome is certain.
        """
        keyed_state.check_bare_step(self.trainer, x, targets)
        key = randomness.unshared(key, (state, test, x, targets))
        return self.propose(key, state, test, x, targets)

    def propose(
        self,
        key: jax.Array,
        state: training.TrainState,
        test: PrivacyTest,
        x: chex.ArrayTree,
        targets: chex.ArrayTree,
    ) -> tuple[training.TrainState, PdInfo]:
        """Takes the `step`, unchecked. With `axis_name`, devices check other batches in turn.

        They must hold one key, state and test. Every batch is cut from the first one's rows.
        """
        axis_name = self.trainer.axis_name
        data = jax.tree.map(jnp.asarray, (x, targets))
        batch_key, noise_key = jax.random.split(key)
        batches = self.batches(batch_key, training.count_rows(x))
        # A shard_map would add up the devices' gradients of what they share.
        own_state = parallel.as_varying(state, axis_name)
        seed = self._gradient(own_state, *shapes.take(data, batches[0]))
        seed = one_noise.of_first_device(seed, axis_name)
        noise = optax.tree.scale(test.sigma, optax.tree.random_like(noise_key, seed))

        def is_open(tally: _Tally) -> jax.Array:
            checked, plausible = tally
            missing = test.threshold - plausible
            return (missing > 0) & (missing <= len(batches) - 1 - checked)

        def count(tally: _Tally, is_plausible: jax.Array) -> tuple[_Tally, None]:
            counts = is_open(tally)
            return (tally[0] + counts, tally[1] + (counts & is_plausible)), None

        def check(tally: _Tally) -> _Tally:
            places = tally[0] + 1 + jnp.arange(parallel.count_devices(axis_name))
            rows = batches.at[places].get(mode="clip")
            batch = one_noise.own_part(shapes.take(data, rows), axis_name)
            verdict = test.is_plausible(seed, self._gradient(own_state, *batch), noise)
            verdicts = one_noise.of_each_device(verdict, axis_name)
            return jax.lax.scan(count, tally, verdicts)[0]

        checked, plausible = jax.lax.while_loop(
            is_open, check, (jnp.int32(0), jnp.int32(0))
        )
        accepted = plausible >= test.threshold
        moved = self.trainer.update(state, optax.tree.add(seed, noise), {})
        info = PdInfo(accepted, batches[0], checked)
        return optax.tree.where(accepted, moved, state), info
