import pickle

import numpy as np
import pytest
from helpers import blobs
from sklearn import base, exceptions, pipeline, preprocessing, tree

import labeldp_jax as ldp


def test_it_clones_and_works_in_a_pipeline():
    x, y = blobs()
    names = np.array(["c", "a", "b"])
    model = ldp.LabelDPClassifier(
        ["c", "a", "b"], epsilon=5.0, noise_seed=0, options={"encoder": "whiten"}
    )
    steps = pipeline.make_pipeline(
        preprocessing.StandardScaler(), base.clone(model)
    ).fit(x, names[y])
    assert steps.score(x, names[y]) > 0.95 and steps.classes_.tolist() == [
        "a",
        "b",
        "c",
    ]
    assert steps[-1].guarantee_.epsilon == 5
    with pytest.raises(exceptions.NotFittedError):
        model.predict(x)


def test_a_wrapped_estimator_sees_noise_in_a_new_order_and_is_corrected():
    class Watched(tree.DecisionTreeClassifier):
        def fit(self, x, y):
            self.seen_ = x, y
            return super().fit(x, y)

    x = np.repeat([[0], [1]], 50_000, 0)
    y = np.random.default_rng(0).random(len(x)) < np.where(x[:, 0], 0.7, 0.1)
    model = ldp.LabelDPClassifier(
        2, epsilon=1.0, estimator=Watched(), noise_seed=0
    ).fit(x, y)
    np.testing.assert_allclose(
        model.predict_proba([[0], [1]])[:, 1], [0.1, 0.7], atol=0.015
    )
    rows, labels = model.estimator_.seen_
    assert 0.48 < rows[:50_000].mean() < 0.52
    assert labels[rows[:, 0] == 0].mean() == pytest.approx(
        (0.1 * np.e + 0.9) / (np.e + 1), abs=0.007
    )


def test_a_fitted_pickle_cannot_train_again_without_its_groups():
    x, y = blobs()
    options = {"group": np.arange(300) // 2, "encoder": "whiten"}
    model = ldp.LabelDPClassifier(3, epsilon=5.0, options=options)
    model = pickle.loads(pickle.dumps(model)).fit(x, y)  # As a parallel search does.
    assert model.guarantee_.protects == "user-labels"
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict_proba(x), model.predict_proba(x))
    with pytest.raises(ldp.errors.SettingsError, match="without its group"):
        copy.fit(x, y)


def test_a_fitted_pickle_holds_no_votes():
    x, y = blobs()
    votes = 900 * np.eye(3, dtype=int)[y] + 5
    options = {"votes": votes, "encoder": "whiten"}
    model = ldp.LabelDPClassifier(3, epsilon=5.0, method="pate", options=options)
    assert votes.tobytes() in pickle.dumps(model)
    assert votes.tobytes() not in pickle.dumps(model.fit(x, None))
