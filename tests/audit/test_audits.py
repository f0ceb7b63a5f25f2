import json
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, chacha_key
from scipy import stats
from sklearn import metrics, neighbors

import labeldp_jax as ldp
from labeldp_jax import training
from labeldp_jax.audit import attacks, membership_inference, roc, verdict
from labeldp_jax.cli import main


def memorise(x, y):
    model = neighbors.KNeighborsClassifier(1).fit(x.reshape(len(x), -1), y)
    return lambda rows: model.predict_proba(rows.reshape(len(rows), -1))


@pytest.mark.parametrize("classes", [2, 4])
def test_a_false_claim_is_caught_and_true_noise_passes(classes):
    (x, y), options = (
        blobs(3000, classes),
        {"classes": classes, "epsilon": 1.0, "count": 1000},
    )
    noise = ldp.mechanisms.RandomizedResponse(epsilon=1.0, num_classes=classes)

    def private(x, y):
        return memorise(x, np.asarray(noise.randomize(chacha_key(0), y)))

    assert ldp.audit.canaries(x, y, train=memorise, **options).epsilon_lower_bound > 3.5
    assert (
        0.5 < ldp.audit.canaries(x, y, train=private, **options).epsilon_lower_bound < 1
    )


def test_a_network_that_memorises_leaks_over_2_and_the_findings_stay_private(tmp_path):
    x, y = blobs(600, columns=200)
    options = {
        "model": "mlp",
        "epochs": 60,
        "learning_rate": 3e-3,
        "validation_fraction": 0,
    }
    found = ldp.audit.canaries(
        x, y, classes=3, method="none", count=150, out=tmp_path / "a", **options
    )
    assert found.epsilon_lower_bound > 2 and not found.violated
    assert [*json.loads((tmp_path / "a/audit.json").read_text())] == [
        "format",
        "format_version",
        "note",
    ]
    assert {"canaries.json", "canaries.png"} <= {
        path.name for path in (tmp_path / "a.private").iterdir()
    }


def test_the_ids_of_a_table_reach_the_model_that_is_attacked():
    """Each user has two rows, so the weight of a user shows whether one was mislabelled."""
    users = np.arange(4000) // 2
    ill = np.random.default_rng(0).choice(["no", "yes"], 2000)[users]
    table = pd.DataFrame({"user": [f"u{user}" for user in users], "ill": ill})
    options = {"classes": ["no", "yes"], "method": "none", "model": "sparse-linear"}
    found = ldp.audit.canaries(table, "ill", categorical="user", count=300, **options)
    assert found.epsilon_lower_bound > 2


@pytest.mark.parametrize("name", ["column:copy", "column:1"])
def test_a_refusal_that_was_overruled_stays_so_in_training(name):
    y = np.arange(200) % 2
    table = pd.DataFrame({"a": np.arange(200.0) % 7, "copy": 1.0 - y})
    x = table if name == "column:copy" else table.to_numpy()
    # With this seed the canary keeps its label, so the column remains an exact copy.
    options = {"classes": 2, "method": "none", "model": "sparse-linear", "seed": 1}
    assert ldp.audit.canaries(x, y, count=1, allow=[name], **options).guesses == [1]


def test_a_users_own_file_is_not_replaced_by_the_note(tmp_path):
    (path := tmp_path / "out/audit.json").parent.mkdir()
    path.write_text('{"mine": 1}')
    with pytest.raises(ldp.errors.StorageError, match="not this command's"):
        ldp.audit.canaries(*blobs(), classes=3, train=memorise, out=path.parent)
    assert path.read_text() == '{"mine": 1}'


def test_a_claim_for_adding_a_record_is_doubled_for_replacing_a_label():
    claim = verdict.label_claim(ldp.Guarantee("record", "add-remove", 1.0, 1e-5))
    assert claim == pytest.approx((2, (1 + np.e) * 1e-5))


def test_the_command_exits_with_1_on_a_violation(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    line = "audit canaries --train mine:memorise --json --epsilon"
    assert main([*line.split(), "1"]) == 1
    assert json.loads(capsys.readouterr().out)["epsilon_lower_bound"] > 1
    assert main([*line.split(), "9"]) == 0
    assert main([*line.split(), "1", "--epochs", "3"]) == 2


def test_roc_figures_match_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    is_in = membership_inference._halves(rng, 4, 1000)
    scores = np.round(rng.normal(size=is_in.shape) + is_in, 1)
    found = roc.measure(scores, is_in)
    fpr, tpr, _ = metrics.roc_curve(
        is_in.ravel(), scores.ravel(), drop_intermediate=False
    )
    assert found["auc"] == pytest.approx(
        metrics.roc_auc_score(is_in.ravel(), scores.ravel())
    )
    assert found["tpr_at_1_percent_fpr"] == pytest.approx(tpr[fpr <= 0.01].max())
    assert found["tpr_at_0.1_percent_fpr"] is None
    for name, exact in [
        ("auc", stats.norm.cdf(0.5**0.5)),
        ("advantage", 2 * stats.norm.cdf(0.5) - 1),
    ]:
        low, high = found["intervals"][name]
        assert low < exact < high < low + 0.08


@pytest.mark.parametrize("shift", [0, 1.5])
def test_attacks_are_at_chance_without_a_leak_and_references_help_with_one(shift):
    rng = np.random.default_rng(0)
    is_in, labels = membership_inference._halves(rng, 10, 2000), np.arange(2000) % 3
    difficulty = 2 * rng.normal(size=2000) - 3
    odds = difficulty + rng.normal(size=is_in.shape) + shift * is_in
    unseen = attacks.Outputs(difficulty + rng.normal(size=is_in.shape), labels)
    found = {
        name: roc.auc(s, is_in)
        for name, s in attacks.scores(
            attacks.Outputs(odds, labels), is_in, unseen
        ).items()
    }
    if not shift:
        assert found == pytest.approx(dict.fromkeys(attacks.ATTACKS, 0.5), abs=0.015)
        return
    assert found["loss"] == pytest.approx(stats.norm.cdf(shift / 10**0.5), abs=0.01)
    # With 8 references an example's centre is known to a variance of 1/8.
    assert found["lira-offline-fixed"] == pytest.approx(
        stats.norm.cdf(shift / 2.5**0.5), abs=0.01
    )
    assert (
        min(found[name] for name in ("lira-online", "lira-online-fixed", "rmia-online"))
        > found["loss"] + 0.07
    )


def test_references_train_together_once_and_canaries_are_exposed(tmp_path, monkeypatch):
    x, y = blobs(500, columns=200)
    options = {
        "classes": 3,
        "model": "mlp",
        "epochs": 40,
        "references": 4,
        "canaries": 60,
        "private_dir": tmp_path,
    }
    options |= {
        "method": "rr",
        "epsilon": 9.0,
        "noise_seed": 0,
        "validation_fraction": 0,
    }
    found = ldp.audit.membership(x, y, **options)
    assert found.attacks["lira-online-fixed"]["auc"] > 0.9 and found.accuracy > 0.8
    assert "does not protect membership" in str(found) and "too few examples" in str(
        found
    )
    assert [*found.attacks["loss"]["per_class"]] == ["0", "1", "2"]
    monkeypatch.setattr(training.Trainer, "step", None)
    assert ldp.audit.membership(x, y, **options).summary() == found.summary()


def test_a_reference_keeps_its_best_epoch_as_fit_does():
    x, y = (
        np.random.default_rng(0).normal(size=(300, 100)),
        np.arange(300) % 2,
    )  # All noise.
    options = {
        "classes": 2,
        "method": "none",
        "model": "linear",
        "epochs": 30,
        "references": 4,
        "learning_rate": 0.02,
    }
    stopped, overfitted = (
        ldp.audit.membership(x, y, validation_fraction=share, **options)
        for share in (0.3, 0)
    )
    spreads = [np.abs(found.scores["loss"]).mean() for found in (stopped, overfitted)]
    assert spreads[0] < spreads[1] / 3


@pytest.mark.parametrize("epsilon", [None, 50.0])
def test_a_memoriser_violates_the_guarantee_that_its_model_states(epsilon):
    def memorise(x, y):
        seen = {row.tobytes(): label for row, label in zip(x, y, strict=True)}
        return SimpleNamespace(
            predict_proba=lambda x: np.eye(3)[[seen[row.tobytes()] for row in x]],
            guarantee=ldp.Guarantee("label", "replace-one", 1.0, 0.0, True),
        )

    x = np.random.default_rng(0).normal(size=(1000, 2))
    audit = ldp.audit.canaries(
        x, np.arange(1000) % 3, classes=3, train=memorise, epsilon=epsilon
    )
    assert audit.claimed_epsilon == 1 and audit.violated
