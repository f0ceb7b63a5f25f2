"""The likelihood of each row's class under the noisy class counts of its bag.

The bag's other rows add an unknown number to each count. Under a model's predictions p that
number has the mean sum(p) and the variance sum(p (1 - p)), and is taken to be normal. What is
left of the noisy count is then evidence of the row's own class, as a randomized label is.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jax.typing import ArrayLike

from labeldp_jax.errors import DataError

_VARIANCE_FLOOR = 0.05  # No model is as sure of the other rows as it may claim.
# Laplace noise that is this many times narrower than the normal adds nothing to it.
_MAX_SHARPNESS = 10.0


class CountNoise(Protocol):
    """What a mechanism of counts says of its noise. It may add `decay` and `coupling`."""

    @property
    def variance(self) -> float: ...


def bag_moments(probabilities: jax.Array, bags: jax.Array, count: int) -> jax.Array:
    """Returns float[count, 2, classes]: the mean and the variance of each bag's true counts."""
    return jax.ops.segment_sum(row_moments(probabilities), bags, count)


def row_moments(probabilities: jax.Array) -> jax.Array:
    """Returns float[rows, 2, classes]: what each row adds to `bag_moments`."""
    return jnp.stack([probabilities, probabilities * (1 - probabilities)], 1)


def log_likelihood_given_others(
    noise: CountNoise, counts: jax.Array, others: jax.Array
) -> jax.Array:
    """Returns float[rows, classes], from each row's bag's counts and its other rows' moments."""
    gaps = counts - others[:, 0]
    variances = jnp.maximum(others[:, 1], 0) + _VARIANCE_FLOOR
    # Two classes share one noise, so their two counts are one piece of evidence.
    coupling = getattr(noise, "coupling", 1)
    if (decay := getattr(noise, "decay", None)) is None:
        return (gaps - 0.5) / (variances + noise.variance) / coupling
    deviations = jnp.sqrt(variances)
    decays = jnp.minimum(decay, _MAX_SHARPNESS / deviations)

    def log_density(gap: jax.Array) -> jax.Array:
        """Is that of Laplace noise plus the normal, up to a constant."""
        sides = (
            log_ndtr(side / deviations - decays * deviations) - decays * side
            for side in (gap, -gap)
        )
        return jnp.logaddexp(*sides)

    return (log_density(gaps - 1) - log_density(gaps)) / coupling


def count_log_likelihood(
    mechanism: CountNoise, counts: ArrayLike, bags: ArrayLike, logits: ArrayLike
) -> jax.Array:
    """Returns the log-likelihood of each row's class, given the noisy counts of its bag.

    It is to counts what `log_likelihood` is to a randomized label, so `posterior_loss`
    takes it. The result is float[rows, classes], up to a constant for each row. It is an
    approximation, which takes the true count of a bag's other rows to be normal.

    >>> from labeldp_jax.mechanisms import ClusterCounts
    >>> mechanism = ClusterCounts(epsilon=8.0, num_classes=3, num_clusters=1, max_rows=2)
    >>> logits = jnp.array([[9.0, 0, 0], [0, 0, 0]])  # Sure of the first row alone.
    >>> count_log_likelihood(mechanism, [[1, 0, 1]], [0, 0], logits)[1].argmax().item()
    2

    Args:
      mechanism: What released the counts, such as a `ClusterCounts`.
      counts: [bags, classes] of that release.
      bags: int[rows]: the bag of every row that was counted.
      logits: float[rows, classes] of a model's predictions. A row's likelihood depends on
        those of the other rows of its bag, and not on its own.
    """
    counts, bags, logits = map(jnp.asarray, (counts, bags, logits))
    if bags.ndim != 1 or logits.shape != (len(bags), *counts.shape[1:]):
        raise DataError(
            "Give counts [bags, classes], bags [rows] and logits [rows, classes]; got "
            f"{counts.shape}, {bags.shape} and {logits.shape}."
        )
    probabilities = jax.nn.softmax(jax.lax.stop_gradient(logits))
    moments = bag_moments(probabilities, bags, len(counts))
    # A bag that has no counts gives NaN, where plain indexing would take the last bag's.
    of_bags = moments.at[bags].get(mode="fill", wrap_negative_indices=False)
    others = of_bags - row_moments(probabilities)
    return log_likelihood_given_others(mechanism, counts[bags], others)
