import functools

import jax
import numpy as np
import pytest
from helpers import p_value
from scipy import special

from labeldp_jax import errors, mechanisms

NAN, INF = np.nan, np.inf
SETTINGS = {"contrast": 1.5, "min_p": 0.05, "top_p": 0.9}
sharpen = jax.jit(functools.partial(mechanisms.sharpen, **SETTINGS))


def law(logits):
    return special.softmax(np.asarray(logits, float), axis=-1)


def log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def test_min_p_is_relative_to_each_rows_own_likeliest():
    logits = log([[0.8, 0.15, 0.05], [0.4, 0.45, 0.15]]) + np.array([[7], [-3]])
    np.testing.assert_allclose(
        law(mechanisms.keep_min_p(logits, 0.25)),
        [[1, 0, 0], [0.4, 0.45, 0.15]],
        atol=1e-6,
    )


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 1])
def test_top_p_keeps_what_a_sort_would(top_p):
    logits = 3 * np.random.default_rng(0).normal(size=(40, 300))
    ordered = -np.sort(-law(logits))
    sizes = np.maximum((ordered.cumsum(1) - ordered < top_p).sum(1), 1)
    expected = law(logits) >= ordered[np.arange(40), sizes - 1, None]
    assert (np.isfinite(mechanisms.keep_top_p(logits, top_p)) == expected).all()


def test_top_p_does_not_break_ties_by_position():
    kept = np.isfinite(mechanisms.keep_top_p(log([0.3, 0.1, 0.3, 0.3]), 0.4))
    assert kept.tolist() == [True, False, True, True]


def test_votes_after_a_contrast_follow_its_formula():
    own, public = np.array([0.5, 0.3, 0.2]), np.array([0.6, 0.1, 0.3])
    logits = mechanisms.contrast_with(log(own) + 4, log(public) - 9, 0.5)
    keys = jax.random.split(jax.random.key(0), 40_000)
    votes = jax.vmap(mechanisms.coordinated_votes, (0, None))(keys, logits)
    exact, near = (p_value(votes, own * (own / public) ** w) for w in (0.5, 0.6))
    assert exact > 1e-3 > near


def test_a_token_that_the_public_model_rules_out_counts_as_its_least_likely():
    own, public = log([0.25, 0.25, 0.5, 0]), log([0.8, 0.2, 0, 0])
    odds = np.array([0.25**2 / 0.8, 0.25**2 / 0.2, 0.5**2 / 0.2, 0])
    found = law(mechanisms.contrast_with(own, public, 1.0))
    np.testing.assert_allclose(found, odds / odds.sum(), atol=1e-6)


@pytest.mark.parametrize(
    ("row", "possible"),
    [
        ([NAN, 0, 0], [0, 1, 1]),
        ([INF, 0, INF], [1, 0, 1]),
        ([NAN, NAN, NAN], [1, 1, 1]),
        ([-INF, -INF, -INF], [1, 1, 1]),
        ([3e38, -3e38, 0], [1, 0, 0]),
    ],
)
def test_a_broken_row_is_still_a_law_and_leaves_the_others_bit_identical(row, possible):
    logits = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    before = np.asarray(sharpen(logits, np.zeros(3)))
    after = np.asarray(sharpen(np.float32([row, *logits[1:]]), np.zeros(3)))
    assert before[1:].tobytes() == after[1:].tobytes()
    np.testing.assert_allclose(law(after[0]), np.divide(possible, sum(possible)))
    assert np.isfinite(law(sharpen(logits, np.float32(row)))).all()


def test_by_default_no_law_changes():
    logits, public = np.random.default_rng(0).normal(size=(2, 50))
    found = law(mechanisms.sharpen(logits, public))
    np.testing.assert_allclose(found, law(logits), rtol=1e-5)


def test_a_row_for_each_teacher_is_not_taken_for_the_public_model():
    with pytest.raises(errors.DataError, match="one row"):
        mechanisms.contrast_with(np.zeros((2, 3)), np.zeros((2, 3)), 1.0)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("value", [-0.1, NAN, 101, "1"])
def test_a_setting_out_of_range_is_refused(name, value):
    with pytest.raises(errors.SettingsError, match=name):
        mechanisms.sharpen(np.zeros(3), np.zeros(3), **{name: value})
