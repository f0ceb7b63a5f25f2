"""Trains someone else's classifier or regressor on randomized labels."""

from typing import Any, NamedTuple

import numpy as np

from labeldp_jax import (
    accounting,
    data,
    errors,
    mechanisms,
    randomness,
)
from labeldp_jax.app import reading
from labeldp_jax.app.handover.correcting import correct
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.run import bills, history
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import Records, RunLabels
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.base import Progress
from labeldp_jax.data.label_checks import check_features
from labeldp_jax.data.label_readers import LabelReader, NumberReader
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.mechanisms.numbers import UNIT_GRID
from labeldp_jax.private_labels import Events
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts


class Wrapped(NamedTuple):
    """A fitted classifier, which knows only the positions of noisy classes."""

    estimator: Any
    mechanism: mechanisms.RandomizedResponse
    guarantee: accounting.Guarantee

    def predict_proba(self, x: Any) -> np.ndarray:
        """Returns the estimator's probabilities, corrected for randomized response."""
        seen = self.estimator.predict_proba(x)
        noisy = np.zeros((len(seen), self.mechanism.num_classes))
        noisy[:, self.estimator.classes_] = seen
        classes = tuple(range(self.mechanism.num_classes))
        return correct(noisy, Manifest("rr", self.mechanism.epsilon, classes, "", True))


def _by_position(name: str, value: Any, classes: np.ndarray) -> Any:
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


def _weigh_by_position(estimator: Any, classes: np.ndarray) -> None:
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

    estimator: Any
    space: NumberReader
    guarantee: accounting.Guarantee

    def predict(self, x: Any) -> np.ndarray:
        """Keeps its predictions within the range."""
        return np.clip(self.estimator.predict(x), self.space.low, self.space.high)


def _prepare(
    estimator: Any, x: Any, y: Any, space: LabelReader, allowed: Allowed
) -> None:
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
    estimator: Any,
    x: Any,
    release: np.ndarray,
    space: LabelReader,
    mechanism: Any,
    guarantee: accounting.Guarantee,
) -> Wrapped | WrappedRegressor:
    if isinstance(space, NumberReader):
        estimator.fit(x, space.unscaled(release.astype(float)))
        return WrappedRegressor(estimator, space, guarantee)
    estimator.fit(x, release)
    return Wrapped(estimator, mechanism, guarantee)


def fit_to_release(
    estimator: Any, x: Any, y: Any, manifest: Manifest, allowed: Allowed
) -> Wrapped | WrappedRegressor:
    """Fits `estimator` to labels that are randomized already, and spends nothing."""
    table = reading.with_release(x, y, manifest)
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
    estimator: Any,
    x: Any,
    y: Any,
    *,
    space: LabelReader,
    epsilon: float,
    noise_seed: int | None,
    allowed: Allowed,
) -> Wrapped | WrappedRegressor:
    """Fits `estimator` to the rows in a secret order, since theirs may follow the labels."""
    from sklearn.utils import _safe_indexing

    _prepare(estimator, x, y, space, allowed)
    mechanism = (
        mechanisms.OptimalUnbiased(epsilon=epsilon, grid=UNIT_GRID)
        if isinstance(space, NumberReader)
        else mechanisms.RandomizedResponse(epsilon=epsilon, num_classes=space.outputs)
    )
    labels = space.encode(y, name="label")
    features = reading.features_of(x)
    check_features(space, features, labels, allowed)
    key = randomness.noise_key(noise_seed)
    order = randomness.permutation(randomness.named_key(key, "order"), len(labels))
    x = _safe_indexing(x, order)
    planned = RunBudget(mechanism.epsilon).plan(Events.of(mechanism))
    vault = RunLabels(Records(labels[order]), planned, ["release"], key)
    past = history.History.of(
        features, labels, space, reading.name_of_series(y), looks_back=False
    )
    bill = bills.Bill(vault.guarantee(), {"command": "train"}, past)
    bill.pay(RunStore(), Progress())
    release = vault.release("release", mechanism)
    x = x.reset_index(drop=True) if hasattr(x, "iloc") else x
    return _fitted(estimator, x, release, space, mechanism, vault.guarantee())
