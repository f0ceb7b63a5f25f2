"""The randomizers of numbers. Expected values are from the papers' formulas, solved apart."""

import decimal
from decimal import Decimal

import jax
import numpy as np
import pytest
from helpers import chacha_key, p_value
from hypothesis import given, settings
from hypothesis import strategies as st

from labeldp_jax import errors
from labeldp_jax import mechanisms as m

GRID = range(6)
PRIOR = [0.4, 0.25, 0.15, 0.1, 0.06, 0.04]
TABLES = (m.RROnBins, m.OptimalUnbiased)


@pytest.mark.parametrize(
    ("epsilon", "on_bins", "unbiased", "laplace"),
    [(0.5, 1.9623, 99.671, 200), (1, 1.7443, 24.716, 50), (3, 0.7376, 1.674, 5.56)],
)
def test_the_squared_errors_are_the_known_ones(epsilon, on_bins, unbiased, laplace):
    own = {"epsilon": epsilon, "grid": GRID, "prior": PRIOR}
    assert m.RROnBins(**own).squared_error == pytest.approx(on_bins, abs=1e-4)
    assert m.OptimalUnbiased(**own).squared_error == pytest.approx(unbiased, abs=1e-3)
    fine = m.GridLaplace(epsilon=epsilon, grid=np.linspace(0, 5, 101))
    assert fine.squared_error == pytest.approx(laplace, rel=2e-3)


def test_bins_on_three_points():
    rule = m.RROnBins(epsilon=0.5, grid=[0, 1, 2], prior=[0.6, 0.25, 0.15])
    assert rule.outputs == pytest.approx([0.3959, 0.72], abs=1e-4)
    assert rule.squared_error == pytest.approx(0.5213, abs=1e-4)


@settings(max_examples=8)
@given(
    st.sampled_from(TABLES),
    st.floats(0.01, 20),
    st.lists(st.floats(0, 1), min_size=2, max_size=5).filter(lambda p: sum(p) > 0.01),
)
def test_every_table_keeps_its_ratio_exactly(kind, epsilon, prior):
    rule = kind(epsilon=epsilon, grid=np.arange(len(prior)) ** 2, prior=prior)
    assert {sum(row) for row in rule.weights} == {2**64}
    with decimal.localcontext(prec=60):
        for column in zip(*rule.weights, strict=True):
            assert 0 < max(column) <= Decimal(epsilon).exp() * min(column)


@pytest.mark.parametrize("kind", TABLES)
def test_draws_follow_the_table_and_not_a_nearby_one(kind):
    rule = kind(epsilon=1, grid=GRID, prior=PRIOR)
    draw = jax.jit(rule.randomize)
    for label, law in ((-7.0, rule.law[0]), (1.25, [0.75, 0.25] @ rule.law[1:3])):
        release = draw(chacha_key(0), np.full(50_000, label))
        places = np.abs(release[:, None] - rule.outputs).argmin(1)
        assert p_value(places, law) > 1e-3
        assert p_value(places, law**1.2) < 1e-6


def test_laplace_noise_has_the_scale_of_the_range():
    rule = m.GridLaplace(epsilon=2, grid=[10, 12, 14])
    steps = np.rint((rule.randomize(chacha_key(0), np.full(50_000, 10.0)) - 10) / 2)
    places = steps[np.abs(steps) <= 5].astype(int) + 5
    gaps = np.abs(np.arange(-5, 6))
    assert p_value(places, np.exp(-gaps)) > 1e-3
    assert p_value(places, np.exp(-1.1 * gaps)) < 1e-6


@pytest.mark.parametrize("kind", [m.OptimalUnbiased, m.GridLaplace])
def test_the_mean_is_the_clipped_label(kind):
    rule = kind(epsilon=3, grid=GRID)
    for label, clipped in ((0.3, 0.3), (4.9, 4.9), (np.inf, 5), (-3, 0)):
        release = np.asarray(rule.randomize(chacha_key(1), np.full(100_000, label)))
        assert release.mean() == pytest.approx(clipped, abs=0.03)
        _, square, bias = rule.moments(release).mean(0)
        assert abs(square - clipped**2) < bias + 0.3


def test_a_histogram_has_noise_of_scale_two_over_epsilon():
    rule = m.GridCounts(epsilon=2, grid=range(250))
    draws = [rule.release(chacha_key(seed), np.zeros(0)) for seed in range(80)]
    noise = np.concatenate(draws).astype(int)
    gaps = np.abs(np.arange(-4, 5))
    assert p_value(noise[abs(noise) <= 4] + 4, np.exp(-gaps)) > 1e-3
    assert p_value(noise[abs(noise) <= 4] + 4, np.exp(-1.15 * gaps)) < 1e-6
    exact = m.GridCounts(epsilon=1e6, grid=[0, 1, 2])
    assert [*exact.release(chacha_key(0), np.array([-5, 0.4, 0.6, 9]))] == [2, 1, 1]


@pytest.mark.parametrize(
    "fields",
    [{"grid": [1]}, {"grid": [2, 1]}, {"grid": [0, np.nan]}, {"prior": [1, -1, 1]}],
)
def test_bad_grids_and_priors_are_refused(fields):
    with pytest.raises(errors.SettingsError):
        m.RROnBins(**{"epsilon": 1, "grid": [0, 1, 2]} | fields)


def test_the_pair_losses():
    margin, flip = np.linspace(-5, 5, 11), 0.2
    chance = 1 / (1 + np.exp(-margin))
    exact = -np.log(flip + (1 - 2 * flip) * chance)
    assert m.pair_loss(margin, flip) == pytest.approx(exact, abs=1e-5)
    assert m.pair_loss(margin, 0.0) == pytest.approx(-np.log(chance), abs=1e-5)
    kept, swapped = (m.debiased_pair_loss(s * margin, flip) for s in (1, -1))
    assert (1 - flip) * kept + flip * swapped == pytest.approx(
        -np.log(chance), abs=1e-5
    )
