import dataclasses
import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import chacha_key, p_value
from scipy import stats

from labeldp_jax import errors, mechanisms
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


CHECKED = {"threshold": 60, "sigma1": 1, "sigma2": 1}
RULES = [
    mechanisms.LNMax(scale=1, num_teachers=100),
    mechanisms.GNMax(sigma=1),
    mechanisms.ConfidentGNMax(**CHECKED),
    mechanisms.ConfidentGNMax(**CHECKED, on_margin=True),
    mechanisms.Homogeneous(threshold=60, num_teachers=100, sigma=1),
    mechanisms.Heterogeneous(threshold=60, num_teachers=100, epsilon=5),
]
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda r: type(r).__name__)


@each_rule
def test_one_query_is_answered_as_a_batch_of_one_is(rule):
    votes = np.array([0, 100, 0], np.uint8)

    @jax.jit
    def both(key):
        return rule.aggregate(key, votes).capped(1), rule.aggregate(key, votes[None])

    single, batch = both(jax.random.key(0))
    assert [x.tolist() for x in single] == [1, True]
    assert [x.tolist() for x in batch] == [[1], [True]]


@each_rule
@pytest.mark.parametrize("votes", [np.ones((2, 3)), np.ones((2, 2, 3), int), 4, [True]])
def test_votes_of_the_wrong_rank_or_type_are_refused(rule, votes):
    with pytest.raises(errors.DataError, match="integer counts"):
        rule.aggregate(jax.random.key(0), votes)


def test_the_students_view_can_be_traced_and_must_fit_the_votes():
    rule = mechanisms.InteractiveGNMax(**CHECKED)
    view = jax.jit(lambda p: rule.view(p, 20))(jnp.array([0.04, 0.96]))
    assert [x.tolist() for x in view] == [[1, 19], 1]
    with pytest.raises(errors.DataError, match="shape"):
        rule.aggregate(jax.random.key(0), np.array([[10, 10]] * 3), view)


def test_votes_are_cast_and_counted_under_jit_vmap_and_scan():
    logits = np.random.default_rng(0).normal(size=(2, 7, 5, 3))
    expected = np.eye(3, dtype=int)[logits.argmax(-1)].sum(1)

    def count(logits):
        return mechanisms.count_votes(mechanisms.cast_votes(logits), 3)

    assert type(count(logits[0])) is np.ndarray
    assert count(logits[0]).dtype == jax.jit(count)(logits[0]).dtype == np.int32
    np.testing.assert_array_equal(count(logits[0]), expected[0])
    np.testing.assert_array_equal(jax.vmap(count)(logits), expected)
    np.testing.assert_array_equal(jax.lax.map(count, logits), expected)


@pytest.mark.parametrize("bad", [np.int8(-1), np.int32(3), np.uint32(2**32 - 1)])
def test_a_position_out_of_range_is_an_error_or_no_vote(bad):
    predictions = np.array([[0], [bad], [2]], bad.dtype)
    traced = jax.jit(mechanisms.count_votes, static_argnums=1)
    assert traced(predictions, 3).tolist() == [[1, 0, 1]]
    with pytest.raises(errors.DataError, match="from 0 to 2"):
        mechanisms.count_votes(predictions, 3)


@pytest.mark.parametrize(
    "predictions", [np.zeros(4, int), np.zeros((2, 2)), np.zeros((2, 2, 3), int)]
)
def test_predictions_of_the_wrong_form_are_refused_under_jit(predictions):
    with pytest.raises(errors.DataError, match="teachers, queries"):
        jax.jit(lambda p: mechanisms.count_votes(p, 3))(predictions)


@pytest.mark.parametrize("logits", [1.0, np.zeros((2, 0))])
def test_logits_need_an_axis_of_classes(logits):
    with pytest.raises(errors.DataError, match="classes"):
        mechanisms.cast_votes(logits)


def test_our_aggregators_are_described_by_all_their_fields():
    for rule in [*RULES, mechanisms.InteractiveGNMax(**CHECKED)]:
        mechanisms.check_aggregator(rule)
        stored = {"name": type(rule).__name__, **dataclasses.asdict(rule)}
        assert json.dumps(mechanisms.describe_aggregator(rule)) == json.dumps(stored)


def test_any_object_is_described_by_its_public_numbers():
    class Mine:
        rounds = 2

        def __init__(self):
            self.name = 7
            self.sigma = np.float32(0.5)
            self.cap = np.inf
            self.table = np.ones(3)
            self.key = jax.random.key(0)
            self._hidden = 1

    described = mechanisms.describe_aggregator(Mine())
    assert json.dumps(described, allow_nan=False) == (
        '{"name": "Mine", "cap": "inf", "rounds": 2, "sigma": 0.5}'
    )


def own(**changes):
    methods = {"aggregate": RULES[1].aggregate, "charges": RULES[1].charges}
    return SimpleNamespace(**methods | changes)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (mechanisms.GNMax, "is an object with"),
        (SimpleNamespace(charges=RULES[1].charges), "is an object with"),
        (own(charges=lambda *_: GaussianEvent(1, 1)), "list of"),
        (own(charges=lambda *_: [(GaussianEvent(1, 1), -1)]), "count"),
        (own(charges=lambda *_: []), "state a cost"),
        (own(aggregate=lambda _, votes: votes.argmax(-1)), "must return Answers"),
        (own(aggregate=lambda _, votes: np.asarray(votes)), "under jax.jit"),
    ],
)
def test_what_breaks_the_protocol_is_refused(rule, cause):
    mechanisms.check_aggregator(own(), 3)
    with pytest.raises(errors.SettingsError, match=cause):
        mechanisms.check_aggregator(rule, 3)
