"""The data-dependent Renyi DP of PATE's steps (Papernot et al., 2017 and 2018).

All of it depends on the votes, and so is private. `log_q` is the log of a bound on
the chance that a step's output is not its likeliest one. NumPy arrays are priced in
float64, and JAX arrays in JAX's own precision, so that they can be traced.
"""

import math
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

Array = TypeVar("Array", np.ndarray, jax.Array)


def namespace(array: object) -> ModuleType:
    """Returns `jax.numpy` for a JAX array, and `numpy` for anything else."""
    return jnp if isinstance(array, jax.Array) else np


def _log_ndtr(x: Array) -> Array:
    return (jax.scipy.special if isinstance(x, jax.Array) else special).log_ndtr(x)


def _union_bound(log_chances: Array) -> Array:
    """Adds each class's chance to overtake the first, given with the likeliest first."""
    xp = namespace(log_chances)
    scaled = xp.exp(log_chances - log_chances[:, :1])
    total = log_chances[:, 0] + xp.log(scaled.sum(1))
    return xp.minimum(total, math.log1p(-1 / (log_chances.shape[1] + 1)))


def log_q_of_ranked(ranked: np.ndarray, log_tails: np.ndarray) -> np.ndarray:
    """Returns the union bound for [queries, classes] of counts, the largest first.

    `log_tails[gap]` is the log chance that a class so far behind overtakes the first.
    """
    return _union_bound(log_tails[ranked[:, :1] - ranked[:, 1:]])


def rank(votes: Array) -> Array:
    """Sorts each row of counts, the largest first."""
    xp = namespace(votes)
    return -xp.sort(-xp.asarray(votes, int), axis=1)


def _gaps(votes: Array) -> Array:
    ranked = rank(votes)
    return ranked[:, :1] - ranked[:, 1:]


def gaussian_tails(sigma: float, most: int) -> np.ndarray:
    """Returns `log_tails` under Gaussian noise, for gaps from 0 to `most`."""
    return special.log_ndtr(-np.arange(most + 1) / (math.sqrt(2) * sigma))


def gnmax_log_q(votes: Array, sigma: float) -> Array:
    """Returns `log_q` of GNMax for each row of counts (2018, Proposition 7)."""
    return _union_bound(_log_ndtr(-_gaps(votes) / (math.sqrt(2) * sigma)))


def lnmax_log_q(votes: Array, scale: float) -> Array:
    """Returns `log_q` of LNMax for each row of counts (2017, Lemma 4)."""
    gaps = _gaps(votes) / scale
    return _union_bound(namespace(gaps).log((2 + gaps) / 4) - gaps)


def threshold_log_q(scores: Array, threshold: float, sigma: float) -> Array:
    """Returns `log_q` of the noisy comparison of each rounded score with `threshold`."""
    xp = namespace(scores)
    return _log_ndtr(-xp.abs(xp.floor(xp.add(scores, 0.5)) - threshold) / sigma)


def _log1m_exp(x: Array) -> Array:
    xp = namespace(x)
    return xp.where(x < -1, xp.log1p(-xp.exp(x)), xp.log(-xp.expm1(x)))


def gaussian_bound(log_q: Array, sigma: float, order: np.ndarray | float) -> Array:
    """Returns the bound of 2018, Theorem 6, whether or not its conditions hold."""
    xp = namespace(log_q)
    with np.errstate(all="ignore"):
        second = sigma * xp.sqrt(-log_q)
        log_rest = _log1m_exp(log_q)
        log_a = log_rest - _log1m_exp((log_q + second / sigma**2) * (1 - 1 / second))
        log_b = (second + 1) / sigma**2 - log_q / second
        terms = (log_rest + (order - 1) * log_a, log_q + (order - 1) * log_b)
        return xp.logaddexp(*terms) / (order - 1)


def bound_applies(log_q: Array, sigma: float, order: np.ndarray | float) -> Array:
    """Tells where the conditions of `gaussian_bound` hold."""
    xp = namespace(log_q)
    with np.errstate(all="ignore"):
        second = sigma * xp.sqrt(-log_q)
        ratios = xp.log1p(1 / second) + xp.log1p(1 / (second - 1))
        is_small = log_q <= (second - 1) * second / sigma**2 - second * ratios
        return (order < second + 1) & (second > 1) & is_small


def gaussian_rdp(log_q: Array, sigma: float, orders: np.ndarray) -> Array:
    """Returns [queries, orders] for a step whose worst case is order / sigma^2."""
    xp = namespace(log_q)
    log_q = xp.asarray(log_q, float)[:, None]
    worst = orders / sigma**2
    bound = xp.minimum(gaussian_bound(log_q, sigma, orders), worst)
    return xp.where(bound_applies(log_q, sigma, orders), bound, worst)


def threshold_rdp(
    scores: Array, threshold: float, sigma: float, reach: int, orders: np.ndarray
) -> Array:
    """Returns [queries, orders] for the check of scores that one vote moves by `reach`."""
    log_q = threshold_log_q(scores, threshold, sigma)
    return gaussian_rdp(log_q, math.sqrt(2) * sigma / reach, orders)


def pure_rdp(log_q: Array, epsilon: float, orders: np.ndarray) -> Array:
    """Returns [queries, orders] for an epsilon-DP step (2017, Theorem 3)."""
    xp = namespace(log_q)
    log_q = xp.asarray(log_q, float)[:, None]
    worst = np.minimum(orders * epsilon**2 / 2, epsilon)
    with np.errstate(all="ignore"):
        log_rest = _log1m_exp(log_q)
        likely = log_rest + (orders - 1) * (log_rest - _log1m_exp(epsilon + log_q))
        bound = xp.logaddexp(likely, log_q + (orders - 1) * epsilon) / (orders - 1)
    return xp.where(log_q <= -np.logaddexp(0, epsilon), xp.minimum(bound, worst), worst)


def moments_epsilon(votes: np.ndarray, scale: float, delta: float) -> float:
    """Returns the epsilon of LNMax on all rows by the 2017 moments accountant."""
    moments = np.arange(1.0, 9.0)
    rdp = pure_rdp(lnmax_log_q(votes, scale), 2 / scale, moments + 1).sum(0)
    return float((rdp - math.log(delta) / moments).min())
