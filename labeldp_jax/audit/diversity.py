"""Hot PATE's diversity metrics: what a threshold lets through. They are NOT private."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from labeldp_jax import mechanisms


class TokenMetrics(NamedTuple):
    """Figures for one next token, each with an entry for each threshold. They are private.

    Attributes:
      coverage: The share of votes that go to tokens which reach the threshold.
      diversity: How many tokens reach it in any draw.
      yields: The share of draws in which some token does.
      total_variation: From the teachers' average, of what gets through, rescaled to sum to 1.
      robust_mass: The mass of `robust_average`, a yardstick for the coverage.
      transferred: [thresholds, vocabulary]: the share of votes that get through, by token.
    """

    thresholds: np.ndarray
    coverage: np.ndarray
    diversity: np.ndarray
    yields: np.ndarray
    total_variation: np.ndarray
    robust_mass: np.ndarray
    transferred: np.ndarray


def robust_average(probabilities: np.ndarray, backing: ArrayLike) -> np.ndarray:
    """Returns the teachers' mean, with each token capped at what `backing` of them give it."""
    ordered = -np.sort(-np.asarray(probabilities), axis=0)
    ranks = np.asarray(backing)
    from_here = ordered[::-1].cumsum(0)[::-1]
    capped = (ranks[..., None] - 1) * ordered[ranks - 1]
    return (capped + from_here[ranks - 1]) / len(ordered)


def token_metrics(
    key: jax.Array,
    logits: np.ndarray | jax.Array,
    thresholds: Sequence[int],
    *,
    coordinated: bool = True,
    draws: int = 200,
) -> TokenMetrics:
    """Measures [teachers, vocabulary] of logits over many draws of the votes."""
    vote = mechanisms.coordinated_votes if coordinated else mechanisms.independent_votes
    levels = np.asarray(thresholds)
    teachers, vocabulary = logits.shape
    on_device = jax.device_put(logits)
    transferred = np.zeros((len(levels), vocabulary))
    yields = np.zeros(len(levels))
    for draw_key in jax.random.split(key, draws):
        tokens, counts = np.unique(vote(draw_key, on_device), return_counts=True)
        transferred[:, tokens] += (
            counts * (counts >= levels[:, None]) / (teachers * draws)
        )
        yields += (counts.max() >= levels) / draws
    probabilities = special.softmax(np.asarray(logits), axis=-1)
    coverage = transferred.sum(1)
    rescaled = transferred / np.maximum(coverage, 1e-300)[:, None]
    gaps = np.abs(rescaled - probabilities.mean(0)).sum(1) / 2
    robust = robust_average(probabilities, levels.clip(1, teachers)).sum(-1)
    robust = robust * (levels <= teachers)
    return TokenMetrics(
        levels,
        coverage,
        (transferred > 0).sum(1),
        yields,
        np.where(coverage > 0, gaps, 1),
        robust,
        transferred,
    )
