"""The likelihood of randomized labels, as an objective for XGBoost and LightGBM."""

import dataclasses
import os
from typing import Protocol, runtime_checkable

import numpy as np
from scipy import special

from labeldp_jax import errors
from labeldp_jax.app.handover.manifest import Manifest

_MIN_CURVATURE = 1e-12


@runtime_checkable
class _Dataset(Protocol):
    """XGBoost's `DMatrix`, or LightGBM's `Dataset`."""

    def get_label(self) -> np.ndarray: ...

    def get_weight(self) -> np.ndarray | None: ...


@dataclasses.dataclass(frozen=True)
class Objective:
    """The gradient and the Fisher information of the loss of randomized response, by the logits.

    A class of probability p is released with the probability `offset + slope * p`.
    """

    num_classes: int
    offset: float
    slope: float

    def __call__(
        self,
        first: np.ndarray,
        second: np.ndarray | _Dataset,
        sample_weight: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes labels and then logits, as the estimators give them, or logits and a data set."""
        if isinstance(second, _Dataset):
            return self(second.get_label(), first, second.get_weight())
        scores = np.asarray(second, float)
        chances, joint = self._joint(first, scores)
        gradient = chances - joint / joint.sum(1, keepdims=True)
        released = self.offset + self.slope * chances
        of_all = (chances**2 / released).sum(1, keepdims=True)
        fisher = (self.slope * chances) ** 2 * ((1 - 2 * chances) / released + of_all)
        width = scores.size // len(chances)
        has_weights = sample_weight is not None and len(sample_weight)
        weights = np.c_[sample_weight] if has_weights else 1
        gradient, fisher = (
            (weights * values[:, -width:]).reshape(scores.shape)
            for values in (gradient, fisher.clip(_MIN_CURVATURE))
        )
        return gradient, fisher

    def loss(self, labels: np.ndarray, logits: np.ndarray) -> float:
        """Returns the mean negative log-likelihood of released labels, by which to stop early."""
        _, joint = self._joint(labels, np.asarray(logits, float))
        return float(-np.log(joint.sum(1)).mean())

    def _joint(
        self, labels: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns [rows, classes] of each class's chance, alone and with the released label."""
        logits = scores.reshape(len(labels), -1)
        if logits.shape[1] == 1:
            logits = np.pad(logits, ((0, 0), (1, 0)))
        classes = np.arange(self.num_classes)
        if logits.shape[1] != self.num_classes or not np.isin(labels, classes).all():
            raise errors.DataError(
                f"The release has {self.num_classes} classes. Give its labels as numbers from "
                "0, and set the booster's num_class if there are more than two."
            )
        chances = special.softmax(logits, axis=1)
        return chances, chances * (
            self.offset + self.slope * (classes == np.c_[labels])
        )


def objective(manifest: Manifest | str | os.PathLike[str]) -> Objective:
    """Returns the exact likelihood of a release, as an objective for XGBoost or LightGBM.

    A booster that trains on the released labels with it predicts the logits of the true ones, and
    needs no `correct`. It serves as `objective=` in both libraries' estimators and in LightGBM's
    parameters, and as `obj=` in `xgboost.train`. It costs no epsilon.

    Large trees soon fit the noise. Start from the corrected base rate, keep the trees small, and
    stop early by the result's `loss(labels, logits)` on held-out rows.

    >>> manifest = Manifest("rr", 1.0, ("no", "yes"), "ill", secret_noise=True)
    >>> gradient, hessian = objective(manifest)(np.array([0, 1]), np.zeros(2))
    >>> gradient.round(3)
    array([ 0.231, -0.231])

    Args:
      manifest: The `Manifest` of classes that `randomize` released by `rr`, or its path.
    """
    if not isinstance(manifest, Manifest):
        manifest = Manifest.read(manifest)
    if manifest.range is not None:
        raise errors.SettingsError("Released numbers are unbiased. Use squared error.")
    if not manifest.is_one_column:
        raise errors.SettingsError(
            f"A booster takes one column of labels, and {manifest.mechanism} releases one for "
            "each class. Ask for a release by rr, or use labeldp train."
        )
    return Objective(len(manifest.classes), *manifest.correction)
