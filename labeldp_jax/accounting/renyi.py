"""Renyi differential privacy (DP), and its conversion to an epsilon."""

import math

import numpy as np

ORDERS = np.concatenate(
    [np.arange(101, 200) / 100, np.arange(2, 101, 0.5), np.geomspace(100, 500, 100)]
)
"""The orders of Papernot et al. (2018), and those below 2 of Malek et al. (2021)."""


def conversion(orders: np.ndarray, delta: float) -> np.ndarray:
    """Returns what is added to Renyi DP to make it an epsilon at `delta` (Balle et al., 2020)."""
    added = -math.log(delta) / (orders - 1)
    return added + np.log1p(-1 / orders) - np.log(orders) / (orders - 1)


def renyi_epsilon(rdp: np.ndarray, orders: np.ndarray, delta: float) -> np.ndarray:
    """Returns epsilon for [..., orders] of Renyi DP, at the best order."""
    return np.maximum((rdp + conversion(orders, delta)).min(-1), 0.0)


def pure_renyi_dp(epsilon: float, orders: np.ndarray) -> np.ndarray:
    """Returns the most Renyi DP of an epsilon-DP release: that of randomized response.

    It is log(cosh((order - 1/2) epsilon) / cosh(epsilon / 2)) / (order - 1), in a form
    that does not cancel at a small epsilon. Where that overflows, epsilon is the bound.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        excess = np.sinh(orders * epsilon / 2) * np.sinh((orders - 1) * epsilon / 2)
        bound = np.log1p(2 * excess / np.cosh(epsilon / 2)) / (orders - 1)
    return np.fmin(bound, epsilon)
