"""Other libraries' models on randomized labels: wrapped, corrected, or under our objective."""

import pickle

import jax
import lightgbm
import numpy as np
import pytest
from scipy import special
from sklearn import ensemble, linear_model, metrics, model_selection, neighbors, svm

import labeldp_jax as ldp
from labeldp_jax import errors
from labeldp_jax.methods import Manifest

MANIFEST = Manifest("rr", 1.0, (0, 1), "label", secret_noise=True)
QUIET = {"verbose": -1, "n_jobs": 1}


def rare(rows, seed):
    """About 1% are positive."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    return x, np.int32(rng.random(rows) < special.expit(1.5 * x[:, 0] - 5.6))


def flipped(y):
    return y ^ (np.random.default_rng(5).random(len(y)) < 1 / (1 + np.e))


X, Y = rare(40_000, 0)
TEST_X, TEST_Y = rare(40_000, 1)
CONSTANT = metrics.log_loss(TEST_Y, np.full(len(TEST_Y), Y.mean()))
ERROR_OF_RATE = 0.96 / len(Y) ** 0.5  # That of randomized response at epsilon 1.


def overfitting():
    return lightgbm.LGBMClassifier(n_estimators=40, learning_rate=0.5, **QUIET)


def test_a_wrapped_booster_is_calibrated_on_a_rare_class():
    model = ldp.LabelDPClassifier(2, epsilon=1, noise_seed=0, estimator=overfitting())
    found = model.fit(X, Y).predict_proba(TEST_X)[:, 1]
    assert found.mean() == pytest.approx(Y.mean(), abs=2 * ERROR_OF_RATE)
    assert metrics.log_loss(TEST_Y, found) < 1.1 * CONSTANT
    assert model.predict_proba(TEST_X[:1])[0, 1] == pytest.approx(found[0])


def test_correct_calibrates_a_rare_class_where_clipping_would_not():
    noisy = flipped(Y)
    learnt = overfitting().fit(X, noisy).predict_proba(TEST_X)[:, 1]
    estimates = ldp.correct(learnt, MANIFEST, clip=False)
    assert estimates.clip(0, 1).mean() > 5 * Y.mean()
    assert ldp.correct(learnt, MANIFEST).mean() == pytest.approx(
        estimates.mean(), rel=0.05
    )

    unseen = model_selection.cross_val_predict(
        overfitting(), X, noisy, cv=3, method="predict_proba"
    )
    found = ldp.correct(learnt, MANIFEST, held_out=(unseen, noisy))
    assert found.mean() == pytest.approx(Y.mean(), abs=2 * ERROR_OF_RATE)
    assert metrics.log_loss(TEST_Y, found) < 1.1 * CONSTANT


@pytest.mark.parametrize("classes", [2, 4])
def test_the_right_probabilities_of_noisy_labels_give_the_true_ones(classes):
    rng = np.random.default_rng(0)
    manifest = Manifest("rr", 2.0, tuple(range(classes)), "label", secret_noise=True)
    true = rng.dirichlet(np.ones(classes), 30_000)
    noisy = (true * np.expm1(2) + 1) / (np.expm1(2) + classes)
    released = (np.log(noisy) + rng.gumbel(size=noisy.shape)).argmax(1)
    assert ldp.correct(noisy, manifest) == pytest.approx(true, abs=2e-4)
    calibrated = ldp.correct(noisy, manifest, held_out=(noisy, released))
    assert np.abs(calibrated - true).mean() < 0.01


def test_a_model_that_cannot_be_fitted_to_a_fold_is_kept():
    model = ldp.LabelDPClassifier(
        2, epsilon=1, estimator=neighbors.KNeighborsClassifier(100)
    )
    with pytest.warns(errors.DataWarning, match="not calibrated"):
        model.fit(X[:120], Y[:120])
    assert model.predict_proba(X[:3]).shape == (3, 2)


def test_a_wrapped_estimator_sees_the_classes_in_sorted_order():
    x = np.random.default_rng(0).normal(size=(2000, 1))
    y = np.where(x[:, 0] > 0, "yes", "no")
    rising = ensemble.HistGradientBoostingClassifier(max_iter=10, monotonic_cst=[1])
    model = ldp.LabelDPClassifier(
        ["yes", "no"], epsilon=2, noise_seed=0, estimator=rising
    )
    assert model.fit(x, y).score(x, y) > 0.95


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LogisticRegressionCV(cv=model_selection.TimeSeriesSplit()),
        model_selection.GridSearchCV(
            linear_model.LogisticRegression(),
            {},
            cv=model_selection.PredefinedSplit([0, 1] * 100),
        ),
        linear_model.RidgeCV(cv=[(np.arange(100), np.arange(100, 200))]),
        svm.SVR(kernel="precomputed"),
    ],
)
def test_an_estimator_that_goes_by_the_rows_places_is_refused(estimator):
    if hasattr(estimator, "predict_proba"):
        model = ldp.LabelDPClassifier(2, epsilon=1, estimator=estimator)
    else:
        model = ldp.LabelDPRegressor((0, 1), epsilon=1, estimator=estimator)
    with pytest.raises(errors.SettingsError, match="shuffled in secret"):
        model.fit(X[:200] @ X[:200].T, Y[:200])


@pytest.mark.parametrize("classes", [2, 3])
def test_the_objective_has_the_likelihoods_gradient_and_fisher_information(classes):
    objective = ldp.objective(Manifest("rr", 1.0, tuple(range(classes)), "y", True))
    logits = np.random.default_rng(0).normal(size=(5, classes))
    logits[:, 0] = 0
    scores = logits[:, 1] if classes == 2 else logits

    def released(logits):
        return (jax.nn.softmax(logits) * np.expm1(1) + 1) / (np.expm1(1) + classes)

    fisher = np.zeros_like(logits)
    for label in range(classes):
        labels = np.full(5, label)
        wanted = jax.grad(lambda z, c=label: -jax.numpy.log(released(z)[:, c]).sum())(
            logits
        )
        gradient, hessian = pickle.loads(pickle.dumps(objective))(labels, scores)
        assert gradient == pytest.approx(
            np.asarray(wanted[:, 1] if classes == 2 else wanted), abs=1e-6
        )
        loss = -np.log(released(logits)[:, label]).mean()
        assert objective.loss(labels, scores) == pytest.approx(loss, rel=1e-5)
        fisher += released(logits)[:, [label]] * wanted**2
    assert hessian == pytest.approx(
        np.asarray(fisher[:, 1] if classes == 2 else fisher), abs=1e-6
    )


def test_both_of_lightgbms_interfaces_learn_the_true_rate_by_the_objective():
    x = np.repeat([[0.0], [1.0]], 10_000, 0)
    noisy = flipped(np.int32(np.arange(20_000) % 10 < np.where(x[:, 0], 6, 1)))
    weights = np.random.default_rng(0).uniform(1, 2, 20_000)
    settings = {"objective": ldp.objective(MANIFEST), **QUIET}
    native = lightgbm.train(settings, lightgbm.Dataset(x, noisy, weight=weights))
    fitted = lightgbm.LGBMClassifier(**settings).fit(x, noisy, sample_weight=weights)
    logits = native.predict([[0], [1]])
    assert special.expit(logits) == pytest.approx([0.1, 0.6], abs=0.03)
    assert fitted.predict([[0], [1]], raw_score=True) == pytest.approx(logits)


def test_the_objective_refuses_labels_that_are_not_of_its_release():
    with pytest.raises(errors.DataError, match="has 2 classes"):
        ldp.objective(MANIFEST)(np.array([1, 2]), np.zeros(2))
    with pytest.raises(errors.SettingsError, match="by rr"):
        ldp.objective(Manifest("subset", 1.0, (0, 1, 2), "y", True))
