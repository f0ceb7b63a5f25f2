"""The likelihood of one row under its bag's counts, against sums over the other rows."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from labeldp_jax import mechanisms
from labeldp_jax.errors import DataError


def counter(epsilon, classes, kind=mechanisms.ClusterCounts):
    return kind(epsilon=epsilon, num_classes=classes, num_clusters=1, max_rows=40)


def of_first_row(mechanism, counts, probabilities):
    bags = np.zeros(len(probabilities), int)
    found = mechanisms.count_log_likelihood(
        mechanism, [counts], bags, np.log(probabilities)
    )
    return np.asarray(found[0])


def exact(count, chances, decay):
    """The log-odds that the first row is in the count, by the Poisson-binomial law."""
    law = np.ones(1)
    for chance in chances[1:]:
        law = np.convolve(law, [1 - chance, chance])
    gaps = count - np.arange(len(law))
    inside, outside = (law @ np.exp(-decay * np.abs(gaps - own)) for own in (1, 0))
    return np.log(inside / outside)


@pytest.mark.parametrize("count", [-3, 4, 9, 11, 30])
def test_it_is_near_the_exact_law_and_not_near_that_of_other_noise(count):
    probabilities = np.random.default_rng(0).dirichlet([2, 2, 2], 24)
    found = of_first_row(counter(1.0, 3), [count] * 3, probabilities)
    right, wrong = (
        np.array([exact(count, chances, decay) for chances in probabilities.T])
        for decay in (0.5, 1.0)
    )
    np.testing.assert_allclose(found, right, atol=0.02)
    assert np.abs(found - wrong).max() > 0.03


def test_two_classes_count_their_one_noise_once():
    probabilities = np.random.default_rng(1).dirichlet([3, 3], 24)
    mechanism = counter(0.5, 2, mechanisms.BinaryCounts)
    found = of_first_row(mechanism, [7, 17], probabilities)
    right = exact(17, probabilities[:, 1], 0.5)
    assert right > 0.3 and found[1] - found[0] == pytest.approx(right, abs=0.02)


def test_a_bag_of_one_row_has_the_likelihood_of_laplace_noise_and_the_floor():
    def density(gap):
        def joint(t):
            return stats.norm.pdf(t, scale=0.05**0.5) * np.exp(-abs(gap - t))

        return integrate.quad(joint, -3, 3, points=[gap])[0]

    counts = [-2, 0, 1, 2]
    expected = [np.log(density(c - 1) / density(c)) for c in counts]
    found = of_first_row(counter(2.0, 4), counts, np.full((1, 4), 0.25))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "mechanism", [SimpleNamespace(variance=0.0), counter(1000.0, 3)]
)
def test_without_laplace_noise_it_is_a_ratio_of_normal_densities(mechanism):
    others = stats.norm(39 / 3, (39 * 2 / 9 + 0.05) ** 0.5)
    counts = np.array([10, 13, 17])
    found = of_first_row(mechanism, counts, np.full((40, 3), 1 / 3))
    expected = others.logpdf(counts - 1) - others.logpdf(counts)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_row_reads_the_other_rows_of_its_bag_alone():
    logits = np.random.default_rng(2).normal(size=(6, 3)).astype(np.float32)
    counts, bags = np.array([[2, 0, 1], [0, 3, 0]]), np.array([0, 1, 0, 1, 0, 1])
    likelihood = jax.jit(
        lambda z: mechanisms.count_log_likelihood(counter(4.0, 3), counts, bags, z)
    )
    changed = logits.copy()
    changed[0] = special.logit([0.98, 0.01, 0.01])
    has_moved = np.abs(likelihood(changed) - likelihood(logits)).max(1) > 1e-4
    assert has_moved.tolist() == [False, False, True, False, True, False]


def test_wrong_shapes_are_refused_and_a_missing_bag_is_nan():
    mechanism, counts = counter(1.0, 3), np.zeros((2, 3))
    with pytest.raises(DataError, match="logits"):
        mechanisms.count_log_likelihood(mechanism, counts, [0, 1], np.zeros((2, 4)))
    found = mechanisms.count_log_likelihood(
        mechanism, counts, [0, 2, -1], np.zeros((3, 3))
    )
    assert np.isnan(found).all(1).tolist() == [False, True, True]
