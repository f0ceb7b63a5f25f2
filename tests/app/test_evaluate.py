import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import linear_model, metrics

import labeldp_jax as ldp
from labeldp_jax import cli, errors
from labeldp_jax.app import reporting
from labeldp_jax.app.run import statement

CLASSES = ["no", "yes"]
ILL = {"y": "ill", "classes": CLASSES}


def patients(rows=4000, seed=0):
    rng = np.random.default_rng(seed)
    age, weight = rng.normal(size=(2, rows)).round(5)
    risk = special.expit(2 * age - 1.5)
    ill = np.where(rng.random(rows) < risk, "yes", "no")
    return pd.DataFrame({"age": age, "weight": weight, "risk": risk, "ill": ill})


def auc(table, scores):
    return metrics.roc_auc_score(table.ill == "yes", scores)


def covers(estimate, figure, width=math.inf):
    _, low, high = estimate.values() if isinstance(estimate, dict) else estimate
    return low <= figure <= high < low + width


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ldp, "setup", lambda: None)


@pytest.fixture(scope="module")
def model():
    return ldp.fit(patients(seed=1), **ILL, epsilon=1, ignore="risk", noise_seed=0)


def test_the_command_scores_a_run_and_a_column_under_one_charge(model, capsys):
    model.save("run")
    (table := patients()).to_csv("test.csv", index=False)
    flags = "--data test.csv --label ill --epsilon 1 --ledger l.json --noise-seed 0"
    more = "--budget 1.5 --scores weight --out found --json"
    assert cli.main(f"evaluate run {flags} {more}".split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads(Path("found/evaluation.json").read_text())
    assert (report["guarantee"]["epsilon"], report["ledger"]["spent"]["epsilon"]) == (
        1,
        1,
    )
    assert covers(report["auc"], auc(table, model.predict_proba(table)[:, 1]), 0.05)
    assert covers(report["models"][1]["auc"], auc(table, table.weight), 0.08)
    assert "log_loss" not in report["models"][1]  # Its scores are no probabilities.
    assert "epsilon 1 of 1.5" in Path("found/privacy-statement.md").read_text()
    assert cli.main(f"evaluate run {flags}".split()) == 2
    assert "past its budget" in capsys.readouterr().err


def test_every_form_of_a_model_gives_the_same_figures():
    table = patients(1000)
    x = table[["age"]]
    theirs = linear_model.LogisticRegression().fit(x, patients(1000).ill)
    chances = theirs.predict_proba(x)
    table = table.assign(no=chances[:, 0], yes=chances[:, 1])
    options = {"classes": CLASSES, "epsilon": 1, "noise_seed": 0}
    found = [
        ldp.evaluate(theirs, x, table.ill, **options),
        ldp.evaluate(chances, y=table.ill, **options),
        ldp.evaluate([*chances[:, 1]], y=table.ill, **options),
        ldp.evaluate("yes", table, "ill", **options),
        ldp.evaluate({"a": ("no", "yes")}, table, "ill", **options),
    ]
    for other in found:
        assert other.measure("log_loss") == pytest.approx(found[0].measure("log_loss"))
    turned = ldp.evaluate(theirs, x, table.ill, classes=CLASSES[::-1], epsilon=1e6)
    assert turned.measure("auc").value == pytest.approx(auc(table, table.yes), abs=1e-4)


def noise_in_rate(scores, **options):
    y = np.arange(len(scores[0])) % 2
    rates = [
        ldp.evaluate(scores, y=y, classes=2, epsilon=1, noise_seed=seed, **options)
        .measure("rate")
        .value
        for seed in range(150)
    ]
    return np.std(rates) * len(y)


def test_models_and_a_persons_rows_divide_the_epsilon():
    """Scores that are no probabilities, in one bin, leave two sums of variance 2 / epsilon^2."""
    scores = np.arange(150.0)
    assert noise_in_rate([scores]) == pytest.approx(2, rel=0.25)
    assert noise_in_rate([scores, scores]) == pytest.approx(4, rel=0.25)
    grouping = {"group": np.arange(150) // 3, "max_rows_per_group": 3}
    assert noise_in_rate([scores], **grouping) == pytest.approx(6, rel=0.25)


def test_a_persons_further_rows_are_left_out():
    table = patients(900).assign(person=np.arange(900) // 3)
    found = ldp.evaluate(
        "risk", table, **ILL, epsilon=1, group="person", max_rows_per_group=1
    )
    assert (found.report["rows"], found.guarantee.protects) == (300, "user-labels")
    assert found.guarantee.secret_noise


def test_numbers_are_read_cell_by_cell_and_clipped():
    Path("a.csv").write_text("guess;label\n1,5;1,5\n2,5;2.5\n4;1000\n")
    found = ldp.evaluate("guess", "a.csv", range=(0, 7), epsilon=1e9)
    assert found.measure("rmse").value == pytest.approx(3**0.5, abs=1e-3)
    Path("a.csv").write_text("guess;label\n1,5;1,5\n2,5;2.500\n")
    with pytest.raises(errors.DataError, match="row 2 can be read as two"):
        ldp.evaluate("guess", "a.csv", range=(0, 7), epsilon=1)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ("risk", {"epsilon": None}, "spends an epsilon"),
        ("ill", {}, "reads the label"),
        ("gaps", {}, "no usable score for 1 "),
        ("lost", {}, "no column 'lost'"),
        (("risk", "risk"), {}, "do not add up"),
        (["risk", "risk"], {}, "one name"),
        (np.ones(3), {}, "3 scores for 50 labels"),
        ("risk", {"classes": None}, "class set is public"),
        ("risk", {"classes": [*CLASSES, "maybe"]}, "each of the 3 classes"),
        ("risk", {"range": (0, 1)}, "not classes"),
        ("risk", {"range": (1, 0), "classes": None}, "the lower first"),
        ("risk", {"out": "."}, "holds evaluation.png"),
    ],
)
def test_bad_input_spends_nothing(models, options, message):
    Path("evaluation.png").write_text("mine")
    table = patients(50).assign(gaps=[None, *range(49)])
    usual = {**ILL, "epsilon": 1, "ledger": "l.json", "budget": 1}
    with pytest.raises(errors.LabelDPError, match=message):
        ldp.evaluate(models, table, **usual | options)
    assert not Path("l.json").exists()


@pytest.mark.parametrize("epsilon", [1e-6, 1, 1e300])
@pytest.mark.parametrize("scores", [[0.5], [0.0, 0.0, 1.0], [7.0] * 300])
@pytest.mark.parametrize("space", [{"classes": 2}, {"range": (0, 1)}])
def test_what_was_paid_for_is_delivered_however_odd_the_rows(epsilon, scores, space):
    y = np.zeros(len(scores), int)
    found = ldp.evaluate(scores, y=y, **space, epsilon=epsilon, noise_seed=0)
    json.dumps(found.report, allow_nan=False)
    assert "lost in the noise" in str(found) and found.plot().axes


@pytest.mark.parametrize("mechanism", ldp.mechanisms.PURE)
def test_a_release_is_corrected_for_and_costs_nothing(model, mechanism):
    table = patients(20_000)
    truth = auc(table, model.predict_proba(table)[:, 1])
    options = {"label": "ill", "epsilon": 1.5, "noise_seed": 1}
    release = ldp.randomize(
        table, classes=CLASSES[::-1], mechanism=mechanism, out="r.csv", **options
    )
    found = ldp.evaluate(model, "r.csv", ledger="l.json", budget=0.1)
    value, low, high = found.measure("auc")
    # Three standard errors, since one draw misses its own 95% interval too often.
    assert abs(value - truth) < 0.75 * (high - low) and high - low < 0.06
    assert found.guarantee == release.guarantee and not Path("l.json").exists()
    table.to_csv("true.csv", index=False)
    with pytest.raises(errors.DataError):
        ldp.evaluate(model, "true.csv", manifest=release.manifest)


def test_a_randomized_test_table_is_corrected_wherever_it_comes_from():
    table = patients(12_000).drop(columns="risk")
    options = {"label": "ill", "classes": CLASSES, "epsilon": 1, "noise_seed": 0}
    release = ldp.randomize(table, out="r.csv", keep_order=True, **options)
    noisy = pd.read_csv("r.csv")
    truth = auc(table, table.age)
    assert auc(noisy, noisy.age) < truth - 0.15
    quick = {"model": "sparse-linear", "manifest": release.manifest}
    report = ldp.fit(noisy[:2000], test=noisy[2000:], **quick).report
    assert covers(report["test_quality"]["auc"], truth, 0.1)
    assert report["test_auc"] == pytest.approx(report["test_quality"]["auc"]["value"])
    exact = ldp.fit(noisy[:2000], test=table[2000:], **quick).report
    assert exact["test_quality"]["basis"] == "public test"
    assert exact["test_auc"] == pytest.approx(truth, abs=0.02)
    own = ldp.fit(patients(500, 1).drop(columns="risk"), **ILL, epsilon=3, test="r.csv")
    assert own.report["test_quality"]["basis"] == "randomized test"
    assert "declared public" not in own.statement


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"epsilon": 3},
        {"method": "cluster-counts"},
        {"method": "label-sums", "delta": 1e-5},
        {"method": "rr", "encoder": "whiten", "epsilon": 2},
    ],
)
def test_a_run_says_how_good_it_is_within_its_epsilon(options):
    options = {"epsilon": 1, "noise_seed": 0, "ignore": "risk"} | options
    result = ldp.fit(patients(), **ILL, test=patients(20_000, 1), **options)
    quality = result.report["quality"]
    assert (quality["basis"], result.guarantee.epsilon) == (
        "held-out",
        options["epsilon"],
    )
    # Ten 95% intervals would often have a miss, so these are stretched to 99.9%.
    for name, widest in (("accuracy", 0.45), ("auc", 1)):
        value, low, high = quality[name].values()
        missed = result.report[f"test_{name}"] - value
        tested = result.report["test_quality"][name]  # The test rows are a sample too.
        reach = (tested["high"] - tested["low"]) / 2
        below, above = np.hypot([value - low, high - value], reach)
        assert -1.7 * below <= missed <= 1.7 * above
        assert high - low < widest
    assert quality["constant"]["auc"] == 0.5 and result.report["validation"]


def test_a_partner_gets_the_true_rate_back():
    table = patients(20_000)
    options = {"label": "ill", "classes": CLASSES, "epsilon": 1, "noise_seed": 0}
    release = ldp.randomize(table, **options)
    flip = 1 / (1 + math.e)
    assert release.manifest.correction == pytest.approx((flip, 1 - 2 * flip))
    x = release.table.to_pandas()
    y, rate = x.pop("ill"), np.mean(table.ill == "yes")
    learnt = linear_model.LogisticRegression().fit(x, y).predict_proba(x)
    assert learnt[:, 1].mean() > rate + 0.08
    corrected = ldp.correct(learnt, release.manifest)
    assert corrected[:, 1].mean() == pytest.approx(rate, abs=0.02)
    assert ldp.correct(learnt[:, 1], release.manifest) == pytest.approx(
        corrected[:, 1], abs=1e-4
    )

    wrapper = ldp.LabelDPClassifier(
        estimator=linear_model.LogisticRegression(), manifest=release.manifest
    )
    assert np.abs(wrapper.fit(x, y).predict_proba(x) - corrected).mean() < 0.02
    assert wrapper.guarantee_ == release.guarantee
    with pytest.raises(errors.DataError, match="not the ones"):
        wrapper.fit(table.drop(columns="ill"), table.ill)
    with pytest.raises(errors.DataError, match="cannot be verified"):
        wrapper.fit(x.to_numpy()[:500], y[:500])
    ours = wrapper.set_params(estimator=None).fit(x[:3000], y[:3000])
    assert ours.guarantee_ == release.guarantee
    assert ours.predict_proba(x)[:, 1].mean() == pytest.approx(rate, abs=0.05)


@pytest.mark.parametrize("mechanism", ["subset", "laplace"])
def test_the_correction_holds_for_a_column_of_any_release(mechanism):
    table = pd.DataFrame(
        {"label": np.repeat([0, 1, 2, 3, 4], [30_000, 10_000, 10_000, 0, 0])}
    )
    release = ldp.randomize(
        table, classes=5, epsilon=1, mechanism=mechanism, noise_seed=0
    )
    means = release.table.to_pandas().mean().to_numpy()
    shares = ldp.correct(means[None], release.manifest, clip=False)[0]
    assert shares == pytest.approx([0.6, 0.2, 0.2, 0, 0], abs=0.025)


def test_statements_say_what_holds_for_their_own_release(model):
    assert "Do not approve" in model.statement and "`age`, `weight`." in model.statement
    model.save("run")
    assert Path("run/privacy-statement.md").read_text() == ldp.load("run").statement
    table = patients(100).rename(columns={"age": "a`\n# b"})
    options = {"label": "ill", "classes": CLASSES, "ledger": "l.json", "budget": 3}
    ldp.randomize(table, epsilon=0.5, **options)
    ldp.randomize(
        table, epsilon=1, drop="risk", keep_order=True, out="r.csv", **options
    )
    page = " ".join(Path("r.csv.privacy-statement.md").read_text().split())
    assert "as they are: `a' # b`, `weight`. " in page and "order of the rows" in page
    assert "epsilon 1.5 of 3 is spent" in page and "Do not approve" not in page
    # e / (1 + e) and e / (99 + e), rounded up.
    assert "| 50% | 73.2% |" in page and "| 1% | 2.7% |" in page


def test_a_delta_weakens_the_stated_belief_and_no_guarantee_states_none():
    caught, delta = 0.01, 1e-3
    false_alarms = (caught - delta) / math.e
    best = caught / (caught + false_alarms)
    assert statement.surest_belief(0.5, 1, delta) == pytest.approx(best)
    page = statement.page(
        "this",
        ldp.Guarantee(),
        facts={},
        allowed=[],
        warnings=[],
        trusted="",
        unprotected=[],
        balance=None,
    )
    assert "no privacy guarantee" in page and "%" not in page


def test_a_users_own_statement_is_not_replaced():
    Path("r.csv.privacy-statement.md").write_text("# Privacy statement\nOurs.")
    with pytest.raises(errors.StorageError, match="not this command's"):
        ldp.randomize(
            patients(50), label="ill", classes=CLASSES, epsilon=1, out="r.csv"
        )
    assert not Path("r.csv").exists()


def test_labels_that_come_apart_cannot_be_scores_or_features_too():
    table = patients(300)
    table["copy"] = table["label"] = np.int8(table.pop("ill") == "yes")
    theirs = linear_model.LogisticRegression().fit(table, table.label)
    options = {"classes": 2, "epsilon": 0.01}
    for model in ("label", "copy", theirs, table.label.to_numpy()):
        for y in (table.label, table.label.to_numpy()):
            with pytest.raises(errors.DataError):
                ldp.evaluate(model, table, y, **options)
    with pytest.raises(errors.DataError, match="follow from the labels"):
        ldp.evaluate(table.age, y=table.age.to_numpy(), range=(-9, 9), epsilon=1)


def test_an_earlier_secret_of_the_ledger_is_no_column_of_scores():
    """The mean of the scores goes out without noise."""
    table, options = patients(100), {"epsilon": 1, "ledger": "l.json", "budget": 2}
    ldp.evaluate("age", table, "risk", range=(0, 1), **options)
    with pytest.raises(errors.DataError, match="--allow column:risk"):
        ldp.evaluate("risk", table, **ILL, **options)
    assert ldp.evaluate("age", table, **ILL, **options).report["rows"] == 100


def test_the_order_of_the_rows_shows_in_no_figure():
    table = patients(1000)
    for options in (ILL, {"y": "age", "range": (-2, 2)}):
        first, second = (
            ldp.evaluate("risk", rows, **options, epsilon=1, noise_seed=0).report
            for rows in (table, table.sort_values(options["y"]))
        )
        assert first == second


def test_true_labels_under_a_manifest_are_refused():
    table = patients(2000)
    options = {"label": "ill", "classes": CLASSES, "epsilon": 0.5, "keep_order": True}
    bare = ldp.randomize(table[["ill"]], **options)
    wrapper = ldp.LabelDPClassifier(estimator=linear_model.LogisticRegression())
    with pytest.raises(errors.DataError, match="cannot be verified"):
        wrapper.set_params(manifest=bare.manifest).fit(
            table[["age"]][:500], table.ill[:500]
        )
    whole = ldp.randomize(table, **options, allow=["second-release"])
    with pytest.raises(errors.DataError, match="features hold labels"):
        wrapper.set_params(manifest=whole.manifest).fit(
            table, np.array(whole.table["ill"])
        )


def test_a_test_table_too_small_to_recognise_is_warned_of():
    release = ldp.randomize(patients(150_000), label="ill", classes=CLASSES, epsilon=1)
    with pytest.warns(errors.DataWarning, match="may be part of the release"):
        ldp.fit(
            release.table[:3000],
            test=release.table[-300:],
            manifest=release.manifest,
            model="sparse-linear",
        )


def test_the_statement_follows_the_kind_of_run():
    def page(guarantee, **report):
        return " ".join(reporting.statement_of(report, guarantee).split())

    label = ldp.Guarantee("label", "replace-one", 1.0, 0.0, True)
    record = ldp.Guarantee("record", "add-remove", 1.0, 1e-5, True)
    replaced = vars(ldp.Guarantee("record", "replace-one", 1.64, 1e-5, True))
    text = page(record, other_guarantees=[replaced])
    assert "Adding or removing one" in text and "epsilon = 1.64" in text
    assert "Changing" not in text and "Changing one" in page(label)
    assert "one teacher alone" in page(label, chosen={"votes_given": True})
    handed_over = {"guarantee_from": "the manifest", "mechanism": {"name": "Laplace"}}
    assert "spent nothing more" in page(label, chosen=handed_over)
    assert "epsilon = 1.64" in page(label, test_quality={"guarantee": replaced})
