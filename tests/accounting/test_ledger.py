import math

import dp_accounting
import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from labeldp_jax import errors, mechanisms
from labeldp_jax.accounting import (
    Budget,
    DpEvent,
    GaussianEvent,
    Guarantee,
    Ledger,
    SampledGaussianEvent,
    calibrate_gaussian,
    calibrate_sampled,
    sampled,
)
from labeldp_jax.accounting.composition import composed_epsilon


def spend(*entries, budget=None):
    ledger = Ledger("label", "replace-one", budget)
    for event, count in entries:
        ledger = ledger.add(event, count=count, secret_noise=True)
    return ledger


def exact_delta(mu, epsilon):
    with mpmath.workdps(60):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        second = mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)
        return mpmath.ncdf(mu / 2 - epsilon / mu) - second


def optimal_epsilon(step, count, delta, mu=0.0):
    """`count` coin flips at `step` (Kairouz et al., 2015), and one Gaussian."""
    chances = stats.binom.pmf(range(count + 1), count, special.expit(step))

    def excess(epsilon):
        total = 0.0
        for heads, chance in enumerate(chances):
            rest = epsilon - step * (2 * heads - count)
            tail = float(exact_delta(mu, rest)) if mu else max(0, -math.expm1(rest))
            total += chance * tail
        return total - delta

    return optimize.brentq(excess, 0, 100, xtol=1e-12)


def test_ten_randomized_responses_are_all_paid_for():
    event = mechanisms.RandomizedResponse(epsilon=1.0, num_classes=10).event
    at_once, in_turn = spend((event, 10)), spend(*[(event, 1)] * 10)
    assert at_once == in_turn
    assert 7.99 <= at_once.guarantee(1e-5).epsilon <= 10
    assert at_once.guarantee().epsilon == 10


def test_gaussian_noise_of_two_on_a_label():
    event = mechanisms.Gaussian(stddev=2.0, num_classes=10).event
    assert spend((event, 1)).guarantee(1e-5).epsilon == pytest.approx(2.943, abs=5e-4)


def test_gaussians_compose_as_dp_accounting_says():
    ledger = spend((GaussianEvent(6, 2), 4), (GaussianEvent(5, 1), 1))
    expected = dp_accounting.get_epsilon_gaussian((4 / 9 + 1 / 25) ** -0.5, 1e-6)
    assert ledger.guarantee(1e-6).epsilon == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("step", "count", "mu"), [(0.1, 100, 0), (1, 10, 0), (0.3, 5, 0.7)]
)
def test_mixtures_are_just_above_the_optimum(step, count, mu):
    gaussian = [(GaussianEvent(1 / mu, 1), 1)] if mu else []
    epsilon = spend((DpEvent(step), count), *gaussian).guarantee(1e-5).epsilon
    optimum = optimal_epsilon(step, count, 1e-5, mu)
    assert optimum <= epsilon <= optimum * 1.01


@pytest.mark.parametrize(
    ("step", "count", "mu", "delta"),
    [
        (0.05, 400, 0, 1e-14),
        (0.2, 1600, 0, 1e-5),
        (0.05, 200, 0.7, 1e-12),
    ],
    ids=["tiny delta", "sum past 300", "mixture"],
)
def test_beyond_the_loss_distribution_the_price_stays_near_the_optimum(
    step, count, mu, delta
):
    gaussian = [(GaussianEvent(1 / mu, 1), 1)] if mu else []
    epsilon = composed_epsilon([(DpEvent(step), count), *gaussian], delta)
    optimum = optimal_epsilon(step, count, delta, mu)
    assert optimum <= epsilon <= optimum * 1.07


def test_declared_deltas_are_kept_back_from_a_tiny_one():
    epsilon = spend((DpEvent(0.05, 1e-14), 400)).guarantee(4.01e-12).epsilon
    optimum = optimal_epsilon(0.05, 400, 1e-14)
    assert optimum <= epsilon <= optimum * 1.07


def sampled_epsilon(noise, delta, replaces=False):
    event = SampledGaussianEvent(noise, 0.01, replaces)
    ledger = Ledger("record", "add-remove").add(event, count=1000, secret_noise=True)
    return ledger.guarantee(delta).epsilon


def test_dp_sgd_has_no_cliff_at_a_tiny_delta():
    assert sampled_epsilon(1.1, 1e-10) == pytest.approx(2.627, abs=1e-3)
    # 3.25005 is that of dp-accounting's RdpAccountant at 1e-11.
    assert 2.7 < sampled_epsilon(1.1, 1e-11) < 3.25 < sampled_epsilon(1.1, 1e-12) < 3.6
    replaced = sampled_epsilon(1.1, 1e-11, replaces=True)
    assert replaced < sampled_epsilon(1.1, 1e-12, replaces=True) < 1.65 * replaced


def test_calibration_has_no_cliff_at_a_tiny_delta():
    noise = calibrate_sampled(
        epsilon=3.25, delta=1e-12, rate=0.01, steps=1000, replaces=False
    )
    assert 1.1 < noise < 1.2
    assert 3.24 < sampled_epsilon(noise, 1e-12) <= 3.25


@pytest.mark.parametrize(("noise", "rate"), [(1.1, 0.01), (4, 0.3), (1, 0.6), (2, 1)])
def test_the_renyi_dp_of_replacing_a_row_bounds_that_of_opposite_rows(
    noise, rate, caplog
):
    orders = sampled.ORDERS[sampled.ORDERS < 40, None]
    points, width = np.linspace(-100, 100, 4001, retstep=True)
    without = stats.norm.logpdf(points)
    first, second = (
        special.logsumexp(
            [without, stats.norm.logpdf(points - row / noise)], 0, [[1 - rate], [rate]]
        )
        for row in (1, -1)
    )
    moments = special.logsumexp(orders * first + (1 - orders) * second, 1, width)
    exact = moments / (orders[:, 0] - 1)
    bound = sampled.renyi_dp(SampledGaussianEvent(noise, rate, True))[: len(exact)]
    assert (exact <= bound + 1e-9).all() and (bound / exact).min() < 1.5
    assert not caplog.records


LAPLACE_RULES = [
    lambda epsilon: mechanisms.LNMax(scale=2 / epsilon, num_teachers=9),
    lambda epsilon: mechanisms.Homogeneous(
        threshold=5, num_teachers=9, epsilon=epsilon
    ),
]


@pytest.mark.parametrize("rule", LAPLACE_RULES)
def test_a_moved_vote_is_two_events_of_half_the_epsilon(rule):
    epsilon = spend(*rule(0.125).charges(40, 40)).guarantee(1e-5).epsilon
    optimum = optimal_epsilon(0.0625, 80, 1e-5)
    assert optimum <= epsilon <= optimum * 1.01


def test_thousands_of_moved_votes_stay_near_the_optimum():
    epsilon = spend(*LAPLACE_RULES[1](0.02).charges(2500, 2500)).guarantee(1e-5).epsilon
    optimum = optimal_epsilon(0.01, 5000, 1e-5)
    assert optimum <= epsilon <= optimum * 1.1


@pytest.mark.parametrize("rule", LAPLACE_RULES)
@pytest.mark.parametrize("each", [0.1, 2 / 3, 2 / 7, 1 / 13])
def test_halves_leave_pure_totals_the_same_to_the_last_bit(rule, each):
    for count in range(1, 30):
        ((event, _),) = charges = rule(each).charges(count, count)
        whole = spend((DpEvent(event.epsilon), count))
        assert event.epsilon == pytest.approx(each)
        assert spend(*charges).guarantee() == whole.guarantee()


def test_declared_deltas_add_up():
    ledger = spend((DpEvent(1, 1e-6), 3))
    assert (ledger.guarantee().epsilon, ledger.guarantee().delta) == (3, 3e-6)
    with pytest.raises(errors.SettingsError, match="no finite epsilon"):
        ledger.guarantee(2e-6)


def test_gaussian_noise_has_no_pure_guarantee():
    with pytest.raises(errors.SettingsError, match="give a delta"):
        spend((GaussianEvent(1, 1), 1)).guarantee()


@pytest.mark.parametrize("epsilon", [0.001, 0.1, 1, 20, 1000])
@pytest.mark.parametrize("delta", [1e-2, 1e-5, 1e-12])
def test_calibration_is_safe_and_tight(epsilon, delta):
    stddev = calibrate_gaussian(epsilon=epsilon, delta=delta, l2_sensitivity=2, count=9)
    assert (
        exact_delta(6 / stddev, epsilon) <= delta < exact_delta(6.001 / stddev, epsilon)
    )
    ledger = spend((GaussianEvent(stddev, 2), 9), budget=Budget(epsilon, delta))
    assert epsilon * 0.9999 <= ledger.guarantee().epsilon <= epsilon


@given(st.floats(-3, 12), st.floats(-40, -0.1))
def test_gaussian_epsilon_is_never_too_small(log_stddev, log_delta):
    stddev, delta = 10**log_stddev, 10**log_delta
    epsilon = composed_epsilon([(GaussianEvent(stddev, 1), 1)], delta)
    assert 0 <= epsilon < math.inf
    assert exact_delta(1 / stddev, epsilon) <= delta


@pytest.mark.parametrize("epsilon", [0, 1e-9, 100, 1000])
def test_extreme_pure_events_stay_between_zero_and_their_sum(epsilon):
    assert 0 <= spend((DpEvent(epsilon), 2)).guarantee(1e-5).epsilon <= 2 * epsilon


def test_a_budget_allows_all_of_itself_and_no_more():
    ledger = spend((DpEvent(0.1), 3), budget=Budget(0.3))
    with pytest.raises(errors.BudgetExceededError, match=r"0\.3"):
        ledger.add(DpEvent(1e-9), secret_noise=True)
    with pytest.raises(errors.BudgetExceededError):
        spend((GaussianEvent(1e6, 1), 1), budget=Budget(100))
    assert ledger.guarantee().epsilon == 0.3


def test_one_seeded_release_marks_the_ledger_for_good():
    ledger = (
        spend().add(DpEvent(1), secret_noise=False).add(DpEvent(1), secret_noise=True)
    )
    assert not ledger.guarantee().secret_noise
    assert "NOT SECRET" in str(ledger.guarantee())


def test_a_ledger_passes_through_jit():
    ledger = spend((DpEvent(1), 1))
    assert jax.jit(lambda ledger: ledger)(ledger) == ledger


@pytest.mark.parametrize(
    ("epsilon", "shown"), [(2.94311, "2.944"), (0.1, "0.1"), (9.9991, "10")]
)
def test_printing_rounds_up(epsilon, shown):
    assert f"epsilon = {shown}," in str(
        Guarantee("label", "replace-one", epsilon, 0.0, True)
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: DpEvent(math.nan),
        lambda: DpEvent(-1),
        lambda: DpEvent(1, 1.0),
        lambda: GaussianEvent(0, 1),
        lambda: Budget(math.inf),
        lambda: Ledger("label", "add-remove"),
        lambda: spend(("gaussian", 1)),
        lambda: spend((DpEvent(1), 2), (DpEvent(1), -1)),
        lambda: calibrate_gaussian(epsilon=1, delta=0, l2_sensitivity=1),
    ],
)
def test_bad_values_are_refused(build):
    with pytest.raises(errors.SettingsError):
        build()


def test_thousands_of_pure_events_stay_near_the_optimum():
    epsilon = spend((DpEvent(0.01), 7000)).guarantee(1e-5).epsilon
    optimum = optimal_epsilon(0.01, 7000, 1e-5)
    assert optimum <= epsilon <= optimum * 1.1
