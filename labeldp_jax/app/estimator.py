"""The scikit-learn estimators `LabelDPClassifier` and `LabelDPRegressor`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import base, utils
from sklearn.utils.validation import check_is_fitted

from labeldp_jax import data, errors
from labeldp_jax.app import fitting, label_reading, reading, wrapping
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.result import Result
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    NumberReader,
)
from labeldp_jax.labels.class_values import Classes, encode_labels
from labeldp_jax.refusals import Allowed

_PRIVATE_OPTIONS = ("id", "group", "votes", "weight", "exposure")
_OPTIONAL_ATTRIBUTES = ("result_", "estimator_", "n_features_in_", "feature_names_in_")
_WITHHELD = "(withheld from the copy of a fitted model)"


def _is_private(option: str, value: object) -> bool:
    """Tells whether an option holds private data, and not just a column's or a file's name.

    An array with a value for each row is private, because its order can reveal labels.
    """
    return option in _PRIVATE_OPTIONS and not isinstance(
        value, str | os.PathLike | None
    )


def _has_rows(value: object) -> bool:
    return hasattr(value, "shape") or hasattr(value, "__len__")


def _features(x: Any, *, is_checked: bool) -> Any:
    """Returns `x` as scikit-learn accepts it. Tables and sources stay as they are.

    Args:
      is_checked: Whether to refuse a matrix that is not of finite numbers.
    """
    if data.is_tabular(x):
        return x
    if sparse.issparse(x):
        x = x.tocsr()
    elif not _has_rows(x):
        x = np.asarray(x)
    if not is_checked:
        return x
    try:
        if isinstance(x, list | tuple):
            x = np.asarray(x)
        # Images, and types such as bfloat16, are for `fit` alone to judge.
        if getattr(x, "ndim", 3) > 2 or getattr(x.dtype, "kind", None) == "V":
            return x
        return utils.check_array(x, accept_sparse=True, input_name="X")
    except ValueError as error:
        raise errors.DataError(_without_values(str(error))) from None


def _without_values(message: str) -> str:
    """Removes the array that scikit-learn prints in an error: it may hold private records."""
    first, *others = message.splitlines()
    advice = [line for line in others if line.startswith("Reshape your data")]
    return " ".join([first, *advice])


def _target(
    y: ArrayLike | None, classes: np.ndarray | None, *, is_needed: bool
) -> ArrayLike | None:
    """Returns `y` as a vector, or refuses its shape or type in scikit-learn's words."""
    if y is None and is_needed:
        raise errors.DataError(
            "Training requires y to be passed, but the target y is None."
        )
    if y is None or isinstance(y, str):
        return y
    labels = np.asarray(y)
    if labels.dtype.kind == "c":
        raise errors.DataError("Complex data not supported. Give real labels.")
    if labels.shape[1:] == (1,):
        return utils.column_or_1d(labels, warn=True)
    if classes is not None and labels.dtype.kind == "f" and labels.ndim == 1:
        try:
            encode_labels(labels, classes)
        except errors.DataError as error:
            raise errors.DataError(
                f"{error} A continuous target has no classes."
            ) from None
    return y if _has_rows(y) else labels


class _Estimator(base.BaseEstimator):
    """What the classifier and the regressor share."""

    epsilon: float | None
    delta: float | None
    method: str
    estimator: base.BaseEstimator | None
    seed: int
    noise_seed: int | None
    options: dict[str, Any] | None
    manifest: reading.ManifestOrPath | None
    allow: Sequence[str]

    _wrapping_method: ClassVar[str]

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = self.noise_seed is None
        tags.input_tags.sparse = True
        if isinstance(self.estimator, base.BaseEstimator):
            takes = utils.get_tags(self.estimator).input_tags
            tags.input_tags = dataclasses.replace(takes, pairwise=False)
        return tags

    def __getstate__(self) -> dict[str, object]:
        """Makes a fitted model safe to share. Workers still get all of an unfitted one."""
        state = dict(super().__getstate__())
        if self.options and hasattr(self, "guarantee_"):
            state["options"] = {
                name: _WITHHELD if _is_private(name, value) else value
                for name, value in self.options.items()
            }
        return state

    def _fit(
        self,
        X: object,
        y: ArrayLike | None,
        space: LabelReader,
        manifest: Manifest | None,
        sample_weight: ArrayLike | None,
        **label_options: Any,
    ) -> None:
        """Trains on labels of `space`, which `label_options` describe to `labeldp_jax.fit`."""
        for name, value in (self.options or {}).items():
            if isinstance(value, str) and value == _WITHHELD:
                raise errors.SettingsError(
                    f"This copy was saved without its {name}. Set it in options again."
                )
        has_labels = data.is_tabular(X) or "votes" in (self.options or {})
        y = _target(
            y, space.spellings, is_needed=self.estimator is not None or not has_labels
        )
        X = _features(X, is_checked=self.estimator is None)
        self._fitted: Any
        if self.estimator is None:
            if sample_weight is not None:
                label_options["weight"] = sample_weight
            self._fitted = self._fit_ours(X, y, manifest, label_options)
        else:
            self._fitted = self._fit_wrapped(X, y, space, manifest, sample_weight)
        self._set_attributes(X)

    def _fit_ours(
        self,
        X: object,
        y: ArrayLike | None,
        manifest: Manifest | None,
        label_options: dict[str, Any],
    ) -> Result:
        options = {"allow": self.allow, **(self.options or {})}
        if manifest is not None:
            options["manifest"] = manifest
            if data.is_table(X) and not isinstance(y, str | None):
                X, y = label_reading.with_release(X, y, manifest), None
        if "weight" in options and "weight" in label_options:
            raise errors.SettingsError(
                "Give sample_weight or the option weight, not both."
            )
        return fitting.fit(
            X,
            y,
            epsilon=self.epsilon,
            delta=self.delta,
            method=self.method,
            seed=self.seed,
            noise_seed=self.noise_seed,
            **label_options,
            **options,
        )

    def _fit_wrapped(
        self,
        X: object,
        y: ArrayLike | None,
        space: LabelReader,
        manifest: Manifest | None,
        sample_weight: ArrayLike | None,
    ) -> wrapping.Wrapped | wrapping.WrappedRegressor:
        if self.method not in ("auto", self._wrapping_method) or self.options:
            raise errors.SettingsError(
                f"An estimator is trained by the method {self._wrapping_method}, with no "
                "options."
            )
        assert y is not None
        estimator = base.clone(self.estimator)
        allowed = Allowed.of(self.allow)
        if manifest is not None:
            reading.check_paid(manifest, self.epsilon, self.noise_seed)
            return wrapping.fit_to_release(
                estimator, X, y, manifest, allowed, sample_weight
            )
        return wrapping.fit(
            estimator,
            X,
            y,
            space=space,
            epsilon=cast(float, self.epsilon),  # The mechanism refuses None.
            noise_seed=self.noise_seed,
            allowed=allowed,
            sample_weight=sample_weight,
        )

    def _set_attributes(self, X: Any) -> None:
        """Describes the latest fit alone: `guarantee_` does not cover an earlier fit's model."""
        for earlier in _OPTIONAL_ATTRIBUTES:
            self.__dict__.pop(earlier, None)
        self.guarantee_ = self._fitted.guarantee
        if self.estimator is None:
            self.result_ = self._fitted
        else:
            self.estimator_ = self._fitted.estimator
        if len(getattr(X, "shape", ())) == 2:
            self.n_features_in_ = X.shape[1]
        if data.is_table(X):
            names = [*(X.column_names if isinstance(X, pa.Table) else X.columns)]
            if all(isinstance(name, str) for name in names):
                self.feature_names_in_ = np.array(names, object)

    def _checked(self, X: Any) -> object:
        """Returns `X` for prediction, and checks the width of a matrix against training's.

        A table's columns are found by name, and a wrapped estimator makes its own checks.
        """
        is_counted = self.estimator is None and hasattr(self, "n_features_in_")
        X = _features(X, is_checked=is_counted)
        is_matrix = not data.is_tabular(X) and len(getattr(X, "shape", ())) == 2
        if is_counted and is_matrix and X.shape[1] != self.n_features_in_:
            raise errors.DataError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return X


class LabelDPClassifier(base.ClassifierMixin, _Estimator):
    """Trains a classifier with label differential privacy, as a scikit-learn estimator.

    Every `fit` draws new noise, and so spends `epsilon` again. Whatever else reads the true
    labels voids the guarantee: a grid search's scores, stratified folds, and supervised steps
    such as TargetEncoder. To tune hyperparameters, randomize the labels once with
    `labeldp_jax.randomize`, and pass its `manifest` here.

    >>> from sklearn.linear_model import LogisticRegression
    >>> model = LabelDPClassifier(["no", "yes"], epsilon=1.0, estimator=LogisticRegression())
    >>> print(model.fit(np.arange(200).reshape(-1, 1), ["no", "yes"] * 100).guarantee_)
    epsilon = 1, delta = 0 for each label (replace-one)

    Args:
      classes: The public set of classes. `classes_` has it sorted, as scikit-learn expects.
      epsilon: The privacy budget that one `fit` spends.
      delta: See `labeldp_jax.fit`, which also describes `method`, `seed` and `noise_seed`.
      estimator: Another classifier, to train on labels from randomized response. Its
        probabilities are corrected for that noise, and calibrated by three more fits. It sees
        the classes in sorted order, and the keys of its `class_weight` are classes.
      options: Further arguments of `labeldp_jax.fit`. A fitted model's pickle leaves out the
        arrays of `id`, `group`, `votes`, `weight` and `exposure`, which can tell labels.
      manifest: If `y` is randomized already, the `Manifest` from `labeldp_jax.randomize`, or
        its path. `fit` then spends nothing, and needs neither `classes` nor `epsilon`. `X` must
        be the table that was handed over, by which the labels are verified.
      allow: The names of refusals to overrule; see `labeldp_jax.fit`. With "unverified-release"
        you vouch for labels that come with a plain array.

    Attributes:
      feature_names_in_: The names of a table's columns, if all are text.
      n_features_in_: The number of columns of a table or a matrix.
    """

    _wrapping_method = "rr"

    def __init__(
        self,
        classes: Classes | None = None,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        method: str = "auto",
        estimator: base.BaseEstimator | None = None,
        seed: int = 0,
        noise_seed: int | None = None,
        options: dict[str, Any] | None = None,
        manifest: reading.ManifestOrPath | None = None,
        allow: Sequence[str] = (),
    ) -> None:
        self.classes = classes
        self.epsilon = epsilon
        self.delta = delta
        self.method = method
        self.estimator = estimator
        self.seed = seed
        self.noise_seed = noise_seed
        self.options = options
        self.manifest = manifest
        self.allow = allow

    def fit(
        self, X: object, y: ArrayLike | None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Trains the classifier on the public features `X` and the private labels `y`.

        It sets `guarantee_`, `classes_`, and either `result_` or, with an `estimator`,
        `estimator_`. Any `sample_weight` is public, so it must not depend on the labels.
        """
        manifest = reading.find_manifest(None, self.manifest)
        if manifest is not None and manifest.space.kind != ClassReader.kind:
            raise errors.SettingsError(
                f"The release has {manifest.space.kind}, not classes."
            )
        declared = reading.Reading().space(self.classes, manifest)
        _, space = reading.with_space(data.Dataset(data.Split(X, None)), declared)
        classes = space.spellings
        assert classes is not None
        self._fit(X, y, space, manifest, sample_weight, classes=classes)
        self._order = np.argsort(classes)
        self.classes_ = classes[self._order]
        return self

    def predict_proba(self, X: object) -> np.ndarray:
        """Returns the class probabilities, as [rows, classes] in the order of `classes_`."""
        check_is_fitted(self)
        return self._fitted.predict_proba(self._checked(X))[:, self._order]

    def predict(self, X: object) -> np.ndarray:
        """Returns the most probable class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class LabelDPRegressor(base.RegressorMixin, _Estimator):
    """Trains a regressor with label differential privacy, as a scikit-learn estimator.

    Every `fit` spends `epsilon` again. `LabelDPClassifier` describes the other arguments.

    >>> x = np.linspace(0, 1, 2000).reshape(-1, 1)
    >>> model = LabelDPRegressor((0, 100), epsilon=2.0).fit(x, 100 * x[:, 0])
    >>> bool(model.score(x, 100 * x[:, 0]) > 0.8)
    True

    Args:
      range: The public bounds of the labels, which are clipped to them.
      loss: "squared" (default) or "poisson".
      estimator: Another regressor, to train on unbiased noisy labels. Those can lie outside
        the range and below 0, so it must use squared loss.
    """

    _wrapping_method = "unbiased"

    def __init__(
        self,
        range: tuple[float, float] | None = None,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        method: str = "auto",
        loss: str | None = None,
        estimator: base.BaseEstimator | None = None,
        seed: int = 0,
        noise_seed: int | None = None,
        options: dict[str, Any] | None = None,
        manifest: reading.ManifestOrPath | None = None,
        allow: Sequence[str] = (),
    ) -> None:
        self.range = range
        self.epsilon = epsilon
        self.delta = delta
        self.method = method
        self.loss = loss
        self.estimator = estimator
        self.seed = seed
        self.noise_seed = noise_seed
        self.options = options
        self.manifest = manifest
        self.allow = allow

    def fit(
        self, X: object, y: ArrayLike | None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Trains the regressor on the public features `X` and the private labels `y`.

        It sets `guarantee_`, and either `result_` or, with an `estimator`, `estimator_`.
        Any `sample_weight` is public, so it must not depend on the labels.
        """
        manifest = reading.find_manifest(None, self.manifest)
        space = reading.Reading(range=self.range, loss=self.loss).space(None, manifest)
        if not isinstance(space, NumberReader):
            raise errors.SettingsError(
                "The range is public, so it is never read from the labels. Give it, as in "
                "range=(0, 100)."
            )
        if self.estimator is not None and self.loss is not None:
            raise errors.SettingsError(
                "An estimator has a loss of its own; leave it out."
            )
        self._fit(
            X, y, space, manifest, sample_weight, range=self.range, loss=self.loss
        )
        return self

    def predict(self, X: object, exposure: ArrayLike | None = None) -> np.ndarray:
        """Returns the predicted mean of each row's label.

        Give the rows' `exposure` if training had that option as an array.
        """
        check_is_fitted(self)
        if exposure is None:
            return self._fitted.predict(self._checked(X))
        if self.estimator is not None:
            raise errors.SettingsError("A wrapped estimator takes no exposure.")
        return self.result_.predict(self._checked(X), exposure=exposure)
