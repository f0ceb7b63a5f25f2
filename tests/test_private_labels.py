"""`PrivateLabels` charges each row for the releases that read it, and for no others."""

import copy
import pickle

import jax
import numpy as np
import pytest
from helpers import chacha_key, p_value
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax import errors, mechanisms
from labeldp_jax.accounting import Budget

Y = np.arange(90) % 3
THIRDS = np.split(np.arange(90), 3)


def rr(epsilon):
    return mechanisms.RandomizedResponse(epsilon=epsilon, num_classes=3)


def test_disjoint_rows_cost_the_most_and_shared_rows_the_sum():
    labels = ldp.PrivateLabels(Y, chacha_key(0))
    assert labels.guarantee().epsilon == 0
    for rows in THIRDS[:2]:
        labels.release("stage", rr(1), rows)
    assert labels.guarantee() == ldp.Guarantee("label", "replace-one", 1, 0, True)
    labels.release("stage", rr(1.5), THIRDS[2])
    assert labels.guarantee().epsilon == 1.5
    labels.release("again", rr(0.75), [29, 30])
    assert labels.guarantee().epsilon == 1.75
    labels.release("all", rr(0.25))
    assert labels.guarantee().epsilon == 2
    assert len(labels.releases) == 5


def test_gaussian_noise_on_other_rows_is_priced_at_the_same_delta():
    labels = ldp.PrivateLabels(Y, chacha_key(0))
    labels.release("pure", rr(0.5), THIRDS[0])
    for _ in range(2):
        labels.release(
            "gaussian", mechanisms.Gaussian(stddev=4, num_classes=3), THIRDS[1]
        )
    epsilon, mu = labels.guarantee(1e-5).epsilon, 0.5  # sqrt(2 releases) * sqrt(2) / 4
    above, below = stats.norm.cdf(-epsilon / mu + np.array([mu, -mu]) / 2)
    assert above - np.exp(epsilon) * below == pytest.approx(1e-5, rel=1e-3)
    with pytest.raises(errors.SettingsError, match="delta"):
        labels.guarantee()


def test_a_release_past_the_budget_is_refused_and_costs_nothing():
    labels = ldp.PrivateLabels(Y, chacha_key(0), budget=Budget(1.0))
    labels.release("first", rr(0.75), THIRDS[0])
    assert (
        labels.guarantee().epsilon == 1
    )  # Other noise could have led to more releases.
    with pytest.raises(errors.BudgetExceededError, match=r"1\.25"):
        labels.release("second", rr(0.5))
    labels.release("second", rr(1.0), THIRDS[1])
    assert labels.guarantee().epsilon == 1 and [*labels.releases] == ["first", "second"]


def test_a_name_that_is_used_again_gets_independent_noise_of_the_stated_law():
    labels = ldp.PrivateLabels(np.zeros(40_000, int), chacha_key(1))
    first, second = (labels.release("a", rr(1)) for _ in range(2))

    def both(epsilon):
        odds = np.exp([epsilon, 0, 0])
        return p_value(3 * first + second, np.outer(odds, odds).ravel())

    assert both(1) > 1e-3 > both(1.1)


def test_a_key_that_is_used_again_at_another_scale_repeats_no_noise():
    noises = [
        ldp.PrivateLabels(np.zeros(5000, int), chacha_key(2)).release(
            "a", mechanisms.Gaussian(stddev=stddev, num_classes=2)
        )[:, 1]
        for stddev in (1, 2)
    ]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.06


@pytest.mark.parametrize(
    "rows", [[1, 1], [-1], [90], [], Y == 0, [[0, 1]], [0.0]], ids=str
)
def test_rows_that_could_be_mispriced_are_refused(rows):
    labels = ldp.PrivateLabels(Y, chacha_key(0))
    with pytest.raises(errors.SettingsError, match="rows"):
        labels.release("a", rr(1), rows)
    assert labels.guarantee().epsilon == 0


@pytest.mark.parametrize("y", [[0, 3], [-1, 0], [0.5, 1], [[0], [1]]], ids=str)
def test_labels_outside_the_classes_are_refused(y):
    with pytest.raises(errors.DataError, match="from 0 to 2"):
        ldp.PrivateLabels(y, chacha_key(0)).release("a", rr(1))


def test_a_plain_key_is_marked_as_not_secret():
    labels = ldp.PrivateLabels(Y, jax.random.key(0))
    labels.release("a", rr(1))
    assert not labels.guarantee().secret_noise


def test_pure_releases_add_up_plainly_under_a_delta_and_mix_with_no_other():
    labels = ldp.PrivateLabels(Y, chacha_key(0), budget=Budget(1.0, 1e-3))
    for _ in range(10):
        labels.release("a", rr(0.1))
    with pytest.raises(errors.BudgetExceededError, match=r"1\.01"):
        labels.release("a", rr(0.01))
    with pytest.raises(errors.SettingsError, match="but not both"):
        labels.release("a", mechanisms.Gaussian(stddev=1e3, num_classes=3))


def test_several_numbers_a_row_are_refused():
    labels = ldp.PrivateLabels(np.zeros((10, 2)), chacha_key(0))
    with pytest.raises(errors.DataError, match="one label for each row"):
        labels.release("a", mechanisms.GridLaplace(epsilon=1, grid=[0, 1]))


def test_no_copy_spends_apart_and_no_later_change_moves_a_label():
    y = Y.copy()
    labels = ldp.PrivateLabels(y, chacha_key(0))
    y[:] = 0
    for duplicate in (copy.copy, copy.deepcopy):
        assert (duplicate(labels).release("a", rr(40)) == Y).all()
    assert labels.guarantee().epsilon == 80
    with pytest.raises(errors.SettingsError, match="pickled"):
        pickle.dumps(labels)


def test_a_key_that_is_used_again_on_other_features_repeats_no_noise():
    sums = mechanisms.LabelSums(mechanisms.Gaussian(stddev=1, num_classes=3))
    noises = [
        ldp.PrivateLabels(Y, chacha_key(3)).release("a", sums, None, design).ravel()
        for design in (np.zeros((90, 2000)), np.full((90, 2000), 1e-6))
    ]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.06
