"""Tuning of PD-SGD's test by trial runs: first sigma, then gamma and the threshold.

It reads the private data, so what it finds is private.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

from labeldp_jax import training
from labeldp_jax.base import Progress
from labeldp_jax.mechanisms import PrivacyTest
from labeldp_jax.methods.pd_sgd.step import PdSgd

# Of sigma, in units of the batches' own spread.
_LEVELS = (16.0, 8.0, 4.0, 2.0, 1.0, 0.5)
_PROBES = 10
_BATCHES = 8


def _gamma(
    test: PrivacyTest, distances: np.ndarray, others: int, rejection: float
) -> float:
    """Returns the gamma at which the share `rejection` of the steps is rejected.

    `distances` is [stages of training, seeds, others]. A rejection changes nothing, so a
    run lingers in a stage for as long as one over its chance of acceptance.
    """

    def excess(log_gamma: float) -> float:
        rates = test._replace(gamma=np.exp(log_gamma)).pass_rate(distances).mean(-1)
        accepted = stats.binom.sf(test.threshold - 1, others, rates).mean(-1)
        return float(1 - 1 / np.mean(1 / (accepted + 1e-30)) - rejection)

    if excess(-30) <= 0 or excess(60) >= 0:
        return float(np.exp(-30 if excess(-30) <= 0 else 60))
    return float(np.exp(optimize.brentq(excess, -30, 60)))


def tune(
    key: jax.Array,
    stepper: PdSgd,
    steps: int,
    x: jax.Array,
    y: jax.Array,
    test: PrivacyTest,
    *,
    tolerance: float,
    rejection: float,
    progress: Progress,
) -> PrivacyTest:
    """Fills in the fields of `test` that are None.

    Args:
      tolerance: Sigma is the largest that loses no more accuracy than this, with the
        test off, on a tenth of the rows that the trials leave out.
      rejection: The share of steps that gamma should then reject.
    """
    others = len(x) // stepper.batch_size - 1
    test = test._replace(threshold=test.threshold or int(np.clip(others // 4, 1, 3)))
    if None not in test:
        return test
    held_out = max(1, min(len(x) // 10, len(x) - 2 * stepper.batch_size))
    order = jax.random.permutation(jax.random.fold_in(key, 0), len(x))
    validation_rows = order[:held_out]
    examples = x[order[held_out:]], y[order[held_out:]]
    step = jax.jit(stepper.step)
    key = jax.random.fold_in(key, 1)

    @jax.jit
    def distances(
        key: jax.Array, state: training.TrainState, x: jax.Array, y: jax.Array
    ) -> jax.Array:
        batches = stepper.batches(key, len(x))[:_BATCHES]
        flat = jax.lax.map(
            lambda rows: ravel_pytree(stepper.gradient(state, x, y, rows))[0], batches
        )
        spreads = jax.lax.map(lambda one: jnp.linalg.norm(flat - one, axis=1), flat)
        return jnp.sort(spreads, 1)[:, 1:]

    def trial(sigma: float) -> tuple[float, np.ndarray, int]:
        """Returns the accuracy, the distances of batches' gradients, and their dimension."""
        progress.say("tuning: a trial run")
        state = jax.jit(stepper.trainer.init)(jax.random.key(0), x[:2])
        accept_all = PrivacyTest(np.float32(sigma), np.float32(0), 0)
        seen = []
        for number in range(steps):
            step_key = jax.random.fold_in(key, number)
            if number % -(-steps // _PROBES) == 0:
                seen.append(np.asarray(distances(step_key, state, x, y)))
            state, _ = step(step_key, state, accept_all, *examples)
        logits = training.predict_logits(
            stepper.trainer.model, state.average, np.asarray(x[validation_rows])
        )
        size = sum(leaf.size for leaf in jax.tree.leaves(state.average))
        accuracy = float(np.mean(logits.argmax(-1) == y[validation_rows]))
        return accuracy, np.nan_to_num(np.stack(seen)), size

    best, spreads, size = trial(test.sigma or 0.0)
    if test.sigma is None:
        unit = max(float(np.median(spreads)) / size**0.5, 1e-12)
        for level in _LEVELS:
            accuracy, spreads, _ = trial(level * unit)
            if accuracy >= best - tolerance:
                break
        test = test._replace(sigma=level * unit)
    return test._replace(gamma=test.gamma or _gamma(test, spreads, others, rejection))
