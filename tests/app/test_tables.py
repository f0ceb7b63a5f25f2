"""`auto` on tables: trees, text, ids, stages and calibration."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import chacha_key, wedges
from scipy import special, stats
from sklearn import metrics

import labeldp_jax as ldp
from labeldp_jax import cli, randomness, storage
from labeldp_jax.app.run import labels
from labeldp_jax.learners.additive import trees


def fit(x, y, **options):
    return ldp.fit(x, y, **{"classes": 2, "epsilon": 1.0, "noise_seed": 0} | options)


def corner(rows, seed=0, columns=20):
    """The label is likely in one corner of two columns, and the others mean nothing."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("c")
    chances = np.where((x.c3 > 0) & (x.c7 > 0), 0.9, 0.05)
    return x, np.int32(rng.random(rows) < chances), chances


def reviews(rows, seed=0):
    """One word of a text, and a rare id, each move the logit."""
    rng = np.random.default_rng(seed)
    words = rng.choice([f"w{n}x" for n in range(50)], (rows, 4))
    moods = rng.choice(["superb", "dreadful"], rows)
    users = rng.integers(600, size=rows)
    texts = [" ".join([*w, mood]) for w, mood in zip(words, moods, strict=True)]
    logits = np.where(moods == "superb", 2, -2) + np.where(users % 2, 2, -2)
    table = pd.DataFrame({"review": texts, "user": users})
    return table, np.int32(rng.random(rows) < special.expit(logits)), logits


def test_it_finds_the_columns_that_matter_and_its_cells_follow_them(tmp_path):
    x, y, _ = corner(8000)
    result = fit(x, y, epsilon=0.7, out=tmp_path / "run")
    chosen = result.report["chosen"]
    assert chosen["method"] == "staged-counts"
    assert {*[*chosen["importance"]][:2]} == {"c3", "c7"}
    test, _, chances = corner(2000, seed=1)
    found = ldp.load(tmp_path / "run").predict_proba(test)[:, 1]
    np.testing.assert_array_equal(found, result.predict_proba(test)[:, 1])
    assert np.abs(found - chances).mean() < 0.08  # A linear model reaches 0.13.
    assert (tmp_path / "run/curves.png").exists()

    def stored(name):
        return storage.read_arrays(tmp_path / f"run.private/{name}.safetensors")[
            "value"
        ]

    rows = stored("order")[np.sort(stored("stages")[chosen["stages"][0]["rows"] :])]
    within = x.iloc[rows].groupby(stored("counts-2-cells")).var().mean()
    assert within[["c3", "c7"]].max() < 0.5 * within.drop(["c3", "c7"]).min()


def test_each_label_is_in_one_count_with_the_noise_of_the_stated_epsilon(monkeypatch):
    read, noise, release = [], [], labels.RunLabels.release

    def watched(self, name, mechanism, rows, *public, **how):
        counts = release(self, name, mechanism, rows, *public, **how)
        read.extend(rows)
        noise.extend(counts[:, 1] if public else [])
        return counts

    monkeypatch.setattr(labels.RunLabels, "release", watched)
    x = corner(20_000, columns=8)[0]
    result = fit(x, np.zeros(len(x), int), epsilon=1.5, model="sparse-linear")
    assert len(read) == len({*read}) == len(x) - result.report["quality"]["rows"]
    assert result.guarantee.epsilon == 1.5

    def p_value(epsilon):
        law = np.diff(stats.dlaplace.cdf([-99, -3, -2, -1, 0, 1, 2, 99], epsilon))
        seen = np.bincount(np.clip(noise, -3, 3) + 3)
        return stats.chisquare(seen, law * len(noise)).pvalue

    assert p_value(1.5) > 1e-3 > p_value(1.8)


def test_text_and_rare_ids_are_learnt_saved_and_applied(tmp_path):
    table, y, _ = reviews(6000)
    test, test_y, logits = reviews(1000, seed=1)
    options = {"epsilon": 3, "categorical": ["user"], "test": (test, test_y)}
    result = fit(table, y, out=tmp_path / "run", **options)
    assert result.report["columns"] == {"review": "text", "user": "category"}
    # Either column alone reaches 0.75.
    assert (
        result.report["test_auc"] > metrics.roc_auc_score(test_y, logits) - 0.04 > 0.8
    )
    loaded = ldp.load(tmp_path / "run")
    chances = loaded.predict_proba(test)
    assert metrics.log_loss(test_y, chances) == pytest.approx(
        result.report["test_log_loss"]
    )
    rows = loaded.features(test)
    assert rows.shape[1:] == loaded.input_shape == result.input_shape
    np.testing.assert_array_equal(loaded.predict_proba(rows), chances)
    applied = jax.jit(loaded.apply)(loaded.params, rows)
    np.testing.assert_allclose(np.exp(applied), chances, atol=1e-5)
    assert b"superb" not in b"".join(
        p.read_bytes() for p in (tmp_path / "run").iterdir()
    )


def test_a_model_that_reads_no_terms_says_which_ids_it_loses():
    table, y, _ = reviews(1000)
    with pytest.warns(ldp.errors.DataWarning, match="values in the column 'user'"):
        fit(table, y, categorical=["user"], ignore=["review"], method="rr", epochs=1)


def test_a_rare_class_keeps_its_rate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 3))
    y = np.int32(rng.random(len(x)) < special.expit(1.5 * x[:, 0] - 6.4))
    assert fit(x, y).predict_proba(x)[:, 1].mean() == pytest.approx(y.mean(), rel=0.15)


@pytest.mark.parametrize("options", [{}, {"method": "subset", "encoder": "whiten"}])
def test_without_a_signal_it_predicts_the_base_rate_and_says_so(options, capsys):
    x = corner(3000)[0]
    y = np.random.default_rng(5).random(len(x)) < 0.3
    result = fit(x, y, progress=True, **options)
    assert result.report["chosen"]["signal"] is False
    assert "no signal" in capsys.readouterr().err
    np.testing.assert_allclose(result.predict_proba(x)[:, 1], 0.3, atol=0.05)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "alibi"}, {"method": "lp-mst"}, {"method": "cluster-counts"}],
    ids=str,
)
def test_trees_learn_three_classes_from_each_kind_of_release(options):
    options = {"classes": 3, "epsilon": 2, "test": wedges(500, seed=1)} | options
    assert fit(*wedges(), model="trees", **options).report["test_accuracy"] > 0.8


def test_trees_train_on_a_handed_over_release(tmp_path, capsys):
    x, y, _ = corner(4000, columns=8)
    release = tmp_path / "release.csv"
    ldp.randomize(x.assign(y=y), classes=2, epsilon=2, noise_seed=0, out=release)
    command = f"train --data {release} --model trees --out {tmp_path}/run"
    assert not cli.main(command.split())
    line = next(n for n in capsys.readouterr().out.splitlines() if "rests on" in n)
    assert {*line.split()[2:5:2]} == {"c3", "c7"}


def test_a_run_that_is_killed_between_the_stages_keeps_its_first_counts(
    tmp_path, monkeypatch
):
    keys = map(chacha_key, range(2))
    monkeypatch.setattr(randomness.keys, "secret_key", lambda: next(keys))
    x, y, _ = corner(1000, columns=8)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trees, "boost", lambda *_, **__: 1 / 0)
        fit(x, y, noise_seed=None, private_dir=tmp_path)
    first = (tmp_path / "counts-1.safetensors").read_bytes()
    assert fit(x, y, noise_seed=None, private_dir=tmp_path).guarantee.epsilon == 1
    assert (tmp_path / "counts-1.safetensors").read_bytes() == first


def test_without_openmp_auto_goes_on_and_trees_are_refused(monkeypatch):
    monkeypatch.setattr(trees, "missing", lambda: "Trees need OpenMP.")
    x, y, _ = corner(300, columns=8)
    with pytest.warns(UserWarning, match="linear model alone"):
        assert [*fit(x, y).report["chosen"]["weights"]] == ["sparse-linear"]
    with pytest.raises(ldp.errors.SettingsError, match="OpenMP"):
        fit(x, y, model="trees")


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("epsilon", [1e-3, 1, 40])
def test_few_rows_and_extreme_epsilons_give_probabilities(rows, epsilon):
    x = np.arange(rows, dtype=float)[:, None]
    chances = fit(x, np.arange(rows) % 2, epsilon=epsilon).predict_proba(x)
    np.testing.assert_allclose(chances.sum(1), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "trees", "epochs": 3}, "takes no epochs"),
        ({"model": "trees", "method": "pate"}, "trains a network"),
        ({"model": "mlp", "method": "staged-counts"}, "takes the model trees"),
        ({"text": ["c1"], "categorical": ["c1"]}, "not both"),
    ],
)
def test_settings_that_mean_nothing_are_refused(options, message):
    with pytest.raises(ldp.errors.LabelDPError, match=message):
        fit(*corner(300)[:2], **options)


@pytest.mark.parametrize("columns", [["review", "user"], ["user", "item"]], ids=str)
def test_copied_test_rows_are_noticed_among_ids_and_text(columns):
    table, y, _ = reviews(1000)
    table = table.assign(item=np.arange(1000) % 301)[columns]
    ids = [name for name in columns if name != "review"]
    with pytest.raises(ldp.errors.DataError, match="repeat training rows"):
        fit(table, y, categorical=ids, test=(table[::2].copy(), y[::2]))


def test_the_training_table_is_noticed_as_the_test_though_its_rows_repeat():
    table = pd.DataFrame({"flag": [0, 1] * 50})
    with pytest.raises(ldp.errors.DataError, match="repeat training rows"):
        fit(table, np.arange(100) // 50, test=(table, np.zeros(100, int)))


@pytest.mark.parametrize("items", [2, 200])
def test_a_ledger_tells_groupings_apart_though_rows_look_alike(tmp_path, items):
    rows = np.arange(600)
    table = pd.DataFrame(
        {"item": rows // (600 // items), "rater": rows % 100, "visit": rows % 100}
    )
    # Each visit has the same items as some rater, but in other rows.
    table["visit"] = table.groupby("item").visit.transform(lambda v: v.to_numpy()[::-1])
    options = {"categorical": ["item"], "ledger": tmp_path / "ledger.json"}
    options |= {"noise_seed": None, "max_rows_per_group": 1}
    fit(table.drop(columns="visit"), rows % 7 % 2, group="rater", budget=9, **options)
    fit(table.drop(columns="visit"), rows % 7 % 2, group="rater", **options)
    with pytest.raises(ldp.errors.SettingsError, match="cannot count people by both"):
        fit(table.drop(columns="rater"), rows % 7 % 2, group="visit", **options)


@pytest.mark.parametrize("epsilon", [1, 4])
def test_rows_that_do_not_fit_are_not_left_out_in_silence(monkeypatch, epsilon):
    monkeypatch.setattr("labeldp_jax.learners.additive.learner._MAX_VALUES", 20 * 300)
    x, y, _ = corner(500)
    with pytest.warns(ldp.errors.DataWarning, match="a random 300 of the"):
        fit(x, y, epsilon=epsilon)


def test_an_integer_past_64_bits_gets_a_message():
    with pytest.raises(ldp.errors.DataError, match="Cannot read the table"):
        fit(pd.DataFrame({"a": [1, 2**70]}), [0, 1])
