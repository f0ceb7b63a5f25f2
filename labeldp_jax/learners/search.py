"""Chooses a linear head's prior and temperature, from data that cost no privacy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from labeldp_jax import training
from labeldp_jax.base import Progress

PASSES = 15
"""L-BFGS iterations at each scale, unless the user gives `epochs`."""

MAX_WORK = 2 * 10**10
"""The most rows x columns x classes for which full-batch passes are worth it."""

DEFAULT_SCALE = 1.5
_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_GAINS = (1.0, 1.25, 1.6, 2.0, 3.0, 4.5, 7.0)
_FLAT_SCALES = (1 / 32, 1 / 16, 1 / 8, *_SCALES)
_FLAT_GAINS = (*_GAINS, *(round(7 * 1.5**n, 0) for n in range(1, 11)))
_PATIENCE = 2
_GAIN_FALLS_FROM = 1.0  # A scale.
_NEAR = 0.001  # Of a loss on totals.

_SEARCH_COLUMNS = 256

Solve = Callable[[float, np.ndarray | None, int | None], np.ndarray]
"""Maps a prior scale, a starting point and a number of columns to weights."""

Validate = Callable[[np.ndarray], dict[str, float]]
"""Scores weights; `validation_loss` chooses."""


class Choice(NamedTuple):
    """The best point of the search, with its weights before sharpening."""

    prior_scale: float
    gain: float
    weights: np.ndarray
    history: training.History

    def describe(self) -> dict[str, float]:
        """Returns what was chosen, for the report."""
        return {"prior_scale": self.prior_scale, "gain": self.gain}


def matching_shift(
    logits: np.ndarray, counted: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Returns what to add to the logits so that `counted @ probabilities` nears `totals`."""
    probabilities = special.softmax(logits.astype(float), axis=-1)
    factors = np.ones(len(totals))
    for _ in range(15):
        found = factors * ((counted / (probabilities @ factors)) @ probabilities)
        factors *= totals / (found + 1e-9)
    return np.log(factors).astype(np.float32)


def sharpen(weights: np.ndarray, gain: float, x: np.ndarray) -> np.ndarray:
    """Multiplies the logits by `gain`, and moves the bias to keep the class shares.

    The prior that predicts best also makes a model too unsure; this undoes that.
    """
    if gain == 1:
        return weights
    step = max(1, len(x) * weights.shape[1] // 500_000, len(x) // 10_000)
    logits = training.linear_logits(weights, x[::step])
    if weights.shape[1] == 1:  # One output has no shares, and keeps its mean.
        return np.vstack(
            [gain * weights[:-1], gain * weights[-1] + (1 - gain) * logits.mean()]
        )
    shares = special.softmax(logits, axis=-1).mean(0) + 1e-9
    shift = matching_shift(gain * logits, np.full(len(logits), 1 / len(logits)), shares)
    return np.vstack([gain * weights[:-1], gain * weights[-1] + shift])


def _best_gain(
    weights: np.ndarray, validate: Validate, x: np.ndarray, gains: tuple[float, ...]
) -> dict[str, float]:
    best = {"gain": 1.0, **validate(weights)}
    for gain in gains[1:]:
        trial = {"gain": gain, **validate(sharpen(weights, gain, x))}
        if not trial["validation_loss"] < best["validation_loss"]:
            break
        best = trial
    return best


def search(
    solve: Solve,
    validate: Validate,
    x: np.ndarray,
    progress: Progress,
    *,
    cautious: bool = False,
    flat: bool = False,
) -> Choice:
    """Widens the prior until the validation loss stops falling.

    The search runs on the strongest columns, and its winner is solved on all.

    `cautious` is for a validation loss on totals, which cannot see errors that cancel
    within a total and so favours too wide a prior. It takes the first scale that comes
    near the best, and narrows that. A wider prior needs less sharpening, so from scale 1
    on the gain may only fall: a wide prior under a large gain fits the totals well and the
    rows badly. The constants held across tables, images and embeddings.

    `flat` is for fixed noisy targets. Their means differ little between classes, so the
    best weights are small and need a large gain.
    """
    scales, gains = (_FLAT_SCALES, _FLAT_GAINS) if flat else (_SCALES, _GAINS)
    history: training.History = []
    weights, fits = None, []
    allowed = [gains]  # The gains that each scale may take.
    for scale in scales:
        # Under a narrow prior a likelihood that is not convex gives up whole classes, and
        # a start from that fit would never bring them back.
        weights = solve(scale, weights if flat else None, _SEARCH_COLUMNS)
        fits.append(weights)
        history.append(
            {"prior_scale": scale, **_best_gain(weights, validate, x, allowed[-1])}
        )
        is_capped = cautious and scale >= _GAIN_FALLS_FROM
        most = history[-1]["gain"] if is_capped else gains[-1]
        allowed.append(tuple(gain for gain in gains if gain <= most))
        losses = [entry["validation_loss"] for entry in history]
        progress.status(f"prior scale {scale:g}: validation loss {losses[-1]:.4f}")
        best = int(np.argmin(losses))
        if scale >= 2 and len(history) - best > _PATIENCE:
            break
    scale = scales[best]
    if cautious:
        best = int(np.argmax(np.array(losses) <= (1 + _NEAR) * losses[best]))
        scale = scales[best] / 1.6
    starts = {scale: fits[best]}
    if not cautious and best and x.shape[1] > _SEARCH_COLUMNS:
        # More columns fit more noise, so the next narrower prior gets its chance too.
        starts[scales[best - 1]] = fits[best - 1]
    finals = {scale: solve(scale, start, None) for scale, start in starts.items()}
    scores = {
        scale: _best_gain(weights, validate, x, allowed[best])
        for scale, weights in finals.items()
    }
    scale = min(scores, key=lambda scale: scores[scale]["validation_loss"])
    return Choice(scale, scores[scale]["gain"], finals[scale], history)
