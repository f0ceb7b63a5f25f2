import json
import shutil

import dp_accounting
import numpy as np
import pytest
from helpers import blobs, hold_releases, published

import labeldp_jax as ldp
from labeldp_jax import labels, learners, storage
from labeldp_jax.api.settings import Settings
from labeldp_jax.methods.base import Facts

X, Y = blobs(1200)
POOL, TEST = blobs(200, seed=2)[0], blobs(100, seed=1)


def fit(out=None, x=X, y=Y, **options):
    usual = {
        "classes": 3,
        "epsilon": 4.0,
        "delta": 1e-5,
        "method": "pate",
        "encoder": "whiten",
    }
    return ldp.fit(x, y, out=out, **usual | options)


def private(out, name):
    return storage.read_arrays(out.with_suffix(".private") / f"{name}.safetensors")


def priced_by_dp_accounting(chosen):
    rule, accountant = chosen["aggregator"], dp_accounting.pld.PLDAccountant()
    sigma = rule.get("sigma") or rule["sigma2"]
    accountant.compose(
        dp_accounting.GaussianDpEvent(sigma / 2**0.5), chosen["max_answers"]
    )
    if "sigma1" in rule:
        reach = 2 if rule.get("on_margin") else 1
        accountant.compose(
            dp_accounting.GaussianDpEvent(rule["sigma1"] / reach), chosen["max_queries"]
        )
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"validation_fraction": 0.1},
        {"aggregator": "confident", "sigma2": 8.0, "max_answers": 12},
        {"aggregator": "margin"},
        {"aggregator": "interactive", "rounds": 3},
    ],
    ids=str,
)
def test_the_caps_spend_the_budget_and_a_resume_asks_nothing(
    tmp_path, monkeypatch, options
):
    result = fit(out := tmp_path / "a", test=TEST, **options)
    chosen = result.report["chosen"]
    assert result.guarantee == ldp.Guarantee("label", "replace-one", 4, 1e-5, True)
    assert priced_by_dp_accounting(chosen) == pytest.approx(4, rel=1e-3)
    assert 0 < chosen["answers"] <= chosen["max_answers"]

    analysis = json.loads((tmp_path / "a.private/analysis.json").read_text())
    assert "data_dependent_epsilon" in analysis["private"]
    assert analysis["expected_answered"] == chosen["answers"]
    assert analysis["worst_case_epsilon"] == pytest.approx(4)
    assert "data_dependent" not in (out / "report.json").read_text()
    assert (
        np.load(tmp_path / "a.private/votes.npy").sum(1) == chosen["teachers"]
    ).all()
    before = published(out)
    shutil.rmtree(out)
    monkeypatch.setattr(
        learners.Context, "public_rng", lambda *_: np.random.default_rng(1)
    )
    fit(out, test=TEST, **options)
    assert published(out) == before


def test_without_a_delta_it_is_pure_and_learns():
    result = fit(delta=None, epsilon=8.0, test=TEST, noise_seed=0)
    chosen = result.report["chosen"]
    assert (result.guarantee.epsilon, result.guarantee.delta) == (8, 0)
    assert chosen["max_answers"] * 2 / chosen["aggregator"]["scale"] == pytest.approx(8)
    assert result.report["test_accuracy"] > 0.9


def test_one_changed_label_changes_one_teacher_and_held_out_labels_none(tmp_path):
    def teachers(name, y):
        fit(tmp_path / name, y=y, noise_seed=0, teachers=200, validation_fraction=0.1)
        return private(tmp_path / name, "teachers-0")["outputs"]

    before = teachers("a", Y)
    order, shards = (
        private(tmp_path / "a", name)["value"] for name in ("order", "shards")
    )
    assert len(set(shards)) == len(shards) == 1080
    y = (Y + 1) % 3
    y[order[shards[1:]]] = Y[order[shards[1:]]]
    assert np.flatnonzero((teachers("b", y) != before).any(1)).tolist() in ([], [0])
    y[order[shards[:5]]] = (Y[order[shards[:5]]] + 1) % 3
    assert np.flatnonzero((teachers("c", y) != before).any(1)).tolist() == [0]


def test_7_with_the_answers_fixed_no_published_byte_depends_on_the_records(
    tmp_path, monkeypatch
):
    hold_releases(monkeypatch)
    cached = []
    monkeypatch.setattr(
        "labeldp_jax.features.encoder._cached",
        lambda kind, x, name, compute: cached.append(len(x)) or compute(),
    )
    for name, x, y in [("a", X, Y), ("b", np.arange(X.size).reshape(X.shape), 0 * Y)]:
        result = fit(tmp_path / name, x, y, public=POOL)
    assert (result.guarantee.protects, result.guarantee.neighbours) == (
        "record",
        "replace-one",
    )
    assert published(tmp_path / "a") == published(tmp_path / "b")
    assert set(cached) == {len(POOL)}


def test_7_shards_are_secret_and_a_pool_of_private_rows_gets_a_warning(tmp_path):
    for name in "ab":
        with pytest.warns(ldp.errors.PrivacyWarning, match="public pool"):
            fit(tmp_path / name, public=X[:200])
    assert (
        np.mean(
            private(tmp_path / "a", "shards")["value"]
            != private(tmp_path / "b", "shards")["value"]
        )
        > 0.9
    )


def test_votes_from_elsewhere_and_noise_by_hand():
    votes = 90 * np.eye(3, dtype=int)[Y] + 5
    result = fit(
        y=None,
        votes=votes,
        epsilon=None,
        sigma2=52.76 / 4,
        max_answers=100,
        test=TEST,
        noise_seed=0,
    )
    assert result.report["chosen"]["teachers"] == 105
    assert result.guarantee.epsilon == pytest.approx(
        priced_by_dp_accounting(result.report["chosen"]), rel=1e-3
    )
    assert result.report["test_accuracy"] > 0.9


def test_networks_as_teachers_and_student():
    tiny = ldp.models.MLP(3, widths=(32,))
    options = {
        "teacher_model": tiny,
        "model": tiny,
        "teacher_epochs": 300,
        "epochs": 300,
    }
    result = fit(
        epsilon=50.0,
        encoder=None,
        teachers=21,
        test=TEST,
        noise_seed=0,
        max_answers=64,
        **options,
    )
    assert result.report["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"encoder": "whiten"},
        {
            "model": "linear",
            "teacher_model": "cnn",
            "encoder": "standardize",
            "teachers": 4,
        },
    ],
    ids=["heads", "networks"],
)
def test_pate_fm_learns_and_reloads(tmp_path, options):
    digits = ldp.data.read("digits")
    x, test = 15 * digits.train.x, (15 * digits.test.x, digits.test.y)
    sizes = {
        "teacher_steps": 60,
        "steps": 100,
        "batch_size": 16,
        "unlabelled_ratio": 1,
        "flip": False,
        "crop": 0,
    }
    result = fit(
        tmp_path / "a",
        x,
        digits.train.y,
        classes=10,
        method="pate-fm",
        epsilon=3000.0,
        test=test,
        noise_seed=0,
        **sizes | options,
    )
    assert result.report["test_accuracy"] > 0.4
    np.testing.assert_array_equal(
        ldp.load(tmp_path / "a").predict(x), result.predict(x)
    )


def test_the_papers_cifar10_preset_has_a_worst_case_near_its_published_figure():
    settings = Settings.of({"method": "pate-fm", "delta": 1e-5, "preset": "cifar10"})
    plan = settings.plan(
        Facts(50_000, labels.ClassSpace(np.arange(10)), (32, 32, 3), "uint8")
    )
    rule = {"sigma1": 800, "sigma2": 500}
    expected = priced_by_dp_accounting(
        {"aggregator": rule, "max_queries": 500, "max_answers": 250}
    )
    assert (
        plan.promise.guarantee.epsilon == pytest.approx(expected, rel=2e-3)
        and 0.15 < expected < 0.18
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sigma2": 1.0, "max_answers": 100}, "past the budget"),
        (
            {"aggregator": "lnmax", "sigma2": 100.0, "max_answers": 300},
            "past the budget",
        ),
        ({"aggregator": "confident", "sigma1": 0.5}, "whole budget"),
        ({"aggregator": "gnmax", "delta": None}, "needs a delta"),
        ({"aggregator": "gnmax", "threshold": 3}, "no threshold"),
        ({"aggregator": "best"}, "Unknown aggregator"),
        ({"epsilon": None}, "needs an epsilon"),
        ({"threshold": 5000}, "hardly ever"),
        ({"teachers": 5000}, "use fewer"),
        ({"max_queries": 5000}, "lower the caps"),
        ({"public": POOL, "validation_fraction": 0.1}, "Holding out"),
        ({"method": "alibi", "public": POOL}, "takes no public"),
        ({"method": "auto", "teachers": 5}, "it is for pate"),
        ({"method": "pate-fm"}, "uint8"),
        ({"votes": np.ones((1200, 3))}, "place of the labels"),
    ],
)
def test_bad_settings_touch_nothing(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(tmp_path / "a", **options)
    assert not list(tmp_path.iterdir())


def test_7_an_overlap_that_only_the_records_show_is_told_in_private(tmp_path):
    fit(tmp_path / "a", public=X[:200].copy())
    assert "public pool" in (tmp_path / "a.private/warnings.txt").read_text()
