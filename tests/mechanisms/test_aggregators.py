import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import chacha_key, p_value
from scipy import stats

from labeldp_jax import mechanisms
from labeldp_jax.accounting import GaussianEvent
from labeldp_jax.accounting.moved_vote import MovedVoteEvent

DRAWS = 100_000


def aggregate(rule, votes, *rest):
    return jax.jit(rule.aggregate)(chacha_key(0), np.tile(votes, (DRAWS, 1)), *rest)


def follows(draws, chance):
    """Whether the coin fits `chance(1)`, and not the law with a tenth more noise."""
    exact, wider = (
        p_value(np.asarray(draws, int), [1 - chance(s), chance(s)]) for s in (1, 1.1)
    )
    return exact > 1e-3 > 1e-5 > wider


def test_gnmax_law():
    labels = aggregate(mechanisms.GNMax(sigma=5), [14, 6]).labels
    assert follows(labels, lambda s: stats.norm.sf(8 / (2**0.5 * 5 * s)))


@pytest.mark.parametrize(("scale", "votes"), [(4, [14, 6]), (0.7, [11, 10])])
def test_lnmax_has_the_law_of_continuous_laplace_noise(scale, votes):
    rule, gap = (
        mechanisms.LNMax(scale=scale, num_teachers=21),
        (votes[0] - votes[1]) / scale,
    )
    assert follows(
        aggregate(rule, votes).labels, lambda s: (2 + gap / s) / 4 * np.exp(-gap / s)
    )
    assert rule.charges(9, 5) == [(MovedVoteEvent(2 / scale), 5)]


@pytest.mark.parametrize(
    ("on_margin", "score", "reach"), [(False, 14, 1), (True, 8, 2)]
)
def test_confident_gnmax_checks_once_and_answers_with_fresh_noise(
    on_margin, score, reach
):
    rule = mechanisms.ConfidentGNMax(
        threshold=score - 3, sigma1=4, sigma2=5, on_margin=on_margin
    )
    labels, answered = map(np.asarray, aggregate(rule, [14, 6]))
    assert follows(answered, lambda s: stats.norm.cdf(3 / (4 * s)))
    assert follows(labels[answered], lambda s: stats.norm.sf(8 / (2**0.5 * 5 * s)))
    assert set(labels[~answered]) == {mechanisms.NO_ANSWER}
    assert rule.charges(9, 5) == [
        (GaussianEvent(4, reach), 9),
        (GaussianEvent(5, 2**0.5), 5),
    ]


@pytest.mark.parametrize(("share", "score", "own"), [(0.33, 7, -1), (0.04, 13, 1)])
def test_interactive_gnmax(share, score, own):
    rule = mechanisms.InteractiveGNMax(threshold=10, sigma1=4, sigma2=5)
    view = rule.view(np.tile([share, 1 - share], (DRAWS, 1)), 20)
    labels, answered = map(np.asarray, aggregate(rule, [14, 6], view))
    assert follows(answered, lambda s: stats.norm.cdf((score - 10) / (4 * s)))
    assert set(labels[~answered]) == {own}


def test_nothing_is_released_past_the_cap():
    answers = mechanisms.Answers(
        np.array([4, 7, 5, 7, 6]), np.array([1, 0, 1, 0, 1], bool)
    ).capped(2)
    assert answers.labels.tolist() == [4, 7, 5, -1, -1]
    assert answers.from_teachers.tolist() == [True, False, True, False, False]


def test_a_teacher_casts_one_vote_whatever_its_logits():
    nan, inf = np.nan, np.inf
    logits = jnp.array(
        [[1, 1, 0], [nan, 0, 1], [nan, nan, nan], [0, inf, inf], [-inf] * 3]
    )
    assert mechanisms.cast_votes(logits).tolist() == [0, 2, 0, 1, 0]
