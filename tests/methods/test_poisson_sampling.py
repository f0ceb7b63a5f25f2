"""The law of DP-SGD's batches, on which both its epsilon and its rounding bound rely."""

import collections
import itertools
import math

import jax
import numpy as np
import pytest
from helpers import chacha_key
from scipy import stats

from labeldp_jax.methods.dp_sgd import sampling


def samples(rows, rate, count):
    keys = jax.random.split(chacha_key(0), count)
    drawn = jax.jit(jax.vmap(lambda key: sampling.poisson(key, rows, rate)))(keys)
    return [tuple(r[:n]) for r, n in zip(*jax.device_get(drawn), strict=True)]


def test_rows_are_taken_independently_and_come_in_a_uniform_order():
    rows, count = 5, 40_000
    seen = collections.Counter(samples(rows, 0.6, count))
    lists = [p for n in range(rows + 1) for p in itertools.permutations(range(rows), n)]
    assert seen.keys() <= set(lists)

    def p_value(rate):
        law = [
            rate ** len(p) * (1 - rate) ** (rows - len(p)) / math.factorial(len(p))
            for p in lists
        ]
        return stats.chisquare([seen[p] for p in lists], count * np.array(law)).pvalue

    assert p_value(0.6) > 1e-3 > p_value(0.62)


def test_a_sample_that_takes_many_rounds_of_draws_is_whole_and_uniform():
    drawn = np.array(samples(129, 1.0, 2000))
    assert (np.sort(drawn) == np.arange(129)).all()
    for place in (0, 100, 128):
        assert stats.chisquare(np.bincount(drawn[:, place])).pvalue > 1e-3


@pytest.mark.parametrize(
    ("rate", "word", "is_taken"),
    [(0.9 / 2**32, 0, False), (2.9 / 2**32, 1, True), (2.9 / 2**32, 2, False)],
)
def test_the_rate_is_rounded_down(monkeypatch, rate, word, is_taken):
    monkeypatch.setattr(
        jax.random, "bits", lambda _, shape, dtype: jax.numpy.full(shape, word, dtype)
    )
    assert sampling.poisson(jax.random.key(0), 1, rate).size == is_taken
