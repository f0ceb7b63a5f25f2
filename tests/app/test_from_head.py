"""Networks that `fit` starts from a linear head: when, with what, and after a kill."""

import jax
import numpy as np
import optax
import pytest
from helpers import hold_releases, published, wedges
from safetensors.numpy import load_file
from scipy import special

import labeldp_jax as ldp
from labeldp_jax import labels, methods
from labeldp_jax.app.plans import choosing, from_head
from labeldp_jax.app.plans.base import DataInfo
from labeldp_jax.app.settings import Settings
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners.validation import is_clearly_worse
from labeldp_jax.randomness import named_key

X, Y = wedges(600)
NETWORK = {"model": ldp.models.Linear(3), "epochs": 4, "learning_rate": 0.05}
SMALL = {"classes": 3, "epsilon": 2.0, "noise_seed": 7, "prior": "head"}


def planned(monkeypatch, rows=50_000, shape=(32, 32, 3), **options):
    """Returns the `FromHead` that `fit` would run on such data, if any."""
    made, plan = [], from_head.FromHead.plan

    def watch(*arguments):
        made.append(plan(*arguments))
        return made[-1]

    monkeypatch.setattr(from_head.FromHead, "plan", watch)
    Settings.of(options).plan(
        DataInfo(rows, labels.ClassSpace(np.arange(10)), shape, "uint8")
    )
    return made and (made[0].has_prior, made[0].rounds, made[0].may_keep_head)


FAST = {"method": "alibi", "model": "fast-cnn"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"epsilon": 1}, []),
        ({"epsilon": 1, "effort": "high"}, (True, 6, True)),
        ({"epsilon": 1, "effort": "high", "delta": 1e-6}, (True, 6, True)),
        ({"epsilon": 4, "effort": "high"}, (True, 1, True)),
        ({"epsilon": 8, "effort": "high"}, (False, 1, True)),
        ({"epsilon": 1, "effort": "high", "rows": 1000}, []),
        ({"epsilon": 1, "effort": "high", "post_processing": "argmax"}, []),
        ({"epsilon": 1, **FAST}, (True, 3, False)),
        ({"epsilon": 1, **FAST, "epochs": 5}, (True, 1, False)),
        ({"epsilon": 1, **FAST, "prior": "none"}, (False, 1, False)),
        ({"epsilon": 1, **FAST, "post_processing": "argmax"}, []),
        ({"epsilon": 1, "method": "alibi"}, (True, 1, False)),
        ({"epsilon": 1, "method": "alibi", "shape": (30,)}, (False, 1, False)),
        ({"epsilon": 8, "method": "alibi", "rounds": 1}, (False, 1, False)),
        ({"epsilon": 1, "method": "cluster-counts", "model": "mlp"}, (True, 1, False)),
    ],
)
def test_a_prior_and_rounds_are_planned_where_they_help(options, expected, monkeypatch):
    assert planned(monkeypatch, **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "head"}, "for a network"),
        ({"method": "cluster-counts", "rounds": 2}, "for a network"),
        ({**FAST, "post_processing": "argmax", "rounds": 2}, "for a network"),
        ({**FAST, "prior": "none", "rounds": 2}, "needs a prior"),
        ({**FAST, "rounds": 9, "epochs": 3}, "as many epochs"),
        ({**FAST, "prior": "flat"}, "head or none"),
        ({"method": "lp-mst", "prior": "head"}, "takes no prior"),
        ({"method": "alibi", "optimizer": "muon"}, "for the model fast-cnn"),
        ({"method": "dp-sgd", "delta": 1e-6, "optimizer": "muon"}, "for the model"),
        ({"method": "dp-sgd", "delta": 1e-6, "model": "fast-cnn"}, "batch"),
        ({**FAST, "shape": (7, 7)}, "8 pixels"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(options, message, monkeypatch):
    with pytest.raises(SettingsError, match=message):
        planned(monkeypatch, epsilon=1, **options)


def test_public_names_give_the_network_that_fit_trains_on_counts():
    key, noise = jax.random.key(0), ldp.randomness.noise_key(7)
    order = ldp.features.canonical_order(named_key(noise, "order"), X)
    x, secret = X[order], ldp.PrivateLabels(Y[order], noise)
    steps = {
        "epochs": 2,
        "batch_size": 50,
        "optimizer": optax.adam(0.05),
        "ema_decay": 0,
    }
    white = ldp.features.featurizer("whiten").fit(x)(x)
    head = methods.cluster_counts(
        key, secret, white, ldp.learners.linear(), epsilon=2.0, num_classes=3
    )
    prior, recipe = head.logits(white), ldp.training.Recipe(**steps)

    model, key = NETWORK["model"], named_key(key, "network")
    method = methods.alibi_on_counts(
        model, steps["optimizer"], epsilon=2, num_classes=3
    )
    bags = np.empty(600, int)
    bags[head.targets.rows] = head.targets.bags
    standard = ldp.features.featurizer("standardize").fit(x)(x)
    state = method.init(key, noise, standard, Y[order], bags=bags)
    state = state.replace(release=head.targets.counts).with_predictions(prior)
    weight, step = methods.handover(24), jax.jit(method.step)
    for epoch in (1, 2):
        for rows in recipe.batches(key, head.targets.rows, epoch):
            given = {
                "prior_logits": prior[rows],
                "prior_weight": weight(state.train.step),
            }
            state, _ = step(state, standard[rows], rows, **given)

    options = {
        "method": "cluster-counts",
        "encoder": "whiten",
        "validation_fraction": 0,
    }
    result = ldp.fit(X, Y, model=model, **SMALL, **options, **steps)
    expected = special.softmax(method.logits(state, standard), axis=1)
    np.testing.assert_allclose(result.predict_proba(x), expected, atol=1e-4)


def test_the_prior_has_not_seen_the_rows_that_score_the_network(tmp_path, monkeypatch):
    """With the search's winner fixed, other noise on those rows leaves the prior as it is."""
    drawn, priors = hold_releases(monkeypatch), []
    for name in "ab":
        ldp.fit(
            X,
            Y,
            method="rr",
            private_dir=tmp_path / name,
            **SMALL | {"epsilon": 6},
            **NETWORK,
        )
        priors.append(load_file(tmp_path / name / "head-logits.safetensors")["value"])
        held_out = load_file(tmp_path / name / "split.safetensors")["value"][:60]
        row = held_out[np.ptp(np.sort(priors[0][held_out])[:, 1:], axis=1).argmin()]
        drawn["release"] = drawn["release"].copy()
        drawn["release"][row] = (
            np.argsort(priors[0][row])[1:].sum() - drawn["release"][row]
        )
    np.testing.assert_array_equal(*priors)


@pytest.mark.parametrize(("given", "used"), [({}, 0.5), ({"mixup": 0}, 0)])
def test_rounds_use_the_mixup_that_the_report_gives(given, used, monkeypatch):
    alphas, mixup = set(), ldp.augment.mixup
    monkeypatch.setattr(
        ldp.augment,
        "mixup",
        lambda *a, alpha: alphas.add(alpha) or mixup(*a, alpha=alpha),
    )
    result = ldp.fit(X, Y, method="alibi", rounds=2, **SMALL, **NETWORK, **given)
    assert result.report["chosen"]["recipe"]["mixup"] == max(alphas, default=0) == used


def test_a_resumed_run_does_not_report_the_score_of_another_model(tmp_path):
    head = {"method": "cluster-counts", "encoder": "whiten", "prior": None}
    options = SMALL | head | {"validation_fraction": 0.2}
    first, again = (ldp.fit(X, Y, private_dir=tmp_path, **options) for _ in range(2))
    assert first.report["quality"] == again.report["quality"] is not None
    # The folder of a version that trained otherwise holds other logits.
    path = tmp_path / "scores-logits.safetensors"
    stored = ldp.storage.read_arrays(path)["value"]
    ldp.storage.write_arrays(path, {"value": np.roll(stored, 1, axis=1)})
    other = ldp.fit(X, Y, private_dir=tmp_path, **options).report
    assert other["quality"] is other["validation"] is None


class Killed(Exception):
    pass


@pytest.mark.parametrize(
    ("method", "rounds"), [("cluster-counts", 1), ("cluster-counts", 2), ("alibi", 1)]
)
def test_a_killed_run_ends_as_a_whole_one_does(method, rounds, tmp_path):
    def kill(figures):
        if figures["epoch"] == 3:
            raise Killed

    options = SMALL | NETWORK | {"method": method, "rounds": rounds}
    ldp.fit(X, Y, out=tmp_path / "whole", **options)
    with pytest.raises(Killed):
        ldp.fit(X, Y, out=tmp_path / "killed", callback=kill, **options)
    epochs = []
    ldp.fit(X, Y, out=tmp_path / "killed", callback=epochs.append, **options)
    assert [figures["epoch"] for figures in epochs] == [4]
    assert published(tmp_path / "killed") == published(tmp_path / "whole")


def bars(rows, seed=0):
    """Noisy 16x16 images, with a bright line along the top, the middle or the bottom."""
    rng = np.random.default_rng(seed)
    y, x = rng.integers(3, size=rows), rng.normal(size=(rows, 16, 16))
    x[np.arange(rows), 2 + 5 * y] += 2
    return x.astype(np.float32), y


@pytest.mark.slow
def test_a_high_effort_keeps_the_head_if_the_network_is_worse(monkeypatch):
    monkeypatch.setattr(choosing, "FEW_ROWS", 100)
    how = {"effort": "high", "epochs": 1, "learning_rate": 1e-7, "noise_seed": 0}
    result = ldp.fit(*bars(400), classes=3, epsilon=1.5, test=bars(200, 1), **how)
    chosen = result.report["chosen"]
    assert (chosen["method"], chosen["kept"]) == ("cluster-counts", "head")
    assert chosen["encoder"] == "patches" and result.report["test_accuracy"] > 0.9


def test_noise_alone_seldom_makes_a_model_clearly_worse():
    rng = np.random.default_rng(0)
    shared = rng.normal(0, 10, 200)

    def share_worse(gap):
        draws = (shared + rng.normal(gap, 1, 200) for _ in range(1000))
        return np.mean([is_clearly_worse(losses, shared) for losses in draws])

    # A normal exceeds two deviations 2.3% of the time, and one deviation 16%.
    assert share_worse(0) == pytest.approx(0.023, abs=0.015)
    assert share_worse(4 / 200**0.5) == pytest.approx(0.977, abs=0.015)
