"""The metrics of a run's model, for its report."""

import math

import numpy as np
from scipy import special

from labeldp_jax.base import Json
from labeldp_jax.metrics.base import Source, judge
from labeldp_jax.metrics.bins import Bins
from labeldp_jax.metrics.classes import for_classes

_KEPT = (
    *("auc", "accuracy", "log_loss", "average_precision"),
    *("precision", "recall", "threshold", "flagged", "constant"),
)


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Returns the softmax, in float64 so that sure rows stay apart."""
    return special.softmax(np.nan_to_num(np.float32(logits)).astype(float), axis=-1)


def quality(
    source: Source,
    logits: np.ndarray,
    basis: str,
    epsilon: float = math.inf,
    groups: np.ndarray | None = None,
) -> Json:
    """Returns the report's main measures of [rows, classes] of logits.

    Args:
      basis: Which rows these are, in words.
      epsilon: What the source spends on a row, if anything.
      groups: Each row's person.
    """
    (measures,) = judge(source, [for_classes(probabilities(logits), epsilon)], groups)
    kept = {name: measures[name] for name in _KEPT if name in measures}
    return {"basis": basis, "rows": len(logits), **kept}


def mean_auc(one_hot: np.ndarray, logits: np.ndarray) -> float | None:
    """Returns the mean one-against-the-rest AUC, from unbiased one-hot labels."""
    aucs = []
    for scores, is_class in zip(probabilities(logits).T, one_hot.T, strict=True):
        if 0 < (rate := is_class.mean()) < 1:
            bins = Bins.at(scores, ())
            gain = np.mean(is_class * (bins.ranks[bins.of_rows] - 0.5))
            aucs.append(0.5 + gain / (rate * (1 - rate)))
    return float(np.clip(np.mean(aucs), 0, 1)) if aucs else None
