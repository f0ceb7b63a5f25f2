"""Lower bounds on epsilon from an attacker's guesses (Steinke, Nasr and Jagielski, 2023).

Each canary holds a secret random bit, called a coin, and the attacker guesses those bits.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from labeldp_jax import errors

_TRIES = 7


def _bound(guesses: int, correct: int, level: float, slack: float) -> float:
    """Returns the largest epsilon that is rejected; `slack` is 2 x coins x delta."""

    def excess(epsilon: float) -> float:
        tails = stats.binom.sf(
            np.arange(correct - 1, -2, -1)[: None if slack else 1],
            guesses,
            special.expit(epsilon),
        )
        near_misses = (tails[1:] - tails[0]) / np.arange(1, len(tails))
        return float(tails[0] + slack * near_misses.max(initial=0) - level)

    if not correct or excess(0.0) >= 0:
        return 0.0
    return float(optimize.brentq(excess, 0, math.log(guesses / level) + 5, xtol=1e-9))


def epsilon_lower_bound(
    guesses: ArrayLike,
    correct: ArrayLike,
    *,
    confidence: float = 0.95,
    delta: float = 0.0,
    canaries: int | None = None,
) -> float:
    """Returns a statistical lower bound on epsilon, from how many secret bits an attack guessed.

    Each canary (a planted example) holds one fair random bit. The attacker guesses some of the
    bits, and abstains on the others. A bound of 0 is no evidence of privacy.

    >>> round(epsilon_lower_bound(100, 75), 3), round(epsilon_lower_bound([100] * 7, [75] * 7), 3)
    (0.702, 0.53)

    Args:
      guesses: How many bits were guessed; or a list, with a count for each threshold that was
        tried. With a delta, these numbers must have been fixed in advance.
      correct: How many of those guesses were right.
      confidence: The probability with which the bound holds, for all thresholds together.
      delta: The delta of the guarantee that is being tested.
      canaries: The number of all bits, guessed or not. It is needed if delta is above 0.
    """
    guesses, correct = np.atleast_1d(guesses), np.atleast_1d(correct)
    if guesses.shape != correct.shape or not np.all(
        (correct >= 0) & (correct <= guesses)
    ):
        raise errors.SettingsError(
            "Each count of right guesses must be from 0 to its count of guesses."
        )
    confidence = errors.positive(
        "confidence", errors.fraction("confidence", confidence)
    )
    level = (1 - confidence) / len(guesses)
    slack = 0.0
    if errors.fraction("delta", delta):
        slack = 2 * delta * errors.integer("canaries", canaries, int(guesses.max()))  # type: ignore[arg-type]
    return max(
        _bound(int(r), int(v), level, slack)
        for r, v in zip(guesses, correct, strict=True)
    )


def independent_bound(
    guesses: list[int],
    correct: list[int],
    *,
    confidence: float,
    delta: float,
    canaries: int,
) -> float:
    """Returns `epsilon_lower_bound` for coins that each went through their own noise.

    At worst each is then revealed with chance delta, and is otherwise under pure DP. So
    it is enough to discount as many right guesses as could have been revealed.
    """
    risk = (1 - confidence) / 2 if delta else 0.0  # Shared among the thresholds.
    revealed = (
        int(stats.binom.isf(risk / len(guesses), canaries, delta)) if delta else 0
    )
    return epsilon_lower_bound(
        guesses,
        np.maximum(np.subtract(correct, revealed), 0),
        confidence=confidence + risk,
    )


def surest_guesses(
    evidence: np.ndarray, coins: np.ndarray
) -> tuple[list[int], list[int]]:
    """Returns counts of guesses and of right ones: on all coins, the surest half, and so on.

    It guesses 1 where `evidence` is positive. The numbers of guesses are fixed in advance.
    A tie counts as a wrong guess.
    """
    evidence = np.nan_to_num(np.asarray(evidence, float))
    is_right = np.where(coins, evidence > 0, evidence < 0)
    right = is_right[np.argsort(-np.abs(evidence), kind="stable")].cumsum()
    counts = sorted({max(len(coins) >> halvings, 1) for halvings in range(_TRIES)})
    return counts, [int(right[count - 1]) for count in counts]
