"""Labels that are numbers, through `fit`, the commands and the regressor."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics

import labeldp_jax as ldp
from labeldp_jax import cli, errors
from labeldp_jax.app.run import labels
from labeldp_jax.data.label_readers import NumberReader
from labeldp_jax.labels import families
from labeldp_jax.learners import likelihoods

RANGE = (-20, 100)
SPEND = {"y": "spend", "range": RANGE, "noise_seed": 0}


def shoppers(rows=3000, seed=0):
    """The best R^2 is 0.9."""
    rng = np.random.default_rng(seed)
    age, other = rng.uniform(size=(2, rows)).round(4)
    town = rng.choice(["Ulm", "Bonn"], rows)
    spend = 60 * age + 20 * (town == "Ulm") + rng.normal(0, 6.6, rows)
    return pd.DataFrame({"age": age, "other": other, "town": town, "spend": spend})


TEST = shoppers(2000, 1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ldp, "setup", lambda: None)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({}, 0.82),
        ({"epsilon": 0.2}, 0.4),
        ({"epsilon": 5}, 0.85),
        ({"range": (0, 100), "loss": "poisson"}, 0.75),
        ({"model": "linear", "encoder": "whiten"}, 0.82),
        ({"model": "mlp", "epochs": 8}, 0.6),
        ({"method": "rr-on-bins", "epsilon": 2}, 0.6),
        ({"mechanism": "laplace", "epsilon": 3, "encoder": "whiten"}, 0.8),
        ({"method": "none", "epsilon": None, "model": "linear"}, 0.88),
        (
            {
                "method": "dp-sgd",
                "protect": "label",
                "delta": 1e-5,
                "encoder": "whiten",
            },
            0.8,
        ),
    ],
    ids=str,
)
def test_every_method_learns_a_number(options, least):
    options = SPEND | {"epsilon": 1} | options
    result = ldp.fit(shoppers(), test=TEST, out="run", **options)
    assert result.guarantee.epsilon == options["epsilon"]
    found, truth = ldp.load("run").predict(TEST), TEST.spend.clip(*options["range"])
    report = result.report
    assert least < report["test_r2"] == pytest.approx(metrics.r2_score(truth, found))
    assert report["test_mae"] == pytest.approx(np.abs(found - truth).mean())
    assert report["test_rmse"] == pytest.approx(np.square(found - truth).mean() ** 0.5)
    applied = jax.jit(result.apply)(result.params, result.features(TEST[:5]))
    assert applied == pytest.approx(found[:5], abs=0.01)


@pytest.mark.parametrize("loss", families.FAMILIES)
def test_bands_do_not_bias_a_label_that_is_mostly_zero(loss):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(40_000, 2))
    y = (rng.random(len(x)) < 0.2 * x[:, 0]) * rng.uniform(0, 100, len(x))
    result = ldp.fit(
        x, y, range=(0, 100), loss=loss, epsilon=1, noise_seed=0, method="staged-sums"
    )
    assert result.report["chosen"]["stages"][-1]["band"] < 20
    found = result.predict(x)
    # The level is set by a sum with Laplace noise, which gets a fiftieth of the epsilon.
    deviation = 2**0.5 * 100 * 50 / len(y)
    assert found.mean() == pytest.approx(y.mean(), abs=3 * deviation)
    # The true slope is 10. A band of width w leaves about w / 5 of it, if not undone.
    assert np.polyfit(x[:, 0], found, 1)[0] == pytest.approx(10, rel=0.5)


def test_each_row_pays_its_epsilon_and_no_more(monkeypatch):
    runs, init = [], labels.RunLabels.__init__
    monkeypatch.setattr(
        labels.RunLabels, "__init__", lambda *a: (runs.append(a[0]), init(*a))[1]
    )
    group = {"group": np.arange(3000) // 2, "max_rows_per_group": 2}
    for options, each in (({}, 2), ({"method": "rr-on-bins"}, 2), (group, 1)):
        ldp.fit(shoppers(), **SPEND, epsilon=2, **options)
        for cost in runs[-1]._accounts:
            paid = sum(event.epsilon * count for event, count in cost.charges)
            assert each * (1 - 1e-9) < paid <= each


def test_a_resume_of_all_stages_draws_nothing():
    options = SPEND | {"noise_seed": None, "epsilon": 1, "private_dir": "private"}
    book = {"ledger": "ledger", "budget": 1.5}
    first, again = (ldp.fit(shoppers(), **options, **book) for _ in range(2))
    assert len(first.report["chosen"]["stages"]) == 3
    assert (first.predict(TEST) == again.predict(TEST)).all()
    assert again.report["ledger"]["spent"]["epsilon"] == 1
    with pytest.raises(errors.LabelDPError, match="range"):
        ldp.fit(shoppers(), **options | {"range": (-20, 101)})


@pytest.mark.parametrize("kind", [likelihoods.Sums, likelihoods.LaplaceSums])
def test_the_slopes_of_sums_are_those_of_their_loss(kind):
    rng = np.random.default_rng(0)
    spread = families.Spread(np.array([1, 3, 2]), 0.05, np.array([0.1, 2.0, 0.0001]))
    outputs, step = rng.normal(size=(2, 1, 1, 6))
    for name in ["squared", "poisson"][: 1 + (kind is likelihoods.Sums)]:
        evidence = kind(families.FAMILIES[name], np.array([-0.4, 2.5, 1.0]), spread)
        above, below = (
            evidence(outputs + s * step).losses.sum() for s in (1e-6, -1e-6)
        )
        slope = (evidence(outputs).gradients * step).sum()
        assert (above - below) / 2e-6 == pytest.approx(slope, rel=1e-4)


def test_a_given_prior_is_free_and_its_grid_is_the_range():
    rule = ldp.mechanisms.RROnBins(
        epsilon=2, grid=[-20, 30, 50, 100], prior=[1, 3, 3, 1]
    )
    result = ldp.fit(shoppers(), **SPEND, mechanism=rule, test=TEST)
    assert result.guarantee.epsilon == 2 and result.report["test_r2"] > 0.4
    with pytest.raises(errors.SettingsError, match="begin and end"):
        ldp.fit(shoppers(), **SPEND | {"range": (0, 100)}, mechanism=rule)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"range": None}, "--range"),
        ({"range": (5, 5)}, "lower first"),
        ({"classes": 2}, "not classes"),
        ({"loss": "poisson"}, "from 0"),
        ({"method": "pate"}, "does not learn numbers; use auto, staged-sums"),
        ({"y": "town"}, "row 1 is no number"),
        ({"y": shoppers(50).spend.to_numpy()}, "gives the labels away"),
    ],
)
def test_bad_input_spends_nothing(options, message):
    with pytest.raises(errors.LabelDPError, match=message):
        ldp.fit(shoppers(50), **SPEND | options, epsilon=1, ledger="l", budget=1)
    assert not Path("l").exists()


def run(capsys, line):
    assert cli.main(line.split()) == 0
    return capsys.readouterr().out


def test_the_commands(capsys):
    shoppers().to_csv("train.csv", index=False, sep=";", decimal=",")
    TEST.assign(id=range(len(TEST))).to_csv(
        "test.csv", index=False, sep=";", decimal=","
    )
    common = "--label spend --noise-seed 0 --epsilon 1"
    said = run(capsys, f"train --data train.csv --range -20,100 {common} --out run")
    assert "RMSE" in said and "held-out" in said
    for _ in range(2):
        run(capsys, "predict run --data test.csv --id id --out found.csv")
    found = pd.read_csv("found.csv")
    assert [*found] == ["prediction", "id"]
    r2 = json.loads(run(capsys, f"evaluate run --data test.csv {common} --json"))["r2"]
    assert 0.5 < r2["low"] < metrics.r2_score(TEST.spend, found.prediction) < r2["high"]


@pytest.mark.parametrize("mechanism", [None, "laplace"])
def test_a_partner_uses_the_release_as_it_is(mechanism):
    table = shoppers(20_000)
    options = {"label": "spend", "range": RANGE, "epsilon": 3, "noise_seed": 0}
    release = ldp.randomize(table, mechanism=mechanism, out="out.csv", **options)
    theirs = pd.read_csv("out.csv")
    assert theirs.spend.min() < RANGE[0]
    even = pd.DataFrame({"spend": np.linspace(*RANGE, 20_000)})
    noise = (
        ldp.randomize(even, mechanism=mechanism, **options)
        .table.to_pandas()
        .spend.var()
    )
    noise -= even.spend.var()
    assert noise**0.5 == pytest.approx(release.manifest.noise_stddev, rel=0.05)
    plain = linear_model.LinearRegression().fit(theirs[["age"]], theirs.spend)
    assert (plain.coef_[0], plain.intercept_) == pytest.approx((60, 10), abs=3)

    theirs[:8000].to_csv("part.csv", index=False, sep=";", decimal=",")
    result = ldp.fit("part.csv", manifest="out.csv.manifest.json", test=theirs[8000:])
    assert result.guarantee == release.guarantee
    true_r2 = metrics.r2_score(TEST.spend, result.predict(TEST))
    tested = result.report["test_quality"]
    assert tested["basis"] == "randomized test" and true_r2 > 0.8
    assert tested["r2"]["low"] < true_r2 < tested["r2"]["high"]
    scored = ldp.evaluate(result, theirs[8000:], manifest=release.manifest)
    assert scored.measure("r2").value == pytest.approx(tested["r2"]["value"])
    for changed in (table, theirs.assign(spend=theirs.spend.to_numpy()[::-1])):
        with pytest.raises(errors.DataError, match="rue labels need --epsilon"):
            ldp.fit(changed, manifest=release.manifest)


def test_a_row_with_an_id_keeps_its_noisy_number():
    table = shoppers(200).assign(id=[f"r{n}" for n in range(200)])
    options = {"label": "spend", "epsilon": 1, "id": "id", "ledger": "l", "budget": 1}
    first = ldp.randomize(table[:150], range=RANGE, **options).table.to_pandas()
    later = ldp.randomize(table, range=RANGE, **options)
    assert later.reused == len(first.merge(later.table.to_pandas())) == 150
    with pytest.raises(errors.LabelDPError):
        ldp.randomize(table, range=(0, 100), **options)


@pytest.mark.parametrize("estimator", [None, linear_model.Ridge()])
def test_the_regressor(estimator):
    x, y = shoppers()[["age", "other"]], shoppers().spend
    model = ldp.LabelDPRegressor(RANGE, epsilon=3, estimator=estimator, noise_seed=0)
    model = pickle.loads(pickle.dumps(model.fit(x, y)))
    assert model.score(TEST[[*x]], TEST.spend) > 0.6 and model.guarantee_.epsilon == 3
    with pytest.raises(errors.SettingsError, match="range is public"):
        ldp.LabelDPRegressor(epsilon=1).fit(x, y)


def test_compare_takes_a_range_and_ones_own_method():
    x, test = (table[["age"]].to_numpy() for table in (shoppers(), TEST))
    own = {"train": linear_model.LinearRegression().fit}
    found = ldp.compare(
        x,
        shoppers().spend,
        range=RANGE,
        test=(test, TEST.spend),
        methods={"auto": {"noise_seed": 0}, "own": own},
        epsilons=[1],
        draws=1,
    ).scores()
    best = 300 / (300 + 100 + 6.6**2)
    assert found["own"][1][0] == pytest.approx(best, abs=0.03)
    assert found["auto"][1][0] == pytest.approx(best, abs=0.06)


@pytest.mark.parametrize("mechanism", ["unbiased", "laplace"])
def test_true_ratings_do_not_pass_for_their_release(mechanism):
    stars = np.random.default_rng(0).choice([1, 3, 5], 500)
    options = {"label": "stars", "range": (1, 5), "epsilon": 0.5, "noise_seed": 0}
    release = ldp.randomize({"stars": stars}, mechanism=mechanism, **options)
    model = ldp.LabelDPRegressor(
        estimator=linear_model.Ridge(), manifest=release.manifest
    )
    with pytest.raises(errors.DataError, match="rue labels need --epsilon"):
        model.fit(np.ones((500, 1)), stars)


@pytest.mark.parametrize(
    "convert",
    [jax.numpy.asarray, jax.numpy.bfloat16, np.longdouble, lambda y: y.astype(">f4")],
)
def test_any_array_of_floats_is_labels(convert):
    encoded = NumberReader(0, 4).encode(convert(np.array([1.0, 2.0, 9.0])))
    assert encoded.tolist() == [0.25, 0.5, 1]


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.PrivacyWarning")
@pytest.mark.parametrize("epsilon", [1e-9, 1e-5])
def test_a_release_without_information_gives_a_constant(epsilon):
    x = np.random.default_rng(0).uniform(size=500)
    table = {"a": x, "y": 6 * x + np.random.default_rng(1).normal(size=500)}
    result = ldp.fit(table, range=(0, 6), epsilon=epsilon, noise_seed=0)
    predicted = result.predict(table)
    assert np.ptp(predicted) < 1e-3 and 0 <= predicted[0] <= 6
