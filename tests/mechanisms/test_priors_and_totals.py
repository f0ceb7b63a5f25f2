import itertools
import math
from fractions import Fraction

import chex
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from helpers import chacha_key, p_value
from scipy import stats

from labeldp_jax import errors, mechanisms
from labeldp_jax.mechanisms import counts, tables
from labeldp_jax.mechanisms.post_processing import soft_targets

EPSILONS = [0.001, 0.1, 1, 8, 44, 87, 1000]
PRIOR = jnp.array([0.1, 0.6, 0.3])


def log(ratio):
    with mpmath.workdps(60):
        return mpmath.log(mpmath.mpf(ratio.numerator) / ratio.denominator)


@pytest.mark.parametrize("epsilon", EPSILONS)
def test_exact_law_of_subset_selection_keeps_its_ratio(epsilon):
    weights = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=10).weights
    assert min(weights) >= 1 and sum(weights) == 2**64
    assert (
        0.999 * min(epsilon, 40) <= log(Fraction(max(weights), min(weights))) <= epsilon
    )


@pytest.mark.parametrize("epsilon", EPSILONS)
def test_exact_law_of_rr_with_prior_keeps_its_ratio(epsilon):
    for k, (high, low) in enumerate(
        tables.redraw_thresholds(epsilon, 12).T.tolist(), 1
    ):
        redraw = Fraction((high << 32) + low + 1, 2**64)
        rarest = Fraction(2**32 // k, 2**32)
        ratio = (1 - redraw + redraw * rarest) / (redraw * rarest)
        assert 0.999 * min(epsilon, 40) <= log(ratio) <= epsilon


@pytest.mark.parametrize("epsilon", [0.01, *EPSILONS[1:]])
def test_exact_law_of_counts_keeps_its_ratio(epsilon):
    counter = mechanisms.ClusterCounts(
        epsilon=epsilon, num_classes=2, num_clusters=1, max_rows=9
    )
    modulus = counts.modulus(epsilon, counter.max_rows)
    weights = tables.ring_weights(epsilon, modulus)
    assert min(weights) >= 1 and sum(weights) == 2**64 and len(weights) == modulus
    pairs = list(itertools.pairwise((*weights, weights[0])))
    up, down = (max(Fraction(*pair[::way]) for pair in pairs) for way in (1, -1))
    assert 0.999 * min(epsilon, 80) <= log(up * down) <= epsilon


def test_subset_sizes():
    sizes = [
        mechanisms.SubsetSelection(epsilon=e, num_classes=10).size
        for e in (0.1, 0.5, 1, 2)
    ]
    assert sizes == [5, 4, 3, 1]


class DrawsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_subset_selection(self):
        mechanism = mechanisms.SubsetSelection(epsilon=1.0, num_classes=5, size=2)
        release = self.variant(mechanism.randomize)(chacha_key(0), jnp.full(100_000, 3))
        sets = np.array([s for s in itertools.product([0, 1], repeat=5) if sum(s) == 2])
        draws = (np.asarray(release) @ sets.T).argmax(1)
        assert (release.sum(1) == 2).all()
        assert (
            p_value(draws, np.exp(sets[:, 3]))
            > 1e-4
            > p_value(draws, np.exp(1.1 * sets[:, 3]))
        )
        np.testing.assert_allclose(
            mechanism.unbiased_one_hot(release).mean(0), np.eye(5)[3], atol=0.02
        )

    @chex.variants(with_jit=True, without_jit=True)
    def test_rr_with_prior(self):
        randomize = self.variant(
            mechanisms.RRWithPrior(epsilon=1.0, num_classes=3).randomize
        )
        for label, odds in [(0, 0.0), (1, 1.0), (2, -1.0)]:
            release = np.asarray(
                randomize(chacha_key(label), jnp.full(50_000, label), PRIOR)
            )
            assert (release[:, 0] == 0).all() and (release.sum(1) == 3).all()
            draws = release.argmax(1) - 1
            assert (
                p_value(draws, np.exp([odds, 0]))
                > 1e-4
                > p_value(draws, np.exp([odds + 0.1, 0]))
            )

    @chex.variants(with_jit=True, without_jit=True)
    def test_cluster_counts(self):
        counter = mechanisms.ClusterCounts(
            epsilon=1.0, num_classes=2, num_clusters=30_000, max_rows=3
        )
        labels, clusters = (
            jnp.tile(jnp.array([0, 1, 1]), 30_000),
            jnp.arange(90_000) // 3,
        )
        noise = self.variant(counter.release)(
            chacha_key(1), labels, clusters
        ) - np.array([1, 2])

        def law(rate):
            ideal = stats.dlaplace(rate)
            return [ideal.cdf(-8), *ideal.pmf(np.arange(-7, 8)), ideal.sf(7)]

        draws = np.clip(noise, -8, 8) + 8
        assert p_value(draws, law(0.5)) > 1e-4 > p_value(draws, law(0.55))
        assert counter.variance == pytest.approx(stats.dlaplace(0.5).var())


def test_the_likelihood_of_rr_with_prior():
    mechanism = mechanisms.RRWithPrior(epsilon=1.0, num_classes=3)
    found = np.exp(mechanism.log_likelihood(jnp.array([0, 1, 2], jnp.uint8)))
    np.testing.assert_allclose(
        found, [0.5, 1 / (1 + math.e), math.e / (1 + math.e)], rtol=1e-5
    )


def test_a_sure_prior_reveals_nothing():
    mechanism = mechanisms.RRWithPrior(epsilon=1.0, num_classes=3)
    release = mechanism.randomize(
        chacha_key(0), jnp.arange(3), jnp.array([0.01, 0.01, 0.98])
    )
    assert release.tolist() == [[0, 0, 2]] * 3


def test_the_cluster_prior_clips_and_falls_back_to_uniform():
    counter = mechanisms.ClusterCounts(
        epsilon=1.0, num_classes=2, num_clusters=3, max_rows=3
    )
    prior = counter.prior(jnp.array([[3, 1], [-2, 5], [0, -1]]))
    assert prior.tolist() == [[0.75, 0.25], [0, 1], [0.5, 0.5]]


SUMS = mechanisms.LabelSums(mechanisms.Gaussian(stddev=3.0, num_classes=2))


def test_label_sums_clip_every_row_to_their_sensitivity():
    rows = (
        np.random.default_rng(0).normal(size=(20, 7)) * np.logspace(-3, 30, 20)[:, None]
    )
    before = SUMS.exact_sums(np.zeros(20, int), rows)
    moves = [
        np.linalg.norm(SUMS.exact_sums(y, rows) - before) for y in np.eye(20, dtype=int)
    ]
    expected = math.sqrt(2) * np.minimum(np.linalg.norm(rows, axis=1), 1)
    np.testing.assert_allclose(moves, expected, atol=1e-5)
    assert max(moves) <= SUMS.event.l2_sensitivity
    with pytest.raises(errors.DataError):
        SUMS.exact_sums(np.zeros(20, int), rows * np.nan)


def test_label_sums_get_the_noise_of_their_event():
    rows, labels = np.full((3, 20_000), 0.005), np.array([0, 1, 1])
    noise = (SUMS.release(chacha_key(2), labels, rows) - [0.005, 0.01]).ravel()
    assert stats.kstest(noise, stats.norm(0, SUMS.event.stddev).cdf).pvalue > 1e-4
    assert stats.kstest(noise, stats.norm(0, 2.7).cdf).pvalue < 1e-4


def test_the_debiased_loss_has_the_clean_loss_as_its_mean():
    mechanism = mechanisms.RandomizedResponse(epsilon=0.5, num_classes=3)
    log_probs, law = jax.nn.log_softmax(jnp.array([0.3, -1, 2])), np.exp([0, 0.5, 0])
    targets = soft_targets("debiased", mechanism, jnp.arange(3), logits=None, rows=None)
    assert float(law / law.sum() @ targets @ log_probs) == pytest.approx(
        float(log_probs[1]), rel=1e-4
    )


def test_two_classes_get_one_count_with_half_the_scale():
    counter = mechanisms.BinaryCounts(epsilon=1.0, num_clusters=40_000, max_rows=3)
    labels, clusters = np.tile([1, 0, 1], 40_000), np.arange(120_000) // 3
    release = np.asarray(jax.jit(counter.release)(chacha_key(0), labels, clusters))
    assert (release.sum(1) == 3).all()
    noise = np.clip(release[:, 1] - 2, -5, 5)

    def fit(epsilon):
        law = np.diff([0, *stats.dlaplace(epsilon).cdf(range(-5, 5)), 1])
        return p_value(noise + 5, law)

    assert fit(1.0) > 1e-3 > 1e-6 > max(fit(1.1), fit(0.9))
    assert counter.coupling * counter.variance == pytest.approx(
        np.diff(release).var() / 2, rel=0.05
    )
