"""A network on randomized labels, of which one class is rare."""

import numpy as np
import pytest
from sklearn import metrics

import labeldp_jax as ldp
from labeldp_jax.learners.rare_classes import RareClasses


@pytest.mark.parametrize("method", ["rr", "lp-mst"])
def test_unusual_rows_keep_their_chance_of_a_rare_class(method):
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=(20_000, 3))
    is_unusual = x[:, 0] > 6
    y = rng.random(len(x)) < np.where(is_unusual, 0.2, 0.001)
    model = ldp.models.MLP(2, widths=(32,))
    how = {"model": model, "encoder": "standardize", "epochs": 10, "noise_seed": 0}
    result = ldp.fit(x, y, classes=2, method=method, epsilon=1, **how)
    chances = result.predict_proba(x)[:, 1]
    assert metrics.roc_auc_score(is_unusual, chances) > 0.8
    assert chances.min() > 1e-5


@pytest.mark.parametrize("classes", [2, 100])
def test_noise_alone_makes_no_class_rare(classes):
    rng = np.random.default_rng(0)
    rr = ldp.mechanisms.RandomizedResponse(epsilon=1, num_classes=classes)
    for _ in range(20):  # The release of even classes is uniform.
        targets = ldp.learners.targets_of(rr, rng.integers(classes, size=5000))
        assert RareClasses.of(targets) is None
