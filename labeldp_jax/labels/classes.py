"""Labels that are one of a public set of classes."""

import dataclasses

import jax
import numpy as np
import optax
import pyarrow as pa
from scipy import special

from labeldp_jax import data
from labeldp_jax.data.tables.labels import positions

SCORES = ("test_auc", "test_log_loss", "test_accuracy", "test_majority_baseline")


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_positive, scores))


@dataclasses.dataclass(frozen=True, eq=False)
class ClassSpace:
    """A `LabelSpace` in which a label is a position in `values`, and outputs are logits."""

    values: np.ndarray

    @property
    def outputs(self) -> int:
        return len(self.values)

    def encode(
        self, column: np.ndarray | pa.ChunkedArray, *, name: str = "label"
    ) -> np.ndarray:
        """Matches by value. In an array, numbers beside named classes are positions."""
        return data.encode_labels(column, self.values, name=name)

    def encode_cells(self, cells: pa.ChunkedArray, *, allow_empty: bool) -> np.ndarray:
        """Matches a table's cells by value. An empty one, if allowed, is below 0."""
        return positions(cells, self.values, allow_empty=allow_empty)

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        return self.values[outputs.argmax(-1)]

    def score(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
        """Returns `SCORES`. AUC is the mean over the classes present, one against the rest."""
        log_probs = special.log_softmax(outputs.astype(float), axis=-1)
        present = np.unique(labels)
        aucs = [_auc(log_probs[:, c], labels == c) for c in present if len(present) > 1]
        figures = (
            float(np.mean(aucs)) if aucs else None,
            float(-log_probs[np.arange(len(labels)), labels].mean()),
            float(np.mean(outputs.argmax(-1) == labels)),
            float(np.bincount(labels).max() / len(labels)),
        )
        return dict(zip(SCORES, figures, strict=True))
