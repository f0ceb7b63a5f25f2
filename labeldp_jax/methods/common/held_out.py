"""The rows that a central method keeps out of its totals or teachers, to score itself."""

import math
from typing import NamedTuple

import numpy as np

from labeldp_jax import learners, mechanisms, runs, storage
from labeldp_jax.methods.base import Facts

_FRACTION = 0.03
_WIDEST_USEFUL_MARGIN = 0.1


class HeldOut(NamedTuple):
    """How many rows, and what randomizes their labels; with the defaults, none.

    Nothing else reads those labels, so their release costs nothing on top.
    """

    fraction: float = 0.0
    rows: int = 0
    mechanism: mechanisms.SubsetSelection | None = None

    @property
    def costs(self) -> list[runs.Cost]:
        """What these rows pay, if there are any."""
        return [runs.Cost.of(self.mechanism)] if self.mechanism and self.rows else []

    def release(
        self, vault: runs.Vault, rows: np.ndarray
    ) -> learners.Validation | None:
        """Randomizes the labels of `rows`."""
        if self.mechanism is None or not len(rows):
            return None
        release = vault.release("validation", self.mechanism, rows)
        return learners.Validation(rows, release, self.mechanism)

    def report(
        self,
        context: learners.Context,
        vault: runs.Vault,
        rows: np.ndarray,
        network: learners.Network,
    ) -> learners.Json | None:
        """Releases `rows`, and returns the report's `validation` of `network`."""
        if (validation := self.release(vault, rows)) is None:
            return None
        return validation.report(
            network.logits(
                storage.take(context.pool, rows), context.terms_of(rows), cache=True
            )
        )


def of_fraction(fraction: float, epsilon: float, facts: Facts) -> HeldOut:
    """Holds out so many, at the epsilon that a row may spend."""
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=facts.num_classes)
    return HeldOut(fraction, int(fraction * facts.rows), subset)


def if_useful(epsilon: float, facts: Facts) -> HeldOut:
    """Holds out 3%, if that estimates accuracy well enough to be of use."""
    rows = int(_FRACTION * facts.rows)
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=facts.num_classes)
    true, other = subset.rates
    margin = 1.96 * 0.5 / (true - other) / math.sqrt(max(rows, 1))
    is_useful = margin <= _WIDEST_USEFUL_MARGIN and rows >= 100
    return HeldOut(_FRACTION, rows, subset) if is_useful else HeldOut()


def plan(
    spec: learners.Spec,
    allowance: runs.Allowance,
    facts: Facts,
    *,
    beside_gaussian: bool,
    by_default: bool = True,
) -> HeldOut:
    """Holds out what the user asks; or else, `by_default`, what is useful.

    Args:
      beside_gaussian: Whether the other rows get Gaussian noise. A person's rows may lie
        on both sides, so that decides what a held-out row may spend.
    """
    fraction = spec.recipe.get("validation_fraction")
    is_wanted = (
        by_default and allowance.epsilon is not None
        if fraction is None
        else fraction > 0
    )
    if not is_wanted:
        return HeldOut()
    epsilon = allowance.gaussian() if beside_gaussian else allowance.pure()
    return (
        if_useful(epsilon, facts)
        if fraction is None
        else of_fraction(fraction, epsilon, facts)
    )
