"""Renyi differential privacy (DP), and its conversion to an epsilon."""

import math

import numpy as np

ORDERS = np.concatenate(
    [np.arange(101, 200) / 100, np.arange(2, 101, 0.5), np.geomspace(100, 500, 100)]
)
"""The orders of Papernot et al. (2018), and those below 2 of Malek et al. (2021)."""


def conversion(
    orders: np.ndarray, delta: float, *, classic: bool = False
) -> np.ndarray:
    """Returns what is added to Renyi DP at each order to make it an epsilon at `delta`.

    The default conversion is that of Balle et al. (2020). `classic` is
    Mironov's (2017), which the first two PATE papers use.
    """
    added = -math.log(delta) / (orders - 1)
    if classic:
        return added
    return added + np.log1p(-1 / orders) - np.log(orders) / (orders - 1)


def renyi_epsilon(
    rdp: np.ndarray, orders: np.ndarray, delta: float, *, classic: bool = False
) -> np.ndarray:
    """Returns epsilon for [..., orders] of Renyi DP, at the best order."""
    epsilons = rdp + conversion(orders, delta, classic=classic)
    return np.maximum(epsilons.min(-1), 0.0)


def pure_renyi_dp(epsilon: float, orders: np.ndarray) -> np.ndarray:
    """Returns the most Renyi DP of an epsilon-DP release: that of randomized response.

    It is log(cosh((order - 1/2) epsilon) / cosh(epsilon / 2)) / (order - 1), in a form
    that does not cancel at a small epsilon. Where that overflows, epsilon is the bound.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        excess = np.sinh(orders * epsilon / 2) * np.sinh((orders - 1) * epsilon / 2)
        bound = np.log1p(2 * excess / np.cosh(epsilon / 2)) / (orders - 1)
    return np.fmin(bound, epsilon)
