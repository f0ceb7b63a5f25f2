"""The integer tables from which pure randomizers draw, and their exact check."""

import contextlib
import decimal
import functools
import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from labeldp_jax.errors import SettingsError
from labeldp_jax.randomness import TOTAL_WEIGHT

GRID = 255
"""The Laplace release takes the values 0 to GRID."""

RING_MARGIN = 1e-4
"""The share by which the noise of `ring_weights` decays more slowly than allowed."""

_CONTEXT = decimal.Context(prec=80)
# No ratio of two weights passes 2**64 < exp(45), so a larger epsilon buys nothing.
_SATURATED = 100.0


def exact_epsilon(epsilon: float) -> Fraction:
    """Returns the smaller of a float's exact value and the decimal that it prints as.

    The accounting reads the decimal, so noise at this epsilon is never less than is charged.
    """
    return min(Fraction(epsilon), Fraction(repr(epsilon)))


def _check_ratios(pairs: Iterable[tuple[int, int]], log_bound: Decimal) -> None:
    bound = log_bound.exp()
    if not all(min(a, b) > 0 and max(a, b) <= bound * min(a, b) for a, b in pairs):
        raise SettingsError("epsilon is too small to draw exactly; use a larger one.")


@functools.lru_cache(maxsize=64)
def laplace_weights(epsilon: float) -> tuple[int, ...]:
    """Returns the law of clip(Z, 0, GRID), P(Z = z) ~ exp(-|z| epsilon / (2 GRID)).

    This is the law of a false class's cell; the true class's is its mirror image.
    A changed label swaps the laws of two cells, so each may spend epsilon / 2.
    Rounding takes weight from 0, the value without noise, and gives it to the rest.
    """
    with decimal.localcontext(_CONTEXT):
        half = Decimal(min(epsilon, _SATURATED)) / 2
        ratio = (-half / GRID).exp()
        law = [(1 - ratio) * ratio**value / (1 + ratio) for value in range(1, GRID)]
        law.append(ratio**GRID / (1 + ratio))
        noisy = [math.ceil(chance * TOTAL_WEIGHT) for chance in law]
        weights = (TOTAL_WEIGHT - sum(noisy), *noisy)
        _check_ratios(zip(weights, reversed(weights), strict=True), half)
    return weights


@functools.lru_cache(maxsize=64)
def two_level_weights(epsilon: float, favoured: int, size: int) -> tuple[int, ...]:
    """Returns `size` weights, the first `favoured` exp(epsilon) times the others."""
    with decimal.localcontext(_CONTEXT):
        log_odds = Decimal(min(epsilon, _SATURATED))
        others = size - favoured
        low = math.ceil(TOTAL_WEIGHT / (favoured * log_odds.exp() + others)) + 1
        high, extra = divmod(TOTAL_WEIGHT - low * others, favoured)
        weights = (high + 1,) * extra + (high,) * (favoured - extra) + (low,) * others
        _check_ratios([(min(weights), max(weights))], log_odds)
    return weights


def exact_rows(law: np.ndarray, epsilon: float) -> tuple[tuple[int, ...], ...]:
    """Returns integer weights near [inputs, outputs] of chances, with each column in ratio.

    A solver's tolerance can break a ratio. Blending every row with the mean row mends
    that, so the blend grows until the integers pass the exact check.
    """
    law = law.clip(0) / law.clip(0).sum(1, keepdims=True)
    for blend in 4.0 ** np.arange(-22, -3):
        rows = []
        for chances in (1 - blend) * law + blend * law.mean(0):
            weights = [math.ceil(chance * TOTAL_WEIGHT) for chance in chances]
            weights[chances.argmax()] += TOTAL_WEIGHT - sum(weights)
            rows.append(tuple(weights))
        extremes = [(min(column), max(column)) for column in zip(*rows, strict=True)]
        with decimal.localcontext(_CONTEXT), contextlib.suppress(SettingsError):
            _check_ratios(extremes, Decimal(min(epsilon, _SATURATED)))
            return tuple(rows)
    raise SettingsError("epsilon is too small to draw exactly; use a larger one.")


@functools.lru_cache(maxsize=64)
def redraw_thresholds(epsilon: float, num_classes: int) -> np.ndarray:
    """Returns uint32[2, classes]: for k = 1, 2, ..., the last 64-bit value that redraws.

    A redraw takes 32 random bits modulo k, so its rarest answer has the chance
    u = floor(2**32 / k) / 2**32. Redrawing with chance r bounds every ratio by
    1 + (1 - r) / (r u), which is exp(epsilon) at r = 1 / (1 + u (exp(epsilon) - 1)).
    """
    with decimal.localcontext(_CONTEXT):
        gain = Decimal(min(epsilon, _SATURATED)).exp() - 1
        rarest = (Decimal(2**32 // k) / 2**32 for k in range(1, num_classes + 1))
        counts = [math.ceil(TOTAL_WEIGHT / (1 + u * gain)) for u in rarest]
    return np.array([divmod(count - 1, 2**32) for count in counts], np.uint32).T


@functools.lru_cache(maxsize=8)
def ring_weights(epsilon: float, modulus: int) -> tuple[int, ...]:
    """Returns integer Laplace noise of scale 2 / epsilon on a ring of even length.

    Neighbours on the ring differ by at most exp(epsilon / 2). Going outward from 0,
    each weight is the one before over that factor, rounded up, so none is 0.
    """
    with decimal.localcontext(_CONTEXT):
        half = Decimal(min(epsilon, _SATURATED)) / 2
        ratio = (-half * (1 - Decimal(repr(RING_MARGIN)))).exp()
        # Rounding up adds at most 1 / (1 - ratio) to each weight.
        room = TOTAL_WEIGHT - modulus * math.ceil(1 / (1 - ratio))
        side = [math.floor(room * (1 - ratio) / (1 + ratio))]
        while len(side) <= modulus // 2:
            side.append(math.ceil(side[-1] * ratio))
        # What is left is shared equally, which only brings ratios closer to 1. The
        # centre takes the last few units, for which `ratio` has its margin.
        outer = (*side[1:], *side[-2:0:-1])
        floor = (TOTAL_WEIGHT - side[0] - sum(outer)) // modulus
        outer = tuple(weight + floor for weight in outer)
        weights = (TOTAL_WEIGHT - sum(outer), *outer)
        _check_ratios(set(zip(weights, (*outer, weights[0]), strict=True)), half)
    return weights
