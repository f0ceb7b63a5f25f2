import jax
import numpy as np
import pytest
from helpers import chacha_key, p_value
from scipy import stats

from labeldp_jax import audit, mechanisms
from labeldp_jax.accounting import target_charging


def draws(vote, probabilities):
    keys = jax.random.split(jax.random.key(0), 40_000)
    return np.asarray(jax.vmap(vote, (0, None))(keys, np.log(probabilities)))


@pytest.mark.parametrize(
    ("vote", "agreement"),
    [(mechanisms.coordinated_votes, 0.6), (mechanisms.independent_votes, 0.42)],
)
def test_votes_have_exact_marginals_and_the_known_agreement(vote, agreement):
    votes = draws(vote, np.array([[0.7, 0.3], [0.3, 0.7]]))
    for column, law in zip(votes.T, ([0.7, 0.3], [0.3, 0.7]), strict=True):
        assert p_value(column, law) > 1e-3 > p_value(column, np.power(law, 1.1))
    assert np.mean(votes[:, 0] == votes[:, 1]) == pytest.approx(agreement, abs=0.008)


def test_independent_votes_keep_their_law_on_a_vocabulary_that_fills_no_square():
    law = np.arange(1, 12) ** 2.0
    logits = np.tile([np.nan, *np.log(law), -np.inf], (40_000, 1))
    votes = mechanisms.independent_votes(jax.random.key(0), logits, 2.0)
    assert p_value(votes - 1, law**0.5) > 1e-3 > p_value(votes - 1, law**0.55)
    broken = np.array([[np.nan] * 5, [-np.inf] * 5, [0, 0, 0, 0, np.inf]])
    assert mechanisms.independent_votes(jax.random.key(0), broken).tolist() == [0, 0, 4]


def test_shared_tokens_get_through_only_with_coordination():
    probabilities = np.hstack([np.full((1000, 20), 0.045), 0.1 * np.eye(1000)])
    logits = np.log(probabilities + 1e-30)
    hot, cold = (
        audit.token_metrics(jax.random.key(0), logits, [500], coordinated=c, draws=d)
        for c, d in [(True, 300), (False, 10)]
    )
    assert hot.coverage[0] == pytest.approx(0.9, abs=0.03) and hot.diversity[0] == 20
    assert not hot.transferred[0, 20:].any() and 0.1 <= hot.total_variation[0] < 0.2
    assert (cold.coverage[0], cold.diversity[0], cold.yields[0]) == (0, 0, 0)
    assert hot.robust_mass[0] == pytest.approx(0.9, abs=1e-4)


def answers(rule, votes):
    return np.asarray(
        jax.jit(rule.aggregate)(chacha_key(0), np.tile(votes, (50_000, 1))).labels
    )


def test_the_homogeneous_aggregator_has_its_noise_and_charges_failures():
    rule = mechanisms.Homogeneous(threshold=70, num_teachers=100, sigma=5)
    passed = answers(rule, [75, 25]) == 0
    exact, wider = (
        p_value(1 * passed, [stats.norm.sf(z), stats.norm.cdf(z)]) for z in (1, 1 / 1.1)
    )
    assert exact > 1e-3 > wider and rule.charges(9, 2)[0][1] == 9


def test_laplace_noise_on_tokens_has_the_scale_of_its_epsilon():
    rule = mechanisms.Homogeneous(threshold=70, num_teachers=100, epsilon=0.5)
    passed = answers(rule, [75, 25]) == 0
    fails = [stats.dlaplace.cdf(-6, epsilon / 2) for epsilon in (0.5, 0.55)]
    exact, narrower = (p_value(1 * passed, [fail, 1 - fail]) for fail in fails)
    assert exact > 1e-3 > narrower


def test_tokens_without_a_vote_get_noise_too():
    found = answers(
        mechanisms.Homogeneous(threshold=1, num_teachers=1, epsilon=1.0), [1, 0, 0]
    )
    assert set(found) == {-1, 0, 1, 2}


def test_the_heterogeneous_aggregator_samples_what_clears_the_threshold():
    found = answers(
        mechanisms.Heterogeneous(threshold=100, num_teachers=1000, epsilon=1.0),
        [500, 300, 150, 40, 10],
    )
    assert found.max() == 2
    assert (
        p_value(found + 1, [50, 500, 300, 150])
        > 1e-3
        > p_value(found + 1, [50, 500, 300, 165])
    )


def test_target_charging_matches_the_notes():
    assert target_charging.charged_attempts(0.01, 100, 5e-7) == 282
    assert 0.6 < target_charging.target_charged(0.01, 100, 1e-6).epsilon <= 0.919


def exact_delta(epsilon, each, hits, chance):
    """The worst of three attacks on a run of attempts that hit with about `chance`."""
    misses, worst = np.arange(int(40 * hits / chance)), 0
    for first, second in [
        (chance, chance * np.exp(-each)),
        (chance * np.exp(-each), chance),
    ]:
        laws = [stats.nbinom.pmf(misses, hits, p) for p in (first, second)]
        worst = max(worst, np.maximum(laws[0] - np.exp(epsilon) * laws[1], 0).sum())
    laws = [
        stats.binom.pmf(np.arange(hits + 1), hits, 1 / (1 + np.exp(s * each)))
        for s in (1, -1)
    ]
    return max(worst, np.maximum(laws[0] - np.exp(epsilon) * laws[1], 0).sum())


@pytest.mark.parametrize(("each", "hits"), [(0.1, 1), (0.1, 8), (0.02, 60), (0.5, 4)])
def test_target_charging_bounds_the_exact_loss_where_paying_for_hits_alone_does_not(
    each, hits
):
    epsilon, chances = (
        target_charging.target_charged(each, hits, 1e-5).epsilon,
        (0.002, 0.02, 0.2, 0.5),
    )
    assert max(exact_delta(epsilon, each, hits, chance) for chance in chances) <= 1e-5
    if hits < 10:
        assert exact_delta(each * hits, each, hits, 0.02) > 1e-5
