"""ROC curves of membership scores, with intervals. Tied scores move together."""

import numpy as np

from labeldp_jax.base import Json

RATES = {"tpr_at_1_percent_fpr": 0.01, "tpr_at_0.1_percent_fpr": 0.001}
MIN_FALSE_POSITIVES = 10
"""A rate is reported only if it allows so many."""

_RESAMPLES = 200


class Ranking:
    """Scores in falling order, from which curves follow for any weights of the examples.

    The last axis of `scores` and `is_in` is the examples.
    """

    def __init__(self, scores: np.ndarray, is_in: np.ndarray) -> None:
        order = np.argsort(-scores, axis=None)
        ranked = scores.ravel()[order]
        self._ends = np.append(
            np.flatnonzero(ranked[1:] != ranked[:-1]), len(ranked) - 1
        )
        self._is_in = is_in.ravel()[order]
        self._examples = order % scores.shape[-1]

    def curve(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the false and true positive rates at each threshold, from (0, 0)."""
        counted = (
            np.ones(len(self._is_in), int)
            if weights is None
            else weights[self._examples]
        )
        true = np.append(0, (counted * self._is_in).cumsum()[self._ends])
        false = np.append(0, counted.cumsum()[self._ends]) - true
        return false / max(false[-1], 1), true / max(true[-1], 1)


def auc(scores: np.ndarray, is_in: np.ndarray) -> float:
    """Returns the chance that a member outscores a non-member; a tie counts half."""
    fpr, tpr = Ranking(scores, is_in).curve()
    return float(np.trapezoid(tpr, fpr))


def _advantages(ranking: Ranking, scores: np.ndarray, is_in: np.ndarray) -> np.ndarray:
    """Returns each example's TPR - FPR, at the best threshold of the other half of them."""
    halves = np.arange(scores.shape[-1]) % 2
    advantages = np.zeros(scores.shape[-1])
    thresholds = np.append(np.inf, np.unique(scores)[::-1])
    for half in (0, 1):
        fpr, tpr = ranking.curve((halves != half).astype(int))
        flagged = scores >= thresholds[np.argmax(tpr - fpr)]
        true_rates = (flagged & is_in).sum(0) / is_in.sum(0)
        false_rates = (flagged & ~is_in).sum(0) / (~is_in).sum(0)
        gains = true_rates - false_rates
        advantages[halves == half] = gains[halves == half]
    return advantages


def measure(scores: np.ndarray, is_in: np.ndarray, *, intervals: bool = True) -> Json:
    """Returns `auc`, `advantage` and `RATES` for [models, examples] of scores.

    A rate with too few non-members is None. The 95% intervals resample the examples.
    """
    ranking = Ranking(scores, is_in)
    examples = scores.shape[-1]
    advantages = _advantages(ranking, scores, is_in)
    rates = {
        name: r
        for name, r in RATES.items()
        if r * (~is_in).sum() >= MIN_FALSE_POSITIVES
    }

    def figures(weights: np.ndarray) -> dict[str, float]:
        fpr, tpr = ranking.curve(weights)
        values = {
            "auc": np.trapezoid(tpr, fpr),
            "advantage": weights @ advantages / examples,
        }
        values |= {
            name: tpr[np.searchsorted(fpr, rate, "right") - 1]
            for name, rate in rates.items()
        }
        return {name: float(value) for name, value in values.items()}

    measures: Json = figures(np.ones(examples, int))
    if intervals:
        rng = np.random.default_rng(0)
        draws = [
            figures(
                np.bincount(rng.integers(examples, size=examples), minlength=examples)
            )
            for _ in range(_RESAMPLES)
        ]
        measures["intervals"] = {
            n: np.quantile([d[n] for d in draws], [0.025, 0.975]).tolist()
            for n in draws[0]
        }
    return measures | {name: None for name in RATES if name not in rates}
