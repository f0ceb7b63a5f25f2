"""Wrapped estimators: another library's classifier or regressor, trained on noisy labels."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing

from labeldp_jax import (
    accounting,
    data,
    errors,
    mechanisms,
    randomness,
)
from labeldp_jax.app import label_reading
from labeldp_jax.app.handover.correcting import correct
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.history import History
from labeldp_jax.app.run.labels import Records
from labeldp_jax.app.run.private_run import PrivateRun
from labeldp_jax.data.label_checks import check_features
from labeldp_jax.data.label_readers import LabelReader, NumberReader
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.mechanisms.numbers import UNIT_GRID
from labeldp_jax.private_labels import Events
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts


class Wrapped(NamedTuple):
    """A fitted classifier, which knows only the positions of noisy classes."""

    estimator: BaseEstimator
    mechanism: mechanisms.RandomizedResponse
    guarantee: accounting.Guarantee

    def predict_proba(self, x: object) -> np.ndarray:
        """Returns the estimator's probabilities, corrected for randomized response."""
        predicted = self.estimator.predict_proba(x)
        noisy = np.zeros((len(predicted), self.mechanism.num_classes))
        noisy[:, self.estimator.classes_] = predicted
        classes = tuple(range(self.mechanism.num_classes))
        return correct(noisy, Manifest("rr", self.mechanism.epsilon, classes, "", True))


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
        _weigh_by_position(estimator, space.spellings)
    hosts.check_alone("Fitting a wrapped estimator", allowed)
    if np.shape(y)[:1] != (x.shape[0] if hasattr(x, "shape") else len(x),):
        raise errors.DataError("Each row of features needs one label.")


def _fitted(
    estimator: BaseEstimator,
    x: Any,
    release: np.ndarray,
    space: LabelReader,
    mechanism: mechanisms.Randomizer | mechanisms.NumberRandomizer,
    guarantee: accounting.Guarantee,
) -> Wrapped | WrappedRegressor:
    """Fits the estimator to the noisy labels `release`, and wraps it."""
    if isinstance(space, NumberReader):
        estimator.fit(x, space.unscaled(release.astype(float)))
        return WrappedRegressor(estimator, space, guarantee)
    assert isinstance(mechanism, mechanisms.RandomizedResponse)
    estimator.fit(x, release)
    return Wrapped(estimator, mechanism, guarantee)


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
    estimator: BaseEstimator, x: Any, y: ArrayLike, manifest: Manifest, allowed: Allowed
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
    return _fitted(
        estimator, x, release, manifest.space, manifest.randomizer, manifest.guarantee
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
) -> Wrapped | WrappedRegressor:
    """Fits `estimator` to the rows in a secret order, since theirs may follow the labels."""
    _prepare(estimator, x, y, space, allowed)
    mechanism = (
        mechanisms.OptimalUnbiased(epsilon=epsilon, grid=UNIT_GRID)
        if isinstance(space, NumberReader)
        else mechanisms.RandomizedResponse(epsilon=epsilon, num_classes=space.outputs)
    )
    features = _checkable(x)
    split = label_reading.with_labels(data.Split(features, None), y)
    labels = label_reading.read(split, None, space).y
    check_features(space, features, labels, allowed)
    label = label_reading.name_of_series(y)
    run = PrivateRun(
        command="train",
        planned=RunBudget(mechanism.epsilon).plan(Events.of(mechanism)),
        noise_key=randomness.noise_key(noise_seed),
        history=History.of(features, labels, space, label, looks_back=False),
    )
    order_key = randomness.named_key(run.noise_key, "order")
    order = randomness.permutation(order_key, len(labels))
    x = _safe_indexing(x, order)
    x = x.reset_index(drop=True) if hasattr(x, "iloc") else x
    private_labels = run.pay().labels(Records(labels[order]), ["release"])
    release = private_labels.release("release", mechanism)
    return _fitted(estimator, x, release, space, mechanism, run.guarantee)
