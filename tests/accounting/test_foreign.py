"""Charges from elsewhere: dp-accounting's events, and an accountant's whole budget."""

import math

import dp_accounting as dp
import pytest

from labeldp_jax import errors
from labeldp_jax.accounting import Accountant, Budget, DpEvent, GaussianEvent, Ledger

GAUSSIAN = dp.GaussianDpEvent(8.0)
SAMPLED = dp.PoissonSampledDpEvent(0.05, dp.GaussianDpEvent(2.0))
RELATIONS = {
    "add-remove": dp.NeighboringRelation.ADD_OR_REMOVE_ONE,
    "replace-one": dp.NeighboringRelation.REPLACE_ONE,
}


def ours(event, neighbours, count=1, delta=1e-5):
    ledger = Ledger("record", neighbours).add(event, count=count, secret_noise=True)
    return ledger.guarantee(delta).epsilon


def theirs(event, neighbours):
    accountant = dp.pld.PLDAccountant(RELATIONS[neighbours], 1e-3)
    return accountant.compose(event).get_epsilon(1e-5)


@pytest.mark.parametrize("neighbours", RELATIONS)
@pytest.mark.parametrize(
    "event",
    [
        GAUSSIAN,
        dp.SelfComposedDpEvent(SAMPLED, 50),
        dp.SelfComposedDpEvent(
            dp.ComposedDpEvent(
                [GAUSSIAN, dp.NoOpDpEvent(), dp.SelfComposedDpEvent(SAMPLED, 5)]
            ),
            3,
        ),
    ],
)
def test_gaussian_events_cost_what_dp_accounting_says(event, neighbours):
    expected = theirs(dp.SelfComposedDpEvent(event, 2), neighbours)
    assert ours(event, neighbours, 2) == pytest.approx(expected, rel=5e-3)


def test_laplace_noise_costs_twice_as_much_for_a_replaced_row():
    event = dp.LaplaceDpEvent(10.0)
    assert [ours(event, relation, delta=0) for relation in RELATIONS] == [0.1, 0.2]
    expected = theirs(dp.SelfComposedDpEvent(event, 50), "add-remove")
    assert expected <= ours(event, "add-remove", 50) <= 1.03 * expected


@pytest.mark.parametrize("buckets", [2, 10])
def test_randomized_response_is_charged_for_each_repeat(buckets):
    event = dp.RandomizedResponseDpEvent(0.5, buckets)
    odds = (0.5 + 0.5 / buckets) / (0.5 / buckets)
    repeated = dp.SelfComposedDpEvent(event, 4)
    assert ours(repeated, "replace-one", delta=0) == pytest.approx(4 * math.log(odds))
    expected = theirs(dp.ComposedDpEvent([event] * 4), "replace-one")
    assert ours(repeated, "replace-one") == pytest.approx(expected, rel=2e-3)


def test_an_event_that_reads_nothing_costs_nothing():
    nothing = [
        dp.NoOpDpEvent(),
        dp.SelfComposedDpEvent(GAUSSIAN, 0),
        dp.PoissonSampledDpEvent(0.0, GAUSSIAN),
    ]
    assert ours(dp.ComposedDpEvent(nothing), "add-remove", delta=0) == 0


class Correlated(dp.GaussianDpEvent):
    pass


@pytest.mark.parametrize(
    "event",
    [
        dp.NonPrivateDpEvent(),
        dp.ComposedDpEvent([GAUSSIAN, dp.UnsupportedDpEvent()]),
        dp.GaussianDpEvent(0.0),
        dp.LaplaceDpEvent(math.nan),
        dp.RandomizedResponseDpEvent(0.5, 2),
        dp.SelfComposedDpEvent(GAUSSIAN, -1),
        dp.PoissonSampledDpEvent(0.1, dp.LaplaceDpEvent(1.0)),
        dp.PoissonSampledDpEvent(1.5, GAUSSIAN),
        dp.SampledWithoutReplacementDpEvent(100, 10, GAUSSIAN),
        dp.ZCDpEvent(0.1),
        Correlated(1.0),
    ],
    ids=lambda event: type(event).__name__,
)
def test_what_cannot_be_priced_is_refused(event):
    with pytest.raises(errors.SettingsError):
        Ledger("record", "add-remove").add(event, secret_noise=True)


@pytest.mark.parametrize("composition", ["pure", "gaussian", "renyi"])
@pytest.mark.parametrize("epsilon", [0.1, 1, 8, 50])
@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-12])
def test_an_accountants_event_costs_its_budget(composition, epsilon, delta):
    budget = Budget(epsilon, 0 if composition == "pure" else delta)
    event = Accountant("label", "replace-one", budget, composition).event
    ledger = Ledger("label", "replace-one", budget).add(event, secret_noise=True)
    assert ledger.guarantee().epsilon == pytest.approx(epsilon, rel=1e-8)


def test_an_accountants_event_covers_all_that_it_affords():
    pure = Accountant("label", "replace-one", Budget(2, 1e-5), "pure")
    assert pure.event == DpEvent(2)
    gaussian = Accountant("label", "replace-one", Budget(2, 1e-5))
    mu = gaussian.event.mu
    assert 1 / mu == pytest.approx(dp.get_sigma_gaussian(2, 1e-5))
    assert not gaussian.can_afford(gaussian.init(), GaussianEvent(1, mu))
    assert gaussian.can_afford(gaussian.init(), GaussianEvent(1, mu * (1 - 1e-12)))
