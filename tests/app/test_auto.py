"""`auto`, and the methods that it and its users choose among."""

import collections

import numpy as np
import pytest
from helpers import Erasure, blobs, wedges
from scipy import special

import labeldp_jax as ldp
from labeldp_jax import features, labels, storage
from labeldp_jax.app.plans import choosing, mixing
from labeldp_jax.app.plans.base import DataInfo
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners import search as head

X, Y = wedges()
TEST = wedges(500, seed=1)


def fit(x=X, y=Y, **options):
    usual = {
        "classes": 3,
        "epsilon": 1.0,
        "test": TEST,
        "noise_seed": 0,
        "encoder": "whiten",
    }
    return ldp.fit(x, y, **usual | options)


@pytest.mark.parametrize(
    ("options", "method", "delta"),
    [
        ({"epsilon": 0.3}, "cluster-counts", 0),
        ({"delta": 1e-5}, "label-sums", 1e-5),
        ({"epsilon": 8, "delta": 1e-5}, "subset", 0),
        ({"epsilon": 3, "mechanism": Erasure(3)}, "alibi", 0),
        ({"epsilon": 2, "post_processing": "debiased"}, "alibi", 0),
        ({"model": "mlp", "epochs": 10}, "cluster-counts", 0),
        ({"encoder": None, "effort": "high"}, "staged-counts", 0),
    ],
)
def test_auto_chooses_explains_learns_and_is_saved_whole(
    tmp_path, options, method, delta
):
    result = fit(out=tmp_path / "run", **options)
    assert (
        result.report["chosen"]["method"] == method
        and result.report["chosen"]["reason"]
    )
    assert (result.guarantee.epsilon, result.guarantee.delta) == (
        options.get("epsilon", 1),
        delta,
    )
    assert result.report["test_accuracy"] > 0.85
    np.testing.assert_array_equal(
        ldp.load(tmp_path / "run").predict_proba(X), result.predict_proba(X)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lp-mst", "stages": 3},
        {"method": "lp-mst", "model": "mlp", "epochs": 10},
        {"method": "cluster-prior"},
        {"method": "cluster-counts", "validation_fraction": 0.2},
        {"method": "label-sums", "delta": 1e-5, "validation_fraction": 0.2},
    ],
    ids=str,
)
def test_no_label_is_released_for_more_than_epsilon(monkeypatch, options):
    """Adds up, row by row, what each release that read the row costs."""
    spent, touched = collections.Counter(), []
    draw_once, init = RunLabels._draw, RunLabels.__init__

    class Watched(np.ndarray):
        def __getitem__(self, rows):
            touched.extend(np.arange(len(self))[rows].tolist())
            return np.asarray(self)[rows]

    def watch(self, *arguments):
        init(self, *arguments)
        self._labels = self._labels.view(Watched)

    def draw_and_count(self, name, about, draw):
        release = draw_once(self, name, about, draw)
        epsilon = about.get("epsilon")
        if epsilon is None:
            event = ldp.accounting.GaussianEvent(
                about["stddev"], about["l2_sensitivity"]
            )
            ledger = ldp.accounting.Ledger("label", "replace-one").add(
                event, secret_noise=True
            )
            epsilon = ledger.guarantee(1e-5).epsilon
        while touched:
            spent[touched.pop()] += epsilon
        return release

    monkeypatch.setattr(RunLabels, "__init__", watch)
    monkeypatch.setattr(RunLabels, "_draw", draw_and_count)
    result = fit(epsilon=2.3, **options)
    assert not touched and len(spent) == len(X)
    np.testing.assert_allclose(list(spent.values()), 2.3)
    assert result.guarantee.epsilon == 2.3
    assert (
        result.report["test_accuracy"] > 0.9
        and result.report["validation"]["high"] > 0.9
    )


def test_a_cluster_prior_that_is_sure_still_teaches_the_model():
    result = fit(*blobs(6000), test=blobs(seed=1), method="cluster-prior", epsilon=0.5)
    assert result.report["test_accuracy"] > 0.9


def test_the_counts_of_a_run_have_the_stated_noise(tmp_path):
    x = np.random.default_rng(0).normal(size=(20_000, 2))
    options = {"method": "cluster-counts", "validation_fraction": 0, "epochs": 1}
    fit(x, np.zeros(len(x)), test=None, private_dir=tmp_path, **options)
    absent = storage.read_arrays(tmp_path / "counts.safetensors")["value"][:, 1:]
    assert absent.var() == pytest.approx(
        7.835, rel=0.15
    )  # That of scipy's dlaplace(0.5).


@pytest.mark.parametrize("options", [{}, {"delta": 1e-5}, {"epsilon": 8}], ids=str)
def test_the_ways_for_large_data_learn_too(monkeypatch, options):
    monkeypatch.setattr(head, "MAX_WORK", 1000)
    assert fit(**options).report["test_accuracy"] > 0.9


def test_a_network_is_averaged_in_where_the_head_falls_short(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "FEW_ROWS", 100)
    monkeypatch.setattr(choosing, "default_encoder", lambda info: "whiten")
    x = np.random.default_rng(0).normal(size=(800, 2))
    y = x[:, 0] * x[:, 1] > 0
    fit(x, y, classes=2, epsilon=8, test=None, encoder=None, out=tmp_path / "run")
    assert np.mean(ldp.load(tmp_path / "run").predict(x) == y) > 0.9


def test_at_a_high_effort_embeddings_get_a_network_beside_their_head():
    columns = features.ColumnMap.numbered(8, is_embedding=True)
    info = DataInfo(5000, labels.ClassSpace(np.arange(3)), (8,), "float32", columns)
    head, network = mixing.best_pipelines(choosing.Spec(effort=2), info)
    assert head.is_linear_head and isinstance(network.model, ldp.models.MLP)


def test_no_network_is_averaged_in_without_rows_to_weigh_it_by(monkeypatch):
    monkeypatch.setattr(choosing, "FEW_ROWS", 100)
    monkeypatch.setattr(choosing, "default_encoder", lambda info: "whiten")
    grouping = {"group": np.arange(3000) // 375, "max_rows_per_group": 375}
    result = fit(epsilon=3000, encoder=None, epochs=2, **grouping)
    assert "averaged_with" not in result.report["chosen"]


def test_skewed_classes_keep_their_rate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 3))
    y = rng.random(len(x)) < special.expit(1.5 * x[:, 0] - 3.5)
    assert fit(x, y, classes=2, test=None).predict_proba(x)[
        :, 1
    ].mean() == pytest.approx(y.mean(), rel=0.2)


def test_sharpening_keeps_the_class_shares():
    weights = np.random.default_rng(0).normal(size=(6, 3)).astype("f") / 8
    before, after = (
        special.softmax(X @ w[:-1] + w[-1], axis=1)
        for w in (weights, head.sharpen(weights, 2, X))
    )
    np.testing.assert_allclose(after.mean(0), before.mean(0), atol=0.01)
    assert after.max(1).mean() > before.max(1).mean() + 0.05


@pytest.mark.parametrize(
    "options", [{}, {"delta": 0.01}, {"epsilon": 1000}, {"epsilon": 0.001}], ids=str
)
def test_two_rows_and_extreme_epsilons_give_probabilities(options):
    probabilities = fit(X[:2], Y[:2], **options).predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(1), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "label-sums"}, "delta above 0"),
        ({"method": "cluster-counts", "encoder": "none"}, "fitted encoder"),
        ({"method": "cluster-counts", "mechanism": "rr"}, "takes no mechanism"),
        ({"method": "lp-mst", "validation_fraction": 0}, "hold out"),
        ({"stages": 2}, "takes no stages"),
        ({"effort": "huge"}, "effort must"),
        ({"encoder": "patches"}, "takes images"),
        ({"method": "cluster-counts", "epsilon": 1e-6}, "at least 2e-4"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    tmp_path, options, message
):
    with pytest.raises(ldp.errors.LabelDPError, match=message):
        fit(out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_a_head_on_flat_targets_is_as_sure_as_it_is_right():
    """With ten classes at epsilon 1, the mean target is nearly uniform."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=20_000)
    x = (6 * np.eye(10)[y] + rng.standard_normal((len(y), 10))).astype(np.float32)
    options = {"post_processing": "uniform-prior", "validation_fraction": 0.3}
    result = fit(x, y, classes=10, test=None, **options)
    assert np.mean(result.predict(x) == y) > 0.95
    assert result.predict_proba(x).max(1).mean() > 0.8
