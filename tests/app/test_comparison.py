import functools

import numpy as np
import pytest
from helpers import Erasure, blobs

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
    methods = {"greedy": {"method": "rr", "epsilon": 8, "epochs": 1}}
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
    greedy = functools.partial(ldp.fit, classes=3, method="rr", epsilon=8, epochs=1)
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
