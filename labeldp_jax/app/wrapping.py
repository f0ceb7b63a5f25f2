"""Wrapped estimators: another library's classifier or regressor, trained on noisy labels."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from sklearn import model_selection
from sklearn.base import BaseEstimator, clone
from sklearn.utils import _safe_indexing

from labeldp_jax import (
    accounting,
    data,
    errors,
    mechanisms,
    randomness,
)
from labeldp_jax.app import label_reading, weighting
from labeldp_jax.app.handover.calibration import Calibration, by_likelihood
from labeldp_jax.app.handover.correcting import MIN_ROWS, correct
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.history import History
from labeldp_jax.app.run.labels import Records
from labeldp_jax.app.run.private_run import PrivateRun
from labeldp_jax.data.label_checks import check_features
from labeldp_jax.data.label_readers import LabelReader, NumberReader
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.learners import search
from labeldp_jax.mechanisms.numbers import UNIT_GRID
from labeldp_jax.private_labels import Events
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts

_FOLDS = 3
_MIN_PROBABILITY = 1e-5
_CLASS_WEIGHTS = (
    "class_weight",
    "scale_pos_weight",
    "is_unbalance",
    "priors",
    "class_prior",
)


class Wrapped(NamedTuple):
    """A fitted classifier, which knows only the ranks of noisy classes in their sorted order.

    Attributes:
      ranks: The rank of each class.
      manifest: Describes the noise.
      tilt: What the estimator's class weights add to each logit.
      calibration: Of its estimates, if it could be cross-validated.
    """

    estimator: BaseEstimator
    guarantee: accounting.Guarantee
    ranks: np.ndarray
    manifest: Manifest
    tilt: np.ndarray
    calibration: Calibration | None = None

    def estimates(self, noisy: np.ndarray) -> np.ndarray:
        """Undoes the class weights and the noise in [rows, classes] of its probabilities."""
        return correct(_tilted(noisy, -self.tilt), self.manifest, clip=False)

    def predict_proba(self, x: object) -> np.ndarray:
        """Returns the estimator's probabilities, corrected for randomized response."""
        estimates = self.estimates(_probabilities(self.estimator, x, len(self.ranks)))
        if self.calibration is not None:
            estimates = self.calibration(estimates)
        return _tilted(estimates.clip(_MIN_PROBABILITY), self.tilt)[:, self.ranks]


def _probabilities(estimator: BaseEstimator, x: object, num_classes: int) -> np.ndarray:
    predicted = estimator.predict_proba(x)
    noisy = np.zeros((len(predicted), num_classes))
    noisy[:, estimator.classes_] = predicted
    return noisy


def _tilted(probabilities: np.ndarray, tilt: np.ndarray) -> np.ndarray:
    weighted = probabilities * np.exp(tilt)
    return weighted / weighted.sum(1, keepdims=True)


def _settings(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yields each of an estimator's parameters, with those in a search's grid."""
    yield name, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _settings(str(key), inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _settings(name, inner)


def _goes_by_position(estimator: BaseEstimator) -> bool:
    """Tells whether it takes a row's place among the others to mean something."""
    splits = (model_selection.TimeSeriesSplit, model_selection.PredefinedSplit)
    return any(
        isinstance(value, splits)
        or (name.endswith("cv") and isinstance(value, list | tuple))
        or (isinstance(value, str) and value == "precomputed")
        for name, value in _settings("", estimator.get_params())
    )


def _has_class_weights(estimator: BaseEstimator) -> bool:
    return any(
        name.endswith(_CLASS_WEIGHTS) and value is not None and value is not False
        for name, value in _settings("", estimator.get_params())
    )


def _taken(x: Any, rows: np.ndarray) -> Any:
    x = _safe_indexing(x, rows)
    return x.reset_index(drop=True) if hasattr(x, "iloc") else x


def _train(
    estimator: BaseEstimator, x: Any, y: np.ndarray, weights: np.ndarray | None
) -> BaseEstimator:
    return estimator.fit(
        x, y, **({} if weights is None else {"sample_weight": weights})
    )


def _calibrated(
    wrapped: Wrapped, x: Any, released: np.ndarray, weights: np.ndarray | None
) -> Wrapped:
    """Returns it with a calibration by the noisy labels, each predicted out of fold."""
    count = len(wrapped.ranks)
    sizes = np.bincount(released, minlength=count)
    # Dealing the rows of each class in turn leaves every class in each training set.
    folds = released.argsort(stable=True).argsort() % _FOLDS
    folds[sizes[released] < 2] = -1
    noisy = np.zeros((len(released), count))
    for fold in range(_FOLDS):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        own = None if weights is None else weights[train]
        fitted = _train(
            clone(wrapped.estimator), _taken(x, train), released[train], own
        )
        noisy[test] = _probabilities(fitted, _taken(x, test), count)
    noisy, released = noisy[folds >= 0], released[folds >= 0]
    weights = np.ones(len(noisy)) if weights is None else weights[folds >= 0]
    if _has_class_weights(wrapped.estimator):
        logits = np.log(noisy.clip(_MIN_PROBABILITY))
        totals = np.bincount(released, weights, count).clip(_MIN_PROBABILITY)
        wrapped = wrapped._replace(tilt=-search.matching_shift(logits, weights, totals))
    found = by_likelihood(
        wrapped.estimates(noisy), released, *wrapped.manifest.correction, weights
    )
    return wrapped._replace(calibration=found)


def _by_position(name: str, value: object, classes: np.ndarray) -> object:
    """Rewrites the class weights in a parameter, or in a search's grid of parameters."""
    if isinstance(value, list):
        return [_by_position(name, item, classes) for item in value]
    if not isinstance(value, dict):
        return value
    if not name.endswith("class_weight"):
        return {key: _by_position(str(key), v, classes) for key, v in value.items()}
    try:
        places = encode_labels([*value], classes).tolist()
    except errors.DataError:
        raise errors.SettingsError(
            f"{name} has the keys {[*value]}, and not all are classes. Correct them."
        ) from None
    return dict(zip(places, value.values(), strict=True))


def _weigh_by_position(estimator: BaseEstimator, classes: np.ndarray) -> None:
    """Rewrites class weights by class position, since the estimator is fitted to positions."""
    names = ("class_weight", "param_grid", "param_distributions")
    weights = {
        name: _by_position(name, value, classes)
        for name, value in estimator.get_params().items()
        if name.endswith(names) and isinstance(value, dict | list)
    }
    if weights:
        estimator.set_params(**weights)


class WrappedRegressor(NamedTuple):
    """A regressor that was fitted to unbiased noisy numbers."""

    estimator: BaseEstimator
    space: NumberReader
    guarantee: accounting.Guarantee

    def predict(self, x: object) -> np.ndarray:
        """Returns float[rows] of the estimator's predictions, clipped to the range."""
        return np.clip(self.estimator.predict(x), self.space.low, self.space.high)


def _prepare(
    estimator: BaseEstimator, x: Any, y: ArrayLike, space: LabelReader, allowed: Allowed
) -> None:
    """Checks the estimator, the host and the shapes, and rewrites any class weights."""
    if space.spellings is not None:
        if not hasattr(estimator, "predict_proba"):
            raise errors.SettingsError(
                f"{type(estimator).__name__} has no predict_proba to correct."
            )
        _weigh_by_position(estimator, np.sort(space.spellings))
    hosts.check_alone("Fitting a wrapped estimator", allowed)
    if np.shape(y)[:1] != (x.shape[0] if hasattr(x, "shape") else len(x),):
        raise errors.DataError("Each row of features needs one label.")


def _weights(
    estimator: BaseEstimator, given: ArrayLike | None, rows: int
) -> np.ndarray | None:
    """Returns the user's sample weights, if the estimator can take them."""
    if given is None:
        return None
    parameters = inspect.signature(estimator.fit).parameters
    is_search = hasattr(estimator, "cv") and hasattr(estimator, "estimator")
    if "sample_weight" not in parameters and not is_search:
        raise errors.SettingsError(
            f"{type(estimator).__name__} takes no sample_weight; leave it out."
        )
    return weighting.read(None, given, "weight", rows)


def _fitted(
    estimator: BaseEstimator,
    x: Any,
    release: np.ndarray,
    weights: np.ndarray | None,
    space: LabelReader,
    mechanism: mechanisms.Randomizer | mechanisms.NumberRandomizer,
    guarantee: accounting.Guarantee,
) -> Wrapped | WrappedRegressor:
    """Fits the estimator to the noisy labels `release`, and wraps it."""
    if isinstance(space, NumberReader):
        _train(estimator, x, space.unscaled(release.astype(float)), weights)
        return WrappedRegressor(estimator, space, guarantee)
    assert isinstance(mechanism, mechanisms.RandomizedResponse)
    assert space.spellings is not None
    ranks = space.spellings.argsort().argsort()
    _train(estimator, x, ranks[release], weights)
    manifest = Manifest("rr", mechanism.epsilon, tuple(range(len(ranks))), "", True)
    wrapped = Wrapped(estimator, guarantee, ranks, manifest, np.zeros(len(ranks)))
    if len(release) < MIN_ROWS or _goes_by_position(estimator):
        return wrapped
    try:
        return _calibrated(wrapped, x, ranks[release], weights)
    except ValueError as error:  # The model has been paid for, and must not be lost.
        message = f"The probabilities are not calibrated, since a fit to a fold failed: {error}"
        warnings.warn(message, errors.DataWarning, stacklevel=2)
        return wrapped


def _checkable(x: Any) -> object:
    """Returns an estimator's features in a form that can be checked for labels."""
    if not data.is_table(x):
        return x
    if not hasattr(x, "iloc"):
        return pa.table(x)
    # Such an estimator takes columns that our readers refuse: of any name, type or sparsity.
    dense = [
        (str(name), cells) for name, cells in x.items() if not hasattr(cells, "sparse")
    ]
    arrays = [
        pa.array(c if c.dtype.kind in "biufM" else c.astype(str)) for _, c in dense
    ]
    return pa.Table.from_arrays(arrays, [name for name, _ in dense]) if dense else None


def fit_to_release(
    estimator: BaseEstimator,
    x: Any,
    y: ArrayLike,
    manifest: Manifest,
    allowed: Allowed,
    sample_weight: ArrayLike | None,
) -> Wrapped | WrappedRegressor:
    """Fits `estimator` to labels that are randomized already, and spends nothing."""
    table = label_reading.with_release(x, y, manifest)
    _prepare(estimator, x, y, manifest.space, allowed)
    if data.is_table(x) and len(table.columns) == x.shape[1]:
        raise errors.DataError(
            f"The features hold labels, as {manifest.label!r}. Drop that column."
        )
    release, has_label = manifest.decode(table, allowed)
    if not has_label.all():
        raise errors.DataError("Some rows have no released label. Leave them out.")
    weights = _weights(estimator, sample_weight, len(release))
    return _fitted(
        estimator,
        x,
        release,
        weights,
        manifest.space,
        manifest.randomizer,
        manifest.guarantee,
    )


def fit(
    estimator: BaseEstimator,
    x: Any,
    y: ArrayLike,
    *,
    space: LabelReader,
    epsilon: float,
    noise_seed: int | None,
    allowed: Allowed,
    sample_weight: ArrayLike | None,
) -> Wrapped | WrappedRegressor:
    """Fits `estimator` to the rows in a secret order, since theirs may follow the labels."""
    _prepare(estimator, x, y, space, allowed)
    if _goes_by_position(estimator):
        raise errors.SettingsError(
            "The rows are shuffled in secret, which would scramble this estimator's splits or "
            "its precomputed kernel. Use plain folds and features; or randomize the labels "
            "with keep_order=True, and give their manifest."
        )
    mechanism = (
        mechanisms.OptimalUnbiased(epsilon=epsilon, grid=UNIT_GRID)
        if isinstance(space, NumberReader)
        else mechanisms.RandomizedResponse(epsilon=epsilon, num_classes=space.outputs)
    )
    features = _checkable(x)
    split = label_reading.with_labels(data.Split(features, None), y)
    labels = label_reading.read(split, None, space).y
    check_features(space, features, labels, allowed)
    if (weights := _weights(estimator, sample_weight, len(labels))) is not None:
        weighting.check(weights, "weight", labels, allowed)
    label = label_reading.name_of_series(y)
    run = PrivateRun(
        command="train",
        planned=RunBudget(mechanism.epsilon).plan(Events.of(mechanism)),
        noise_key=randomness.noise_key(noise_seed),
        history=History.of(features, labels, space, label, looks_back=False),
    )
    order_key = randomness.named_key(run.noise_key, "order")
    order = randomness.permutation(order_key, len(labels))
    x, weights = _taken(x, order), None if weights is None else weights[order]
    private_labels = run.pay().labels(Records(labels[order]), ["release"])
    release = private_labels.release("release", mechanism)
    return _fitted(estimator, x, release, weights, space, mechanism, run.guarantee)
