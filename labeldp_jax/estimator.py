"""`LabelDPClassifier`, for scikit-learn."""

import dataclasses
import os
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn import base, utils
from sklearn.utils.validation import check_is_fitted

from labeldp_jax import data, errors
from labeldp_jax.api import conventions, fitting, wrapping

_PRIVATE_OPTIONS = ("group", "votes")
_WITHHELD = "(withheld from the copy of a fitted model)"


def _is_private(option: str, value: object) -> bool:
    """A column's name or a file's is not; the groups are, since their order can tell labels."""
    return option in _PRIVATE_OPTIONS and not isinstance(
        value, str | os.PathLike | None
    )


class LabelDPClassifier(base.ClassifierMixin, base.BaseEstimator):
    """A classifier whose training labels are differentially private.

    Every `fit` is a release. Whatever else reads the true labels voids the guarantee:
    a grid search's scores, stratified folds, and supervised steps such as TargetEncoder.
    To search, call `labeldp_jax.randomize` first, and search on its release.

    >>> from sklearn.linear_model import LogisticRegression
    >>> model = LabelDPClassifier(["no", "yes"], epsilon=1.0, estimator=LogisticRegression())
    >>> print(model.fit(np.arange(200).reshape(-1, 1), ["no", "yes"] * 100).guarantee_)
    epsilon = 1, delta = 0 for each label (replace-one)

    Args:
      classes: The public class set. `classes_` has it sorted, as scikit-learn expects.
      epsilon: What one `fit` spends.
      delta: As in `labeldp_jax.fit`, like `method`, `seed` and `noise_seed`.
      estimator: Another classifier, to train on labels from randomized response. Its
        probabilities are corrected for that noise, and its `class_weight` goes by class.
      options: Further arguments of `labeldp_jax.fit`. Arrays of `group` and `votes` are
        private, so a fitted model's pickle leaves them out.

    Attributes:
      feature_names_in_: The names of a table's columns, if all are text.
      n_features_in_: The number of columns of a table or a matrix.
    """

    def __init__(
        self,
        classes: data.Classes,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        method: str = "auto",
        estimator: Any = None,
        seed: int = 0,
        noise_seed: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.classes = classes
        self.epsilon = epsilon
        self.delta = delta
        self.method = method
        self.estimator = estimator
        self.seed = seed
        self.noise_seed = noise_seed
        self.options = options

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

    def fit(self, X: Any, y: Any) -> Self:
        """Trains, and sets `guarantee_`, `classes_`, and `result_` or `estimator_`."""
        for name, value in (self.options or {}).items():
            if isinstance(value, str) and value == _WITHHELD:
                raise errors.SettingsError(
                    f"This copy was saved without its {name}. Set it in options again."
                )
        given = data.class_values(self.classes)
        has_labels = data.is_tabular(X) or "votes" in (self.options or {})
        y = conventions.target(
            y, given, is_needed=self.estimator is not None or not has_labels
        )
        X = conventions.features(X, is_checked=self.estimator is None)
        shared: Any = {
            "classes": given,
            "epsilon": self.epsilon,
            "noise_seed": self.noise_seed,
        }
        self._fitted: Any
        if self.estimator is None:
            self._fitted = self.result_ = fitting.fit(
                X,
                y,
                delta=self.delta,
                method=self.method,
                seed=self.seed,
                **shared,
                **self.options or {},
            )
        elif self.method not in ("auto", "rr") or self.options:
            raise errors.SettingsError(
                "An estimator is trained by the method rr, with no options."
            )
        else:
            self._fitted = wrapping.fit(base.clone(self.estimator), X, y, **shared)
            self.estimator_ = self._fitted.estimator
        self._order = np.argsort(given)
        self.classes_, self.guarantee_ = given[self._order], self._fitted.guarantee
        self._note_columns(X)
        return self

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
        """A table's columns are found by name, and a wrapped estimator has its own rules."""
        is_counted = self.estimator is None and hasattr(self, "n_features_in_")
        has_one_column = is_counted and self.n_features_in_ == 1
        X = conventions.features(X, is_checked=is_counted, may_be_column=has_one_column)
        is_matrix = not data.is_tabular(X) and len(getattr(X, "shape", ())) == 2
        if is_counted and is_matrix and X.shape[1] != self.n_features_in_:
            raise errors.DataError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return X

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns [rows, classes], in the order of `classes_`."""
        check_is_fitted(self)
        return self._fitted.predict_proba(self._checked(X))[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
