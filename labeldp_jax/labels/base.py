"""Defines `LabelSpace`, the protocol that every kind of label implements."""

from typing import Any, ClassVar, Protocol

import jax
import numpy as np
import pyarrow as pa

from labeldp_jax import data, evaluation

SCORES = (
    *("test_auc", "test_log_loss", "test_accuracy", "test_majority_baseline"),
    *("test_r2", "test_rmse", "test_mae"),
)
"""The report's figures on test rows. Those of another kind of label are None."""

Scores = dict[str, float | None]


class LabelSpace(Protocol):
    """The public set of values that a label may take, with its encoding, loss and metrics.

    Labels are **encoded** as numbers from 0 up, so that one below 0 can stand for none.
    """

    kind: ClassVar[str]
    """What the labels are, in a word: "classes", "numbers" or "preferences"."""

    @property
    def outputs(self) -> int:
        """The numbers that a model gives for one row."""

    @property
    def spellings(self) -> np.ndarray | None:
        """What stands for each class in `arranged` rows, if there are classes."""

    def describe(self) -> dict[str, Any]:
        """Returns the fields of a model's file from which `restored` rebuilds it."""

    def arranged(
        self, split: data.Split, label: str | None
    ) -> tuple[data.Split, str | None]:
        """Returns the rows in a form whose layout tells no label, and their label's column."""

    def find(self, table: pa.Table, wanted: str | None) -> str:
        """Returns the table's own name for the column of its labels."""

    def check_cells(self, table: pa.Table, label: str) -> None:
        """Raises if a cell that was cut short may hold another row's label."""

    def encode(self, column: np.ndarray | pa.ChunkedArray, *, name: str) -> np.ndarray:
        """Returns the labels as mechanisms and losses take them."""

    def encode_cells(
        self, table: pa.Table, label: str, *, allow_empty: bool, first_row: int = 1
    ) -> np.ndarray:
        """The same for a table's column. An empty cell, if allowed, is below 0."""

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns each row's loss on an encoded label without noise."""

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """Returns each row's label in the user's terms."""

    def score(self, outputs: np.ndarray, labels: np.ndarray) -> Scores:
        """Returns its `SCORES` on encoded labels that were declared public."""

    def quality(
        self, source: evaluation.Source, outputs: np.ndarray, basis: str, epsilon: float
    ) -> evaluation.Json:
        """Returns the main measures with intervals; see `evaluation.quality`."""

    def score_release(
        self, outputs: np.ndarray, unbiased: np.ndarray, basis: str
    ) -> tuple[Scores, evaluation.Json]:
        """Returns `score` and `quality` from a randomizer's one-hot rows or moments."""
