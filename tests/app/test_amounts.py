"""Numbers that are mostly zero or low in their range, and rows with weights and exposures."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import chacha_key, p_value
from scipy import stats
from sklearn import linear_model, metrics

import labeldp_jax as ldp
from labeldp_jax import cli, errors, mechanisms
from labeldp_jax.labels import NumberSpace
from labeldp_jax.mechanisms.counts import MIN_EPSILON
from labeldp_jax.methods import banded_sums

CLAIMS = {"y": "claims", "range": (0, 4), "noise_seed": 0}


def policies(rows, seed=0, rate=0.15):
    """A policy has `rate` claims a year on average, and more as its risk rises."""
    rng = np.random.default_rng(seed)
    risk, other = rng.uniform(size=(2, rows)).round(4)
    years = rng.uniform(0.05, 1, rows).round(3)
    claims = rng.poisson(2 * rate * risk * years).clip(0, 4)
    return pd.DataFrame(
        {"risk": risk, "other": other, "years": years, "claims": claims}
    )


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ldp, "setup", lambda: None)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_auto_takes_two_parts_for_a_label_that_is_mostly_zero(loss):
    table = policies(40_000)
    result = ldp.fit(table, epsilon=1, loss=loss, out="run", **CLAIMS)
    assert result.report["chosen"]["method"] == "two-part"
    assert result.guarantee.epsilon == 1
    found = ldp.load("run").predict(table)
    assert found.mean() == pytest.approx(table.claims.mean(), rel=0.04)
    assert metrics.r2_score(0.3 * table.risk * table.years, found) > 0.8
    applied = jax.jit(result.apply)(result.params, result.features(table[:5]))
    assert applied == pytest.approx(found[:5], rel=1e-3)


@pytest.mark.parametrize("options", [{"method": "none"}, {"epsilon": 8}], ids=str)
def test_clipping_the_predictions_at_zero_does_not_raise_their_mean(options):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(10_000, 3))
    y = 4.0 * (x.prod(1) > 0.5)
    options = options | {"model": "sparse-linear", "validation_fraction": 0}
    result = ldp.fit(x, y, range=(0, 4), noise_seed=0, **options)
    assert result.predict(x).mean() == pytest.approx(y.mean(), rel=0.04)


def test_auto_keeps_to_sums_for_a_label_that_is_often_above_zero():
    result = ldp.fit(policies(4000, rate=2), epsilon=1, **CLAIMS)
    assert result.report["chosen"]["method"] == "staged-sums"


@pytest.mark.parametrize("share", [0.02, 1.0])
def test_each_row_pays_epsilon_whatever_the_total_takes(share):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(5000, 2))
    labels = ldp.PrivateLabels(7.0 * (rng.random(5000) < share), chacha_key(0))
    key, learner = jax.random.key(0), ldp.learners.trees()
    ldp.methods.two_part(key, labels, x, learner, epsilon=2, range=(0, 7))
    assert ("total-2" in labels.releases) == (share < 1)
    assert 2 - 1e-9 < labels.guarantee().epsilon <= 2


def test_a_release_of_numbers_above_a_value_has_the_law_of_two_classes():
    labels = ldp.PrivateLabels(np.tile([3.0, 3.001], 20_000), chacha_key(0))
    rr = mechanisms.RandomizedResponse(epsilon=1, num_classes=2)
    is_kept = np.int32(labels.release("a", rr, above=3) == np.tile([0, 1], 20_000))
    assert p_value(is_kept, [1, np.exp(1)]) > 1e-3 > p_value(is_kept, [1, np.exp(1.1)])
    assert labels.guarantee().epsilon == 1
    with pytest.raises(errors.SettingsError, match="one number"):
        labels.release("b", rr, above=np.zeros(40_000))


def test_a_weighted_total_has_the_noise_of_its_largest_weight():
    weights, y, rows = (
        np.array([1.0, 5.0, 2.0]),
        np.array([0.5, 1.0, 0.0]),
        np.arange(3),
    )
    noise = mechanisms.BoundedSums(epsilon=2)

    def total(seed):
        release = banded_sums.ReleaseSums(
            ldp.PrivateLabels(y, chacha_key(seed)), NumberSpace(0, 1)
        )
        return banded_sums.release_total(release, "total", noise, rows, weights).value

    totals = [*map(total, range(600))]
    right, halved = (
        stats.kstest(totals, stats.laplace(5.5, s).cdf).pvalue for s in (2.5, 1.25)
    )
    assert right > 1e-3 > halved


@pytest.mark.parametrize(
    "options", [{}, {"model": "mlp"}, {"model": "mlp", "loss": "poisson"}]
)
def test_labels_that_are_low_in_their_range_get_their_mean(options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 1))
    means = np.exp(0.5 * x[:, 0])
    options = options | ({"epochs": 5} if options else {})
    ldp.fit(x, rng.poisson(means), range=(0, 100), method="none", out="run", **options)
    found = ldp.load("run").predict(x)
    assert found.mean() == pytest.approx(means.mean(), rel=0.15)
    assert metrics.r2_score(means, found) > 0.7


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_dp_sgd_reaches_a_mean_near_the_end_of_the_range(loss):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3000, 1)), rng.poisson(3, 3000)
    options = {"method": "dp-sgd", "epsilon": 8, "delta": 1e-5, "noise_seed": 0}
    result = ldp.fit(x, y, range=(0, 100), loss=loss, **options)
    assert result.predict(x).mean() == pytest.approx(y.mean(), rel=0.25)


def test_none_trains_the_model_of_auto():
    table = policies(500)
    exact, noisy = (
        ldp.fit(table, **CLAIMS, **o) for o in ({"method": "none"}, {"epsilon": 8})
    )
    assert exact.report["chosen"]["model"] == noisy.report["chosen"]["model"]


@pytest.mark.parametrize(
    ("rate", "epsilon", "method"),
    [(0.15, 1, "two-part"), (1, 1, "staged-sums"), (1, 6, "unbiased")],
)
def test_exposure_multiplies_the_prediction(rate, epsilon, method):
    table = policies(20_000, rate=rate)
    table["years"] *= 365
    options = {
        "exposure": "years",
        "test": policies(1000, 1).eval("years = 365 * years"),
    }
    report = ldp.fit(table, epsilon=epsilon, out="run", **options, **CLAIMS).report
    assert report["chosen"]["method"] == method and "years" not in report["columns"]
    result = ldp.load("run")
    found = result.predict(table)
    deviation = 2**0.5 * 4 / 0.1 / len(table)  # Of a total at an epsilon of 0.1.
    assert found.mean() == pytest.approx(
        table.claims.mean(), rel=0.06, abs=3 * deviation
    )
    assert metrics.r2_score(2 * rate * table.risk * table.years / 365, found) > 0.8
    assert result.predict(table, exposure=table.years / 4) == pytest.approx(
        found / 4, rel=1e-4
    )
    applied = result.apply(
        result.params, result.features(table[:5]), exposure=table.years[:5].values
    )
    assert applied == pytest.approx(found[:5], rel=1e-3)
    test = options["test"]
    rmse = metrics.root_mean_squared_error(test.claims, result.predict(test))
    assert report["test_rmse"] == pytest.approx(rmse, rel=1e-4)
    scored = ldp.evaluate(result, test, "claims", epsilon=1e6)
    assert scored.measure("rmse").value == pytest.approx(rmse, rel=1e-3)
    assert "The exposure of each row, from `years`" in result.statement


def test_the_commands_take_both_columns():
    table = policies(3000, rate=1).eval("weight = 1 + other")
    table.to_csv("policies.csv", index=False)
    flags = "--data policies.csv --label claims --range 0,4 --epsilon 2 --out run"
    assert not cli.main(
        ["train", *flags.split(), "--exposure", "years", "--weight", "weight"]
    )
    table.assign(years=0).to_csv("ended.csv", index=False)
    assert not cli.main(["predict", "run", "--data", "ended.csv", "--out", "found.csv"])
    assert pd.read_csv("found.csv").prediction.max() < 1e-6


def survey(rows=8000):
    """A fifth of the rows weigh 16, and say yes 80% of the time where the others do 20%."""
    rng = np.random.default_rng(0)
    weights = np.where(rng.random(rows) < 0.2, 16.0, 1.0)
    y = np.int32(rng.random(rows) < np.where(weights > 1, 0.8, 0.2))
    return rng.normal(size=(rows, 2)), y, weights


@pytest.mark.parametrize(
    "model",
    [
        ldp.LabelDPClassifier(2, epsilon=1, noise_seed=0),
        ldp.LabelDPClassifier(2, epsilon=4, noise_seed=0),
        ldp.LabelDPClassifier(
            2, epsilon=2, noise_seed=0, estimator=linear_model.LogisticRegression()
        ),
        ldp.LabelDPRegressor((0, 1), epsilon=2, noise_seed=0),
        ldp.LabelDPRegressor((0, 1), epsilon=2, noise_seed=0, method="two-part"),
        ldp.LabelDPRegressor(
            (0, 1), epsilon=2, noise_seed=0, estimator=linear_model.Ridge()
        ),
    ],
    ids=range(6),
)
def test_a_model_predicts_the_weighted_mean(model):
    x, y, weights = survey()
    model.fit(x, y, sample_weight=weights)
    found = (
        model.predict_proba(x)[:, 1] if hasattr(model, "classes_") else model.predict(x)
    )
    assert found.mean() == pytest.approx(np.average(y, weights=weights), abs=0.06)
    assert found.mean() > y.mean() + 0.25


@pytest.mark.parametrize("estimator", [None, linear_model.LogisticRegression()])
def test_weights_that_follow_the_labels_are_refused(estimator):
    x, y, _ = survey()
    model = ldp.LabelDPClassifier(2, epsilon=1, estimator=estimator)
    for factor in (1, np.random.default_rng(0).uniform(0.8, 1.2, len(y))):
        with pytest.raises(errors.DataError, match="'weight' gives the labels away"):
            model.fit(x, y, sample_weight=factor * np.where(y, 1.56, 0.74))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "claims"}, "label cannot be the weight"),
        ({"weight": np.ones(3)}, "a number for each of 200 rows"),
        ({"weight": np.zeros(200)}, "Every weight is zero"),
        ({"weight": np.r_[1, np.nan, np.ones(198)]}, "weight in row 2 is empty"),
        ({"exposure": np.r_[-1, np.ones(199)]}, "exposure in row 1 is .* below 0"),
        ({"weight": ["1"] * 199 + ["one"]}, "weight in row 200 is no number"),
        ({"exposure": "years", "loss": "squared"}, "under the loss poisson"),
        (
            {"exposure": "years", "range": None, "classes": 5},
            "for numbers with a range from 0",
        ),
        ({"weight": "years", "model": "mlp"}, "Only the models of tables"),
        (
            {"weight": "years", "method": "dp-sgd", "protect": "label"},
            "takes no weight",
        ),
    ],
)
def test_bad_weights_and_exposures_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ldp.fit(policies(200), epsilon=1, **CLAIMS | options)


def test_an_epsilon_too_small_for_two_parts_is_refused_before_the_ledger_is_charged():
    options = {"method": "two-part", "ledger": "ledger.json", "budget": 1}
    with pytest.raises(errors.SettingsError, match="epsilon"):
        ldp.fit(policies(200), epsilon=MIN_EPSILON, **options, **CLAIMS)
    assert not Path("ledger.json").exists()


def test_the_regressor_predicts_for_an_array_of_exposures():
    table = policies(500, rate=1)
    x, years = table[["risk"]], table.years.to_numpy()
    model = ldp.LabelDPRegressor((0, 4), epsilon=4, options={"exposure": years})
    model.fit(x, table.claims)
    assert model.predict(x, years / 2) == pytest.approx(
        model.predict(x, years) / 2, rel=1e-4
    )


def test_a_resume_with_other_weights_is_refused():
    options = {"epsilon": 1, "private_dir": "private", **CLAIMS}
    ldp.fit(policies(200), weight=np.ones(200), **options)
    with pytest.raises(errors.StorageError, match="other weight"):
        ldp.fit(policies(200), weight=np.arange(200), **options)
