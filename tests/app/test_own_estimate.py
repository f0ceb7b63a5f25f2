"""What a run says of its own quality is true, or is not said."""

import numpy as np
import pytest
from helpers import hold_releases
from scipy import special
from sklearn import metrics as sk

import labeldp_jax as ldp
from labeldp_jax import metrics
from labeldp_jax.app.plans import held_out
from labeldp_jax.app.run import people
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners import Features
from labeldp_jax.learners.additive import folds
from labeldp_jax.methods import base


def patients(rows, seed, level=-0.5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype(np.float32)
    return x, np.int32(rng.random(rows) < special.expit(1.5 * x[:, 0] + level))


def test_a_default_runs_interval_covers_and_a_third_of_it_would_not():
    test_x, test_y = patients(20_000, 99)
    reaches = []
    for draw in range(25):
        options = {"epsilon": 1, "noise_seed": draw, "model": "sparse-linear"}
        result = ldp.fit(*patients(3000, draw), classes=2, **options)
        true = sk.roc_auc_score(test_y, result.predict_proba(test_x)[:, 1])
        value, low, high = result.report["quality"]["auc"].values()
        reaches.append((true - value) / ((high if true > value else low) - value))
    assert np.sum(np.less(reaches, 1)) >= 22 > np.sum(np.less(reaches, 1 / 3))


def test_under_much_noise_nothing_is_held_out_and_the_run_says_why():
    report = ldp.fit(*patients(1000, 0), classes=2, epsilon=0.1, noise_seed=0).report
    assert report["quality"] is report["validation"] is None
    assert "too few" in report["unscored"]
    assert sum(stage["rows"] for stage in report["chosen"]["stages"]) == 1000


@pytest.mark.parametrize("epsilon", [8, 40])
def test_coin_flips_that_each_person_repeats_get_no_score_and_no_signal(epsilon):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(500, 6)).repeat(5, 0), rng.integers(2, size=500).repeat(5)
    x += 0.01 * rng.normal(size=x.shape)
    grouping = {"group": np.arange(2500) // 5, "max_rows_per_group": 5}
    result = ldp.fit(x, y, classes=2, epsilon=epsilon, noise_seed=0, **grouping)
    auc = result.report["quality"]["auc"]
    assert auc["low"] < 0.5 < auc["high"]
    assert result.predict_proba(rng.normal(size=(1000, 6)))[:, 1].std() < 0.05


def test_held_out_rows_bags_and_folds_take_whole_persons():
    rng = np.random.default_rng(0)
    groups = people.numbered(rng.integers(300, size=1000))
    key, once = ldp.randomness.noise_key(0), lambda _, compute: compute()
    rows, scored = base.hold_out(key, 1000, 0.1, once, groups)
    rows, tuned = base.hold_out(key, 1000, 0.2, once, groups, rows)
    assert 90 < len(scored) <= 100 and 190 < len(tuned) <= 200
    persons = [set(groups[part]) for part in (rows, scored, tuned)]
    assert sum(map(len, persons)) == len(set.union(*persons)) == groups.max() + 1

    points = rng.normal(size=(1000, 2))
    x = Features(points, groups=groups)
    bags = base.cut_into_bags(key, x, np.arange(1000), points, np.full(1000, 8.0))
    owners = groups[bags.argsort(stable=True)]
    for is_trained in folds.Folds(rng, np.bincount(bags), groups=owners).row_weights[
        :, 0
    ]:
        assert set(owners[is_trained == 0]).isdisjoint(owners[is_trained == 1])
        assert 0.6 < is_trained.mean() < 0.9


@pytest.mark.parametrize("method", ["subset", "lp-mst"])
def test_a_few_persons_with_many_rows_get_a_model_and_no_score(method):
    grouping = {"group": np.arange(3000) // 375, "max_rows_per_group": 375}
    options = {"epsilon": 1500, "method": method, "encoder": "whiten", **grouping}
    report = ldp.fit(*patients(3000, 0), classes=2, **options).report
    assert report["quality"] is None and "too few" in report["unscored"]


def test_a_release_of_numbers_gets_the_intervals_of_its_cap():
    predictions = np.linspace(0, 1, 4000)
    y = np.random.default_rng(0).uniform(size=4000)
    moments = np.column_stack([y, y**2, 0 * y])
    alone, capped = (
        metrics.Numbers(predictions, 0, 1).of_moments(
            moments, people.at_the_cap(4000, cap)
        )["rmse"]
        for cap in (None, 4)
    )
    assert capped["high"] - capped["low"] == pytest.approx(
        2 * (alone["high"] - alone["low"]), rel=0.01
    )


def test_the_numbers_of_persons_forget_their_ids():
    for ids in ([7, 3, 7, 9], [1, 8, 1, 0]):
        assert people.numbered(np.array(ids)).tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 4},
        {"epsilon": 4, "encoder": "whiten"},
        {"epsilon": 4, "method": "alibi", "epochs": 2},
        {"epsilon": 8, "range": (0, 1), "classes": None, "mechanism": "laplace"},
    ],
    ids=str,
)
def test_the_noisy_labels_that_score_a_model_do_not_change_it(monkeypatch, options):
    x, y = patients(1000, 0)
    options = {"classes": 2, "noise_seed": 0} | options
    scored, scored_on = [], held_out.HeldOut.scored_on

    def watch(self, outcome, context, rows, *others):
        scored.append(rows)
        return scored_on(self, outcome, context, rows, *others)

    monkeypatch.setattr(held_out.HeldOut, "scored_on", watch)
    drawn = hold_releases(monkeypatch)
    first = ldp.fit(x, y, **options)
    drawn["release"] = drawn["release"].copy()
    drawn["release"][scored[0]] = drawn["release"][scored[0][0]]
    second = ldp.fit(x, y, **options)
    assert len(scored[0]) == 100
    assert first.report["quality"] != second.report["quality"]
    predict = "predict_proba" if options["classes"] else "predict"
    np.testing.assert_array_equal(
        getattr(first, predict)(x), getattr(second, predict)(x)
    )


@pytest.mark.parametrize("method", ["staged-counts", "lp-mst", "cluster-prior"])
def test_the_rows_that_score_a_model_are_in_no_other_release(monkeypatch, method):
    read, release = {}, RunLabels._release

    def watch(self, name, mechanism, rows, *others):
        read[name] = set(rows)
        return release(self, name, mechanism, rows, *others)

    monkeypatch.setattr(RunLabels, "_release", watch)
    result = ldp.fit(
        *patients(1000, 0), classes=2, epsilon=2, method=method, noise_seed=0
    )
    scored = read.pop("scores")
    assert len(scored) == result.report["quality"]["rows"] == 100
    assert set.union(*read.values()) == set(range(1000)) - scored


def test_a_rare_event_gets_average_precision_and_a_threshold():
    x, y = patients(40_000, 0, level=-4)
    result = ldp.fit(x, y, classes=2, epsilon=2, noise_seed=0, model="sparse-linear")
    quality, (test_x, test_y) = result.report["quality"], patients(100_000, 1, level=-4)
    scores = result.predict_proba(test_x)[:, 1]
    truth = {
        "average_precision": sk.average_precision_score(test_y, scores),
        "precision": sk.precision_score(test_y, scores >= quality["threshold"]),
        "recall": sk.recall_score(test_y, scores >= quality["threshold"]),
    }
    for name, figure in truth.items():
        assert 0 < quality[name]["low"] < figure < quality[name]["high"] < 0.7
    assert any("recall" in line for line in metrics.in_words(quality, is_brief=True))


def test_evaluate_takes_a_threshold_and_widens_its_intervals_for_groups():
    x, y = patients(4000, 0)
    options = {"y": y, "classes": 2, "epsilon": 1e6, "threshold": 0.5}
    alone = ldp.evaluate(x[:, 0], **options).measure("precision")
    assert alone.value == pytest.approx(sk.precision_score(y, x[:, 0] >= 0.5), abs=1e-5)
    grouping = {"group": np.arange(4000) // 4, "max_rows_per_group": 4}
    grouped = ldp.evaluate(x[:, 0], **options, **grouping).measure("precision")
    assert grouped.high - grouped.low == pytest.approx(
        2 * (alone.high - alone.low), rel=0.02
    )
    with pytest.raises(ldp.errors.SettingsError, match="threshold is for two classes"):
        ldp.evaluate(x[:, 0], y=y, range=(0, 1), epsilon=1, threshold=0.5)


def test_an_evaluation_that_is_all_noise_says_so_and_still_plots(tmp_path):
    x, y = patients(100, 0)
    scores = special.expit(x[:, 0])
    found = ldp.evaluate(
        scores, y=y, classes=2, epsilon=0.01, noise_seed=0, out=tmp_path / "a"
    )
    assert found.measure("auc") == (None, None, None)
    assert "AUC is lost in the noise" in str(found) and "constant" not in str(found)
    assert (tmp_path / "a/evaluation.png").exists()
