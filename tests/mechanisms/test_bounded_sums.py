from fractions import Fraction

import numpy as np
import pytest
from helpers import chacha_key, p_value
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from labeldp_jax import errors, mechanisms, randomness
from labeldp_jax.mechanisms.bounded_sums import UNIT, Summand, exact_sums


@pytest.mark.parametrize("scale", [Fraction(1), Fraction(7, 3), Fraction(2, 3)])
def test_the_integer_noise_has_its_law(scale):
    drawn = np.array(randomness.discrete_laplace(chacha_key(0), scale, 30_000))
    sizes = np.abs(np.arange(-4, 5))

    def fit(scale):
        return p_value(drawn[np.abs(drawn) <= 4] + 4, np.exp(-sizes / scale))

    assert fit(float(scale)) > 1e-4 > fit(1.1 * scale)


def test_a_sum_gets_laplace_noise_of_scale_one_over_epsilon():
    each = Summand(np.full(20_000, 0.25), sparse.eye_array(20_000, format="csr"))
    sums = mechanisms.BoundedSums(epsilon=0.3).release(chacha_key(1), [each])
    assert (sums * UNIT % 1 == 0).all()
    assert stats.kstest(sums, "laplace", (0.25, 1 / 0.3)).pvalue > 1e-4
    assert stats.kstest(sums, "laplace", (0.25, 1 / 0.33)).pvalue < 1e-4


@given(st.integers(0, 2**32), st.floats(), st.floats())
def test_one_row_moves_the_sums_by_a_unit_at_most(seed, first, second):
    rng = np.random.default_rng(seed)
    weights = np.split(rng.dirichlet(np.ones(6), 5), 2, axis=1)
    values = rng.random(5)

    def sums(value):
        own = np.append(value, values[1:])
        return exact_sums(Summand(own, sparse.csr_array(w)) for w in weights)

    assert np.abs(sums(first) - sums(second)).sum() <= UNIT
    assert np.abs(sums(-1) - sums(2)).sum() > UNIT - 7


@pytest.mark.parametrize("weights", [[0.5, 0.5001], [1.5, -0.5], [np.nan, 0]])
def test_weights_that_would_pass_the_sensitivity_are_refused(weights):
    summands = [Summand(np.ones(1), sparse.csr_array([[w]])) for w in weights]
    with pytest.raises(errors.SettingsError):
        exact_sums(summands)
