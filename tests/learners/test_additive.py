"""Trees and the sparse linear model, and the likelihoods that they learn from."""

import jax
import lightgbm
import numpy as np
import optax
import pytest
from scipy import special, stats

import labeldp_jax as ldp
from labeldp_jax.features import bags
from labeldp_jax.learners import likelihoods, signal
from labeldp_jax.learners.additive import trees

RNG = np.random.default_rng(0)


def exact_loss(size, count, chance, decay):
    true = np.arange(size + 1)
    noise = stats.dlaplace.pmf(count - true, decay)
    return -np.log(stats.binom.pmf(true, size, chance) @ noise)


@pytest.mark.parametrize(
    ("size", "count"), [(1, 1), (1, -3), (6, 2), (40, 55), (300, 9)]
)
def test_the_loss_of_a_count_is_its_likelihood(size, count):
    variance = stats.dlaplace.var(0.7)
    counts = np.array([[size - count, count]])
    logits = np.linspace(-4, 1, 11, dtype=np.float32)
    outputs = np.repeat(logits[:, None, None], size, 2)
    losses = likelihoods.Counts(np.array([size]), counts, variance, 0.7)(
        outputs
    ).losses[:, 0]

    def error(decay):
        exact = [exact_loss(size, count, p, decay) for p in special.expit(logits)]
        return np.ptp(losses - exact) / np.ptp(exact)

    assert error(0.7) < 0.01 < error(0.8)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("decay", [0.5, None])
def test_the_gradient_of_counts_is_that_of_their_loss(classes, decay):
    rng = np.random.default_rng(classes)
    sizes = rng.integers(1, 9, 30)
    counts = likelihoods.Counts(sizes, rng.integers(-2, 6, (30, classes)), 7.8, decay)
    outputs = rng.normal(size=(1, counts.width, sizes.sum())).astype(np.float32)
    gradients = counts(outputs).gradients
    above, below = (counts(outputs + s * gradients).losses.sum() for s in (0.1, -0.1))
    assert (above - below) / 0.2 == pytest.approx(np.square(gradients).sum(), rel=0.01)


def test_randomized_labels_have_the_curvature_of_their_fisher_information():
    mechanism = ldp.mechanisms.RandomizedResponse(epsilon=1.0, num_classes=2)
    likelihood = mechanism.log_likelihood(np.arange(2000) % 2)
    losses = likelihoods.RowLosses(ldp.mechanisms.marginal_loss, likelihood, 2)
    curvatures = losses(np.zeros((1, 1, 2000), np.float32)).curvatures
    np.testing.assert_allclose(curvatures, np.tanh(0.5) ** 2 / 4, rtol=0.02)


def test_soft_labels_have_the_curvature_of_true_ones():
    targets = np.full((500, 2), 0.5, np.float32)
    losses = likelihoods.RowLosses(optax.softmax_cross_entropy, targets, 2)
    curvatures = losses(np.zeros((1, 1, 500), np.float32)).curvatures
    np.testing.assert_allclose(curvatures, 0.25, rtol=0.02)


def test_exported_trees_predict_what_lightgbm_does():
    x = RNG.normal(size=(600, 4)).astype(np.float32)
    x[:, 3] = np.float32(1) + RNG.integers(4, size=600) * np.finfo(np.float32).eps
    y = np.argsort(np.argsort(x[:, 0] * x[:, 1] + 1e7 * (x[:, 3] - 1))) // 100
    options = {"objective": "multiclass", "num_class": 6, "min_data_in_leaf": 2}
    options |= {"verbose": -1, "num_threads": 1, "use_missing": False}
    booster = lightgbm.train(options, lightgbm.Dataset(x, y), 3)
    found = jax.jit(trees.Trees.outputs)(trees.exported(booster.dump_model(), 3, 2), x)
    expected = booster.predict(x, raw_score=True).reshape(-1, 2, 3).mean(1)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_cells_have_about_the_wanted_size_and_keep_far_groups_apart():
    groups = RNG.integers(2, size=4000)
    points = RNG.normal(size=(4000, 3)).astype(np.float32)
    points[:, 0] += 50 * groups
    found = bags.cut(np.random.default_rng(0), points, np.where(groups, 40.0, 5.0))
    sizes = np.bincount(found)
    shares = np.bincount(found, groups) / sizes
    assert set(shares) == {0, 1}
    assert 3 < sizes[shares == 0].mean() < 7 and 25 < sizes[shares == 1].mean() < 55


def test_equal_rows_are_cut_too():
    found = bags.cut(RNG, np.zeros((1000, 2), np.float32), np.full(1000, 10.0))
    assert np.bincount(found).max() < 15


def test_the_score_test_has_its_level_and_finds_the_scale_of_a_signal():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(4000, 50))

    def measured(scale):
        weights = rng.normal(size=50) * scale / 50**0.5
        labels = rng.random(4000) < special.expit(x @ weights)
        residuals = labels.mean() - labels
        return signal.measure(x, np.stack([-residuals, residuals], 1))

    assert np.mean([measured(0).is_found for _ in range(200)]) < 0.07
    found = [measured(0.4) for _ in range(20)]
    assert all(one.is_found for one in found)
    # Each of the two logits has half the variance of their difference.
    assert np.mean([one.scale for one in found]) == pytest.approx(
        0.4 / 2**0.5, rel=0.15
    )
