"""The defences in experiments/leakage/baselines."""

import jax
import numpy as np
import pytest
from helpers import blobs

from experiments.leakage.baselines import advreg, dfkd, plain, selena

SETUP, KEY = plain.Setup((32,), 200, 20, 0.02, classes=3), jax.random.key(0)
X, Y = blobs(120, columns=30)
X = np.tanh(X / 4)
NOISE = np.random.default_rng(0).normal(size=(120, 30)).astype(np.float32)


def confidence(variables, x, y):
    return float(SETUP.predictor(variables)(x)[np.arange(len(y)), y].mean())


@pytest.mark.slow
def test_selena_labels_a_row_without_its_own_label_and_still_learns():
    changed = np.r_[(Y[0] + 1) % 3, Y[1:]]
    before, after = (selena.soft_labels(SETUP, KEY, X, y, 5, 2) for y in (Y, changed))
    assert before[0].tobytes() == after[0].tobytes() and not np.allclose(
        before, after, atol=1e-4
    )
    assert confidence(selena.selena(SETUP, KEY, X, Y, 5, 2), X, Y) > 0.9


@pytest.mark.slow
def test_advreg_narrows_the_gap_between_members_and_others():
    def gap(strength):
        variables = advreg.advreg(
            SETUP, KEY, NOISE[:60], Y[:60], (NOISE[60:], Y[60:]), strength, 4, 3
        )
        return confidence(variables, NOISE[:60], Y[:60]) - confidence(
            variables, NOISE[60:], Y[60:]
        )

    assert gap(0.0) > 0.5 and gap(3.0) < 0.7 * gap(0.0)


@pytest.mark.slow
def test_dfkd_learns_from_the_teachers_weights_alone():
    assert confidence(dfkd.dfkd(SETUP, KEY, X, Y, 24, 2), X, Y) > 0.9
