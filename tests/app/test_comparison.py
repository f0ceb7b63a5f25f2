import functools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import Erasure, blobs, wedges

import labeldp_jax as ldp


def test_a_users_mechanism_runs_at_the_same_settings_as_ours():
    shared = {"classes": 3, "test": blobs(50, seed=1), "epochs": 2, "noise_seed": 4}
    methods = {
        "rr": {"method": "rr"},
        "mine": lambda epsilon: {"method": "alibi", "mechanism": Erasure(3, epsilon)},
    }
    comparison = ldp.compare(*blobs(), methods=methods, epsilons=[2], draws=2, **shared)
    alone = ldp.fit(
        *blobs(), method="rr", epsilon=2, seed=1, **shared | {"noise_seed": 5}
    )
    assert (
        comparison.scores("test_log_loss")["rr"][2][1] == alone.report["test_log_loss"]
    )
    assert [run["guarantee"]["epsilon"] for run in comparison.runs] == [2] * 4
    assert len(comparison.plot().axes[0].containers) == 2


def test_the_table_gives_means_and_spreads_and_shows_a_delta():
    runs = [
        {
            "name": "a",
            "epsilon": 1,
            "guarantee": {"delta": 1e-5},
            "test_accuracy": accuracy,
        }
        for accuracy in (0.5, 0.6, 0.7)
    ]
    assert (
        ldp.methods.Comparison(runs)
        .table()
        .endswith("| a (delta 1e-05) | 60.0 ± 10.0 |")
    )


def test_a_comparison_needs_something_to_compare():
    with pytest.raises(ValueError, match="lists of methods"):
        ldp.compare(*blobs(), classes=3, test=blobs(), methods="rr", epsilons=[1])


def test_an_entry_cannot_spend_more_than_its_column():
    methods = {"greedy": {"method": "rr", "epsilon": 2, "epochs": 2}}
    with pytest.raises(ValueError, match="spent more"):
        ldp.compare(
            *blobs(), classes=3, test=blobs(seed=1), methods=methods, epsilons=[1]
        )


def test_a_training_function_is_scored_under_its_claim():
    x, y = blobs()
    test = blobs(50, seed=1)

    def constant(x, y):
        return lambda rows: np.tile([0.5, 0.25, 0.25], (len(rows), 1))

    def compare(entry):
        options = {"classes": 3, "test": test, "epsilons": [1], "draws": 1}
        return ldp.compare(x, y, methods={"mine": entry}, **options).runs[0]

    run = compare({"train": constant, "delta": 1e-6})
    assert run["test_accuracy"] == np.mean(test[1] == 0)
    assert run["test_log_loss"] == pytest.approx(np.log(2) * (2 - run["test_accuracy"]))
    assert (run["guarantee"]["epsilon"], run["guarantee"]["delta"]) == (1, 1e-6)
    with pytest.raises(ValueError, match="takes no epochs"):
        compare({"train": constant, "epochs": 3})
    greedy = functools.partial(ldp.fit, classes=3, method="rr", epsilon=2, epochs=2)
    with pytest.raises(ValueError, match="spent more"):
        compare({"train": greedy})


def test_a_missing_score_leaves_a_gap_in_the_plot():
    run = {"name": "auto", "guarantee": {"delta": 0.0}}
    runs = [
        run | {"epsilon": 1, "test_auc": None},
        run | {"epsilon": 2, "test_auc": 0.8},
    ]
    line = ldp.methods.Comparison(runs).plot("test_auc").axes[0].lines[0]
    np.testing.assert_array_equal(np.array(line.get_ydata(), float), [np.nan, 0.8])


def constant(x, y):
    return lambda x: np.full((len(x), 3), 1 / 3)


def compare(methods, x=None, **options):
    usual = {"classes": 3, "test": blobs(50, seed=1), "epsilons": [1, 2], "draws": 2}
    features, y = blobs()
    return ldp.compare(
        features if x is None else x, y, methods=methods, **usual | options
    )


def test_a_bad_last_entry_stops_it_before_the_first_run():
    methods = {
        "first": {"train": lambda x, y: pytest.fail("It ran.")},
        "last": lambda epsilon: {"method": "label-sums" if epsilon == 2 else "rr"},
    }
    with pytest.raises(ldp.errors.SettingsError, match="entry 'last' at epsilon 2"):
        compare(methods)


def test_finished_runs_are_kept_and_a_resume_makes_only_the_others(tmp_path):
    calls = []

    def train(x, y, *, epsilon, seed):
        calls.append((epsilon, seed))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return constant(x, y)

    run = functools.partial(
        compare, {"mine": {"train": train}}, runs_file=tmp_path / "a"
    )
    with pytest.raises(KeyboardInterrupt) as caught:
        run(seed=5)
    finished = caught.value.comparison.runs
    assert run(seed=5).runs[:3] == finished and len(finished) == 3
    assert calls == [(1, 5), (1, 6), (2, 5), (2, 6), (2, 6)]
    for changed in ({"seed": 6}, {"x": blobs()[0] + 1}, {"test": blobs(50, seed=2)}):
        calls[:] = [None] * 4
        run(**{"seed": 5} | changed)
        assert len(calls) == 8


def test_a_training_function_is_scored_on_a_release_with_its_noise_allowed_for(capsys):
    x, y = wedges(60)
    table = pd.DataFrame({"a": x[:, 4], "y": y})
    other = table.assign(a=x[:, 3])
    release = ldp.randomize(other, classes=3, epsilon=0.01, noise_seed=0)
    options = {"classes": 3, "epsilons": [1], "draws": 1, "progress": True}
    options |= {"test": release.table, "test_manifest": release.manifest}
    found = ldp.compare(table, "y", methods={"mine": {"train": constant}}, **options)
    assert found.runs[0]["test_accuracy"] is None
    assert "test_accuracy lost in the noise" in capsys.readouterr().err


def test_a_stored_comparison_is_resumed(tmp_path):
    sample = Path(__file__).parents[1] / "samples/v1-comparison.json"
    path = shutil.copy(sample, tmp_path)
    stored = [*json.loads(sample.read_text())["runs"].values()]
    x, y = np.arange(60, dtype=np.float32)[:, None] % 7, np.arange(60) % 3
    options = {"classes": 3, "epsilons": [1], "draws": 1, "runs_file": path}
    resumed = ldp.compare(x, y, test=(x[:9] + 0.5, y[:9]), methods=["rr"], **options)
    assert resumed.runs == stored


def test_an_epsilon_for_adding_or_removing_a_record_is_marked():
    def stating(*terms):
        guarantee = ldp.Guarantee(*terms, 1.0, 1e-5, True)
        model = SimpleNamespace(predict_proba=constant(None, None), guarantee=guarantee)
        return {"train": lambda x, y: model}

    methods = {
        "record": stating("record", "add-remove"),
        "label": stating("label", "replace-one"),
    }
    assert [*compare(methods, draws=1).scores()] == [
        "record (delta 1e-05) (add-remove)",
        "label (delta 1e-05)",
    ]
