"""Turns a run's privacy budget and its planned releases into the guarantee that it states."""

import dataclasses
from typing import NamedTuple

from labeldp_jax import accounting, errors
from labeldp_jax.accounting import composition, groups
from labeldp_jax.accounting.guarantee import Neighbours, Unit
from labeldp_jax.private_labels import Events

_CALIBRATION_SLACK = 1e-3  # Calibration stops a hair short of its target.


class PlannedGuarantee(NamedTuple):
    """A guarantee that is fixed before any label is read; with the defaults, none.

    Attributes:
      guarantee: It holds if the noise is secret.
      mu: The sensitivity over the noise of the whole run, if all of that is Gaussian.
      rows_per_person: The cap, if the guarantee is for each person.
    """

    guarantee: accounting.Guarantee = accounting.Guarantee()
    mu: float | None = None
    rows_per_person: int | None = None

    def check_covers(self, *costs: Events) -> None:
        """Raises unless these costs, for disjoint sets of rows, keep the guarantee."""
        stated = self.guarantee
        if stated.protects is None or stated.neighbours is None:
            return
        room = RunBudget(stated.epsilon, stated.delta or 0.0, self.rows_per_person)
        spent = room.plan(
            *costs, protects=stated.protects, neighbours=stated.neighbours
        )
        if self.mu is not None and not (spent.mu and spent.mu <= self.mu):
            raise errors.BudgetExceededError(
                "This is not the Gaussian noise that was planned."
            )


@dataclasses.dataclass(frozen=True)
class RunBudget:
    """The user's epsilon and delta. With `rows_per_person` they are for all of one's rows."""

    epsilon: float | None
    delta: float = 0.0
    rows_per_person: int | None = None

    def _row_epsilon(self, delta: float, apart: bool) -> float:
        if self.epsilon is None:
            raise errors.SettingsError(
                "This method needs an epsilon, such as --epsilon 1."
            )
        return groups.row_epsilon(
            self.epsilon, delta, self.rows_per_person or 1, apart=apart
        )

    def pure(self) -> float:
        """Returns the epsilon that one row may spend on pure mechanisms."""
        return self._row_epsilon(0.0, apart=False)

    def gaussian(self, *, apart: bool = False) -> float:
        """Returns the epsilon that one row may spend on Gaussian noise, at `delta`."""
        return self._row_epsilon(self.delta, apart)

    def plan(
        self,
        *costs: Events,
        protects: Unit = "label",
        neighbours: Neighbours = "replace-one",
    ) -> PlannedGuarantee:
        """Prices costs for disjoint sets of rows: a changed row pays only one, so the worst.

        The sets must be chosen without labels. The user's delta is stated only if a
        release needs it.

        Raises:
          BudgetExceededError: if that is more than is allowed.
        """
        empty = accounting.Ledger(protects, neighbours)
        parts = [
            empty.add_all(cost.charges, secret_noise=True).entries for cost in costs
        ]
        deltas = [
            composition.least_delta(cost.charges)
            if cost.is_only(accounting.DpEvent)
            else self.delta
            for cost in costs
        ]
        delta = max(deltas)
        apart = all(cost.apart for cost in costs)
        if self.rows_per_person is None:
            epsilon = max(map(composition.composed_epsilon, parts, deltas))
        else:
            epsilon = groups.group_epsilon(
                parts, self.rows_per_person, delta, apart=apart
            )
            protects = "user-labels"
        guarantee = accounting.Guarantee(
            protects, neighbours, self._stated(epsilon, delta), delta, secret_noise=True
        )
        mu = None
        if all(cost.is_only(accounting.GaussianEvent) for cost in costs):
            reach = groups.reach(self.rows_per_person or 1, apart=apart)
            mu = reach * max(map(composition.gaussian_mu, parts))
        return PlannedGuarantee(guarantee, mu, self.rows_per_person)

    def _stated(self, epsilon: float, delta: float) -> float:
        if not epsilon < float("inf"):
            raise errors.SettingsError(
                "This noise needs a delta above 0, such as --delta 1e-5."
            )
        if self.epsilon is None:
            return epsilon
        if epsilon > self.epsilon or delta > self.delta:
            raise errors.BudgetExceededError(
                f"This would bring epsilon to {epsilon:.6g} at delta {delta:g}, past the "
                f"budget of {self.epsilon:g} at {self.delta:g}."
            )
        is_as_asked = self.epsilon <= epsilon * (1 + _CALIBRATION_SLACK)
        return self.epsilon if is_as_asked else epsilon
