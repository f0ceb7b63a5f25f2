"""Defines `LabelSpace`, the protocol that every kind of label implements."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from labeldp_jax.base import Json

if TYPE_CHECKING:
    import jax

    from labeldp_jax import metrics


SCORES = (
    *("test_auc", "test_log_loss", "test_accuracy", "test_majority_baseline"),
    *("test_r2", "test_rmse", "test_mae"),
)
"""The report's figures on test rows. Those of another kind of label are None."""

Scores = dict[str, float | None]


class LabelSpace(Protocol):
    """The public set of values that a label may take, with its loss and metrics.

    Labels are **encoded** as numbers from 0 up, so that one below 0 can stand for none.
    """

    kind: ClassVar[str]
    """What the labels are, in a word: "classes", "numbers" or "preferences"."""

    @property
    def outputs(self) -> int:
        """The numbers that a model gives for one row."""

    def describe(self) -> Json:
        """Returns the fields of a model's file from which it is rebuilt."""

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns each row's loss on an encoded label without noise."""

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """Returns each row's label in the user's terms."""

    def score(self, outputs: np.ndarray, labels: np.ndarray) -> Scores:
        """Returns its `SCORES` on encoded labels that were declared public."""

    def quality(
        self,
        source: metrics.Source,
        outputs: np.ndarray,
        basis: str,
        epsilon: float,
        groups: np.ndarray | None = None,
    ) -> Json:
        """Returns the main measures with intervals; see `metrics.quality`."""

    def score_release(
        self,
        outputs: np.ndarray,
        unbiased: np.ndarray,
        basis: str,
        groups: np.ndarray | None = None,
    ) -> tuple[Scores, Json]:
        """Returns `score` and `quality` from a randomizer's one-hot rows or moments."""
