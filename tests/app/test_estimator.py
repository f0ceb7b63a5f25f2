import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import blobs
from sklearn import base, exceptions, model_selection, pipeline, preprocessing, tree
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.utils import estimator_checks

import labeldp_jax as ldp
from labeldp_jax.app import estimator

RULED_OUT = {
    "check_classifiers_classes": "It expects classes_ to follow y, for three sets of labels.",
    "check_classifiers_train": "It expects two classes and then three of one estimator.",
}


class Told(ldp.LabelDPClassifier):
    """Is told the class set of each check. That would void a real guarantee."""

    def fit(self, X, y, sample_weight=None):
        self.classes = np.unique(y)
        return super().fit(X, y, sample_weight)


def wrapped(kind=ldp.LabelDPClassifier):
    return kind(4, epsilon=20.0, noise_seed=0, estimator=LogisticRegression())


@estimator_checks.parametrize_with_checks(
    [wrapped()], expected_failed_checks=lambda _: RULED_OUT
)
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", RULED_OUT)
def test_the_other_checks_fail_by_the_class_set_alone(name):
    check = getattr(estimator_checks, name)
    with pytest.raises((AssertionError, ldp.errors.DataError)):
        check("LabelDPClassifier", wrapped())
    check("Told", wrapped(Told))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "check_classifier_data_not_an_array",
        "check_classifiers_regression_target",
        "check_complex_data",
        "check_estimators_empty_data_messages",
        "check_estimators_pickle",
        "check_fit2d_predict1d",
        "check_n_features_in_after_fitting",
        "check_requires_y_none",
    ],
)
def test_our_own_methods_take_input_as_scikit_learn_expects(name):
    model = ldp.LabelDPClassifier(4, epsilon=20.0, noise_seed=0)
    getattr(estimator_checks, name)("LabelDPClassifier", model)


def test_it_has_the_feature_names_of_its_last_fit():
    x, y = blobs()
    model = ldp.LabelDPClassifier(3, epsilon=5.0, options={"encoder": "whiten"})
    for table, names in ((pd.DataFrame, "edcba"), (pa.table, "vwxyz")):
        model.fit(table(dict(zip(names, x.T, strict=True))), y)
        assert model.feature_names_in_.tolist() == [*names]
        assert model.n_features_in_ == 5
    assert not hasattr(model.fit(x, y), "feature_names_in_")


def test_an_error_shows_no_features():
    with pytest.raises(ldp.errors.DataError, match="Reshape your data") as caught:
        estimator._features([7777, 7777], is_checked=True)
    assert "7777" not in str(caught.value)


def test_our_own_methods_refuse_a_vector_as_scikit_learn_does():
    estimator_checks.check_fit1d("ours", ldp.LabelDPClassifier(4, epsilon=8.0))


def test_a_wrapped_pipeline_takes_a_list_of_texts():
    steps = pipeline.make_pipeline(CountVectorizer(), LogisticRegression())
    model = wrapped().set_params(estimator=steps).fit(["bad", "good"] * 20, [0, 1] * 20)
    assert model.predict(["good", "bad"]).tolist() == [1, 0]


def weighted(weights, place):
    if place == "search":
        grid = {"class_weight": [weights]}
        return model_selection.GridSearchCV(LogisticRegression(), grid, cv=2)
    inner = LogisticRegression(class_weight=weights)
    if place == "pipeline":
        return pipeline.make_pipeline(preprocessing.StandardScaler(), inner)
    return inner


@pytest.mark.parametrize("place", ["alone", "pipeline", "search"])
@pytest.mark.parametrize("classes", [[1, 0], ["yes", "no"], [7, 3]])
def test_class_weights_go_by_class(classes, place):
    rare, common = classes
    weights = {common: 1, rare: 20}
    x, y = np.zeros((100, 1)), [rare] * 20 + [common] * 80
    model = ldp.LabelDPClassifier(
        classes, epsilon=20.0, noise_seed=0, estimator=weighted(weights, place)
    ).fit(x, y)
    assert model.predict_proba(x[:1])[0, 1] == pytest.approx(400 / 480, abs=0.01)
    assert weights == {common: 1, rare: 20}


def test_a_weight_for_no_class_is_refused():
    inner = LogisticRegression(class_weight={"maybe": 2})
    with pytest.raises(ldp.errors.SettingsError, match="not all are classes"):
        wrapped().set_params(estimator=inner).fit(*blobs())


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


def test_a_fitted_pickle_holds_no_ids_and_no_model_of_an_earlier_fit():
    x, y = blobs()
    ids = y.argsort()  # Those of a table that was sorted by label.
    options = {"id": ids, "encoder": "whiten"}
    model = ldp.LabelDPClassifier(3, epsilon=5.0, options=options)
    assert ids.tobytes() in pickle.dumps(model)
    assert ids.tobytes() not in pickle.dumps(model.fit(x[ids], y[ids]))
    model.set_params(epsilon=0.1, estimator=LogisticRegression(), options=None)
    assert b"Result" in pickle.dumps(model)
    assert b"Result" not in pickle.dumps(model.fit(x, y))
    model.set_params(epsilon=5.0, estimator=None, options={"encoder": "whiten"})
    assert b"LogisticRegression" not in pickle.dumps(model.fit(x, y))
