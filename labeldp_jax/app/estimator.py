"""Defines the scikit-learn estimators `LabelDPClassifier` and `LabelDPRegressor`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn import base, utils
from sklearn.utils.validation import check_is_fitted

from labeldp_jax import data, errors
from labeldp_jax.app import conventions, fitting, inputs, reading, wrapping
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.result import Result
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    NumberReader,
)
from labeldp_jax.labels.class_values import Classes, class_values
from labeldp_jax.refusals import Allowed

_PRIVATE_OPTIONS = ("group", "votes")
_WITHHELD = "(withheld from the copy of a fitted model)"


def _is_private(option: str, value: object) -> bool:
    """Tells whether an option holds private data, and not just a column's or a file's name.

    An array of groups is private, because its order can reveal labels.
    """
    return option in _PRIVATE_OPTIONS and not isinstance(
        value, str | os.PathLike | None
    )


class _Estimator(base.BaseEstimator):
    """What the classifier and the regressor share."""

    epsilon: float | None
    delta: float | None
    method: str
    estimator: Any
    seed: int
    noise_seed: int | None
    options: dict[str, Any] | None
    manifest: Manifest | str | os.PathLike[str] | None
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

    def __getstate__(self) -> dict[str, Any]:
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
        X: Any,
        y: Any,
        space: LabelReader,
        manifest: Manifest | None,
        **named: Any,
    ) -> None:
        """Trains on labels of `space`, which `labeldp_jax.fit` knows by the arguments `named`."""
        for name, value in (self.options or {}).items():
            if isinstance(value, str) and value == _WITHHELD:
                raise errors.SettingsError(
                    f"This copy was saved without its {name}. Set it in options again."
                )
        has_labels = data.is_tabular(X) or "votes" in (self.options or {})
        y = conventions.target(
            y, space.spellings, is_needed=self.estimator is not None or not has_labels
        )
        X = conventions.features(X, is_checked=self.estimator is None)
        self._fitted: Any
        if self.estimator is None:
            self._fitted = self.result_ = self._fit_ours(X, y, manifest, named)
        else:
            self._fitted = self._fit_wrapped(X, y, space, manifest)
            self.estimator_ = self._fitted.estimator
        self.guarantee_ = self._fitted.guarantee
        self._note_columns(X)

    def _fit_ours(
        self, X: Any, y: Any, manifest: Manifest | None, named: dict[str, Any]
    ) -> Result:
        options = {"allow": self.allow, **(self.options or {})}
        if manifest is not None:
            options["manifest"] = manifest
            if data.is_table(X) and not isinstance(y, str | None):
                X, y = reading.with_release(X, y, manifest), None
        return fitting.fit(
            X,
            y,
            epsilon=self.epsilon,
            delta=self.delta,
            method=self.method,
            seed=self.seed,
            noise_seed=self.noise_seed,
            **named,
            **options,
        )

    def _fit_wrapped(
        self, X: Any, y: Any, space: LabelReader, manifest: Manifest | None
    ) -> wrapping.Wrapped | wrapping.WrappedRegressor:
        if self.method not in ("auto", self._wrapping_method) or self.options:
            raise errors.SettingsError(
                f"An estimator is trained by the method {self._wrapping_method}, with no "
                "options."
            )
        estimator, allowed = base.clone(self.estimator), Allowed.of(self.allow)
        if manifest is not None:
            reading.check_paid(manifest, self.epsilon, self.noise_seed)
            return wrapping.fit_to_release(estimator, X, y, manifest, allowed)
        epsilon: Any = self.epsilon
        return wrapping.fit(
            estimator,
            X,
            y,
            space=space,
            epsilon=epsilon,
            noise_seed=self.noise_seed,
            allowed=allowed,
        )

    def _note_columns(self, X: Any) -> None:
        for earlier in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(earlier, None)
        if len(getattr(X, "shape", ())) == 2:
            self.n_features_in_ = X.shape[1]
        if data.is_table(X):
            names = [*(X.column_names if isinstance(X, pa.Table) else X.columns)]
            if all(isinstance(name, str) for name in names):
                self.feature_names_in_ = np.array(names, object)

    def _checked(self, X: Any) -> Any:
        """Returns `X` for prediction, and checks the width of a matrix against training's.

        A table's columns are found by name, and a wrapped estimator makes its own checks.
        """
        is_counted = self.estimator is None and hasattr(self, "n_features_in_")
        X = conventions.features(X, is_checked=is_counted)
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
        probabilities are corrected for that noise. The keys of its `class_weight` are classes.
      options: Further arguments of `labeldp_jax.fit`. Arrays of `group` and `votes` are
        private, so a fitted model's pickle leaves them out.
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
        estimator: Any = None,
        seed: int = 0,
        noise_seed: int | None = None,
        options: dict[str, Any] | None = None,
        manifest: Manifest | str | os.PathLike[str] | None = None,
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

    def fit(self, X: Any, y: Any) -> Self:
        """Trains the classifier on the public features `X` and the private labels `y`.

        It sets `guarantee_`, `classes_`, and either `result_` or, with an `estimator`,
        `estimator_`.
        """
        manifest = reading.find_manifest(None, self.manifest)
        if manifest is not None and manifest.space.kind != ClassReader.kind:
            raise errors.SettingsError(
                f"The release has {manifest.space.kind}, not classes."
            )
        named = inputs.with_classes(
            data.Dataset(data.Split(X, None)), self.classes, manifest
        )
        given = class_values(named.classes)  # type: ignore[arg-type]
        self._fit(X, y, ClassReader(given), manifest, classes=given)
        self._order = np.argsort(given)
        self.classes_ = given[self._order]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the class probabilities, as [rows, classes] in the order of `classes_`."""
        check_is_fitted(self)
        return self._fitted.predict_proba(self._checked(X))[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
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
        estimator: Any = None,
        seed: int = 0,
        noise_seed: int | None = None,
        options: dict[str, Any] | None = None,
        manifest: Manifest | str | os.PathLike[str] | None = None,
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

    def fit(self, X: Any, y: Any) -> Self:
        """Trains the regressor on the public features `X` and the private labels `y`.

        It sets `guarantee_`, and either `result_` or, with an `estimator`, `estimator_`.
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
        self._fit(X, y, space, manifest, range=self.range, loss=self.loss)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns the predicted mean of each row's label."""
        check_is_fitted(self)
        return self._fitted.predict(self._checked(X))
