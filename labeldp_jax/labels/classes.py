"""Labels that are one of a public set of classes."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from labeldp_jax._exports import Deferred
from labeldp_jax.base import Json
from labeldp_jax.labels.base import Scores

if TYPE_CHECKING:
    import jax
    import optax
    from scipy import special

    from labeldp_jax import metrics
else:
    optax = Deferred("optax")
    special = Deferred("scipy.special")
    metrics = Deferred("labeldp_jax.metrics")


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

    def describe(self) -> Json:
        return {"classes": self.values.tolist()}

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
        self,
        source: metrics.Source,
        outputs: np.ndarray,
        basis: str,
        epsilon: float,
        groups: np.ndarray | None = None,
    ) -> Json:
        return metrics.quality(source, outputs, basis, epsilon, groups)

    def score_release(
        self,
        outputs: np.ndarray,
        unbiased: np.ndarray,
        basis: str,
        groups: np.ndarray | None = None,
    ) -> tuple[Scores, Json]:
        source = metrics.Randomized(unbiased)
        quality = metrics.quality(source, outputs, basis, groups=groups)
        scores = {
            "test_auc": metrics.mean_auc(unbiased, outputs),
            "test_log_loss": quality["log_loss"]["value"],
            "test_accuracy": quality["accuracy"]["value"],
            "test_majority_baseline": float(min(unbiased.mean(0).max(), 1)),
        }
        return scores, quality


@dataclasses.dataclass(frozen=True, eq=False)
class PairSpace(ClassSpace):
    """A `LabelSpace` of two classes, the sides of a pair. Their logits are their rewards."""

    kind: ClassVar[str] = "preferences"
