"""Losses and an accuracy estimate that need only noisy labels. Each is O(classes) a row."""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def posterior(logits: jax.Array, log_likelihood: jax.Array) -> jax.Array:
    """Returns the posterior over each row's true class, given its noisy label.

    The prior is the model's prediction, softmax(`logits`). `log_likelihood` comes from
    the randomizer's method of that name.
    """
    chex.assert_equal_shape([logits, log_likelihood])
    return jax.nn.softmax(logits + log_likelihood)


def _softmax_parts(logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    powers = jnp.exp(logits - top)
    return powers, powers.sum(-1, keepdims=True), top


def _loss_and_slopes(
    logits: jax.Array, log_likelihood: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes each exponential once, where differentiating the plain form takes it twice."""
    chex.assert_equal_shape([logits, log_likelihood])
    powers, total, top = _softmax_parts(logits)
    weights, weight, _ = _softmax_parts(jax.lax.stop_gradient(logits + log_likelihood))
    gap = (weights * (top - logits)).sum(-1, keepdims=True) / weight
    return (jnp.log(total) + gap)[..., 0], powers * (1 / total) - weights * (1 / weight)


@jax.custom_jvp
def _posterior_loss(logits: jax.Array, log_likelihood: jax.Array) -> jax.Array:
    return _loss_and_slopes(logits, log_likelihood)[0]


@_posterior_loss.defjvp
def _posterior_loss_jvp(
    inputs: tuple[jax.Array, jax.Array], changes: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    loss, slopes = _loss_and_slopes(*inputs)
    return loss, (slopes * changes[0]).sum(-1)


def posterior_loss(logits: jax.Array, log_likelihood: jax.Array) -> jax.Array:
    """Returns each row's cross-entropy against the `posterior` over its true class.

    This is the loss of ALIBI (Additive Laplace with Iterative Bayesian Inference). No
    gradient flows through the posterior, so the gradient is that of `marginal_loss`.

    >>> float(posterior_loss(jnp.zeros((1, 2)), jnp.array([[0.0, 1.0]]))[0])  # log(2)
    0.693...
    """
    return _posterior_loss(logits, log_likelihood)


def marginal_loss(logits: jax.Array, log_likelihood: jax.Array) -> jax.Array:
    """Returns the negative log-likelihood of each row's noisy label under the model.

    It is shifted so that a uniform prediction scores log(classes), and equals
    cross-entropy when the release is the label itself. On held-out rows it ranks
    models at no cost in privacy.
    """
    chex.assert_equal_shape([logits, log_likelihood])
    joint = jax.nn.log_softmax(logits) + jax.nn.log_softmax(log_likelihood)
    return -jax.nn.logsumexp(joint, -1)


class AccuracyEstimate(NamedTuple):
    """An estimate of accuracy on the true labels, with a 95% interval."""

    accuracy: float
    low: float
    high: float


def estimate_accuracy(
    predictions: ArrayLike, unbiased_one_hot: ArrayLike
) -> AccuracyEstimate:
    """Estimates accuracy on the true labels from the noisy labels of held-out rows.

    `predictions` are classes, for rows that the model did not train on.
    `unbiased_one_hot` comes from the randomizer's method of that name.

    The interval is the normal approximation; all three figures are clipped to
    [0, 1]. Fewer than 30 rows get the whole range.
    """
    predicted = np.asarray(predictions)[:, None]
    scores = np.take_along_axis(np.asarray(unbiased_one_hot), predicted, 1).astype(
        float
    )
    rows = len(scores)
    # The last term keeps the interval open when every row agrees.
    variance = scores.var(ddof=1) + 2 / rows if rows >= 30 else math.inf
    margin = 1.96 * math.sqrt(variance / rows)
    figures = scores.mean() + np.array([0, -margin, margin])
    return AccuracyEstimate(*np.clip(figures, 0, 1).tolist())
