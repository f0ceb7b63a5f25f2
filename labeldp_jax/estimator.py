"""`LabelDPClassifier`, for scikit-learn."""

import os
from typing import Any, Self

import numpy as np
from sklearn import base
from sklearn.utils.validation import check_is_fitted

from labeldp_jax import data, errors
from labeldp_jax.api import fitting, wrapping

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
        probabilities are corrected for that noise.
      options: Further arguments of `labeldp_jax.fit`. Arrays of `group` and `votes` are
        private, so a fitted model's pickle leaves them out.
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
        if len(getattr(X, "shape", ())) == 2:
            self.n_features_in_ = X.shape[1]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns [rows, classes], in the order of `classes_`."""
        check_is_fitted(self)
        return self._fitted.predict_proba(X)[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
