import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Erasure, chacha_key
from scipy import optimize, special

from labeldp_jax import errors, mechanisms
from labeldp_jax.mechanisms.post_processing import project_to_simplex, soft_targets

LOGITS, LIKELIHOOD = 3 * np.random.default_rng(0).normal(size=(2, 6, 5)).astype("f")


class LossTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_gradient_is_that_of_the_marginal_likelihood(self):
        def marginal(z):
            return -jnp.log((jax.nn.softmax(z) * jnp.exp(LIKELIHOOD)).sum(-1)).sum()

        for loss in (mechanisms.posterior_loss, mechanisms.marginal_loss):
            gradient = jax.grad(lambda z, loss=loss: loss(z, LIKELIHOOD).sum())
            np.testing.assert_allclose(
                self.variant(gradient)(LOGITS), jax.grad(marginal)(LOGITS), atol=1e-5
            )


def test_posterior_is_bayes_rule():
    joint = special.softmax(LOGITS, -1) * np.exp(LIKELIHOOD)
    expected = joint / joint.sum(-1, keepdims=True)
    np.testing.assert_allclose(
        mechanisms.posterior(LOGITS, LIKELIHOOD), expected, rtol=1e-4
    )


def test_a_uniform_prediction_scores_log_classes():
    loss = mechanisms.marginal_loss(0 * LOGITS, LIKELIHOOD)
    np.testing.assert_allclose(loss, np.log(5), rtol=1e-5)


def test_the_interval_covers_the_true_accuracy():
    mechanism = mechanisms.Laplace(epsilon=2.0, num_classes=3)
    release = mechanism.randomize(chacha_key(0), jnp.zeros((400, 1000), int))
    predictions = (np.arange(1000) >= 700).astype(int)
    estimates = np.array(
        [
            mechanisms.estimate_accuracy(predictions, unbiased)
            for unbiased in np.asarray(mechanism.unbiased_one_hot(release))
        ]
    )
    accuracy, low, high = estimates.T
    assert accuracy.mean() == pytest.approx(0.7, abs=0.005)
    assert 0.93 <= np.mean((low <= 0.7) & (high >= 0.7)) <= 0.99


def test_projection_is_the_nearest_distribution():
    for row, found in zip(LOGITS / 5, project_to_simplex(LOGITS / 5), strict=True):
        shift = optimize.brentq(
            lambda t, row=row: np.maximum(row - t, 0).sum() - 1, -9, 9
        )
        np.testing.assert_allclose(found, np.maximum(row - shift, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("posterior", special.softmax([1.25, 0.125, -0.25])),
        ("uniform-prior", special.softmax([0.25, 0.125, -0.25])),
        ("softmax", special.softmax([1, 0.5, -1])),
        ("min-max", [2 / 3.5, 1.5 / 3.5, 0]),
        ("projection", [0.75, 0.25, 0]),
        ("argmax", [1, 0, 0]),
    ],
)
def test_post_processings_by_hand(name, expected):
    targets = soft_targets(
        name,
        mechanisms.Gaussian(stddev=2.0, num_classes=3),
        jnp.array([[1, 0.5, -1]]),
        logits=jnp.array([[1.0, 0, 0]]),
        rows=jnp.array([0]),
    )
    np.testing.assert_allclose(targets[0], expected, atol=1e-6)


def test_a_rows_target_does_not_depend_on_its_batch():
    mechanism = mechanisms.Laplace(epsilon=1.0, num_classes=5)
    release = mechanism.randomize(chacha_key(1), jnp.arange(5))

    def targets(rows):
        return soft_targets("softmax", mechanism, release[rows], logits=None, rows=rows)

    np.testing.assert_allclose(
        targets(jnp.array([3, 1]))[0], targets(jnp.arange(5))[3], rtol=1e-6
    )


@pytest.mark.parametrize("name", ["argmax", "bogus"])
def test_an_impossible_post_processing_is_refused(name):
    with pytest.raises(errors.SettingsError, match=name):
        soft_targets(name, Erasure(3), None, logits=None, rows=None)
