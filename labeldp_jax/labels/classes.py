"""Labels that are one of a public set of classes."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
import optax
import pyarrow as pa
from scipy import special

from labeldp_jax import data, evaluation
from labeldp_jax.data.tables import labels as label_cells
from labeldp_jax.data.tables import spans
from labeldp_jax.labels.base import Scores


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_positive, scores))


@dataclasses.dataclass(frozen=True, eq=False)
class ClassSpace:
    """A `LabelSpace` in which a label is a position in `values`, and outputs are logits."""

    kind: ClassVar[str] = "classes"

    values: np.ndarray

    @property
    def outputs(self) -> int:
        return len(self.values)

    @property
    def spellings(self) -> np.ndarray:
        return self.values

    def describe(self) -> dict[str, Any]:
        return {"classes": self.values.tolist()}

    def arranged(
        self, split: data.Split, label: str | None
    ) -> tuple[data.Split, str | None]:
        return split, label

    def find(self, table: pa.Table, wanted: str | None) -> str:
        return label_cells.find(table, wanted, self.spellings)

    def check_cells(self, table: pa.Table, label: str) -> None:
        spans.check_labels(table, label, self.spellings)

    def encode(
        self, column: np.ndarray | pa.ChunkedArray, *, name: str = "label"
    ) -> np.ndarray:
        """Matches by value. In an array, numbers beside named classes are positions."""
        return data.encode_labels(column, self.spellings, name=name)

    def encode_cells(
        self, table: pa.Table, label: str, *, allow_empty: bool, first_row: int = 1
    ) -> np.ndarray:
        return label_cells.positions(
            table[label], self.spellings, allow_empty=allow_empty, first_row=first_row
        )

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        return self.values[outputs.argmax(-1)]

    def score(self, outputs: np.ndarray, labels: np.ndarray) -> Scores:
        """AUC is the mean over the classes present, one against the rest."""
        log_probs = special.log_softmax(outputs.astype(float), axis=-1)
        present = np.unique(labels)
        aucs = [_auc(log_probs[:, c], labels == c) for c in present if len(present) > 1]
        return {
            "test_auc": float(np.mean(aucs)) if aucs else None,
            "test_log_loss": float(-log_probs[np.arange(len(labels)), labels].mean()),
            "test_accuracy": float(np.mean(outputs.argmax(-1) == labels)),
            "test_majority_baseline": float(np.bincount(labels).max() / len(labels)),
        }

    def quality(
        self, source: evaluation.Source, outputs: np.ndarray, basis: str, epsilon: float
    ) -> evaluation.Json:
        return evaluation.quality(source, outputs, basis, epsilon)

    def score_release(
        self, outputs: np.ndarray, unbiased: np.ndarray, basis: str
    ) -> tuple[Scores, evaluation.Json]:
        quality = evaluation.quality(evaluation.Randomized(unbiased), outputs, basis)
        scores = {
            "test_auc": evaluation.mean_auc(unbiased, outputs),
            "test_log_loss": quality["log_loss"]["value"],
            "test_accuracy": quality["accuracy"]["value"],
            "test_majority_baseline": float(min(unbiased.mean(0).max(), 1)),
        }
        return scores, quality
