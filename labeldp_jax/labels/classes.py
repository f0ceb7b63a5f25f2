"""Scores on a test set, whose labels the user has declared public."""

import numpy as np
from scipy import special

NAMES = ("test_auc", "test_log_loss", "test_accuracy", "test_majority_baseline")


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_positive, scores))


def score_test(logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
    """Returns `NAMES`. AUC is the mean over the classes present, one against the rest."""
    log_probs = special.log_softmax(logits.astype(float), axis=-1)
    present = np.unique(labels)
    aucs = [_auc(log_probs[:, c], labels == c) for c in present if len(present) > 1]
    figures = (
        float(np.mean(aucs)) if aucs else None,
        float(-log_probs[np.arange(len(labels)), labels].mean()),
        float(np.mean(logits.argmax(-1) == labels)),
        float(np.bincount(labels).max() / len(labels)),
    )
    return dict(zip(NAMES, figures, strict=True))
