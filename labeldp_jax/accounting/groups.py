"""Group privacy: turns a guarantee for one row into one for a person with several rows."""

import math
from collections.abc import Sequence
from fractions import Fraction

from labeldp_jax import errors
from labeldp_jax.accounting import composition
from labeldp_jax.accounting.events import DpEvent, Event, GaussianEvent
from labeldp_jax.accounting.gaussian import calibrate_gaussian, gaussian_epsilon


def reach(rows: int, *, apart: bool) -> float:
    """Returns the factor by which changing so many rows multiplies an L2 sensitivity.

    Rows that are released `apart` move different coordinates. In a sum or a count of
    votes they may all move the same ones.
    """
    return math.sqrt(rows) if apart else rows


def row_epsilon(
    epsilon: float, delta: float, rows: int, *, apart: bool = False
) -> float:
    """Returns the epsilon of one row, at which `rows` rows together cost `epsilon`.

    With a delta it is for Gaussian noise at that delta.
    """
    share = epsilon / rows
    while Fraction(repr(share)) * rows > Fraction(repr(epsilon)):
        share = math.nextafter(share, 0)
    if not delta or rows == 1:
        return share
    stddev = calibrate_gaussian(
        epsilon=epsilon, delta=delta, l2_sensitivity=reach(rows, apart=apart)
    )
    gaussian = gaussian_epsilon(1 / stddev, delta)
    # A central method may also randomize held-out rows at this epsilon.
    return gaussian if apart else min(gaussian, share)


def group_epsilon(
    parts: Sequence[Sequence[tuple[Event, int]]],
    rows: int,
    delta: float,
    *,
    apart: bool = False,
) -> float:
    """Returns epsilon for `rows` rows, wherever they fall among disjoint `parts`.

    Changing k rows multiplies a pure epsilon by k, and a Gaussian's sensitivity by `reach`.
    """
    pure, mu = 0.0, 0.0
    for entries in parts:
        if all(isinstance(e, DpEvent) and not e.delta for e, _ in entries):
            pure = max(pure, composition.composed_epsilon(entries, 0.0))
        elif all(isinstance(e, GaussianEvent) for e, _ in entries):
            mu = max(mu, composition.gaussian_mu(entries))
        else:
            raise errors.SettingsError(
                "A guarantee for each person needs pure DP or Gaussian noise."
            )
    return max(
        float(Fraction(repr(pure)) * k)
        + gaussian_epsilon(reach(rows - k, apart=apart) * mu, delta)
        for k in range(rows + 1)
    )
