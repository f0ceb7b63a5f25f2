"""PATE's states: the private one of its queries, and the public one of its student."""

import dataclasses
from typing import Self

import chex
import jax
import numpy as np

from labeldp_jax import accounting, errors
from labeldp_jax.methods.state import STATIC, State
from labeldp_jax.training import members


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Accounted(State):
    account: accounting.Account
    accountant: accounting.Accountant | None = dataclasses.field(metadata=STATIC)
    ledger: accounting.Ledger | None = None

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the guarantee: any earlier spending, and all of the budget, spent or not."""
        if self.accountant is not None and np.ndim(self.account.overdrawn) == 0:
            whole = ((self.accountant.event, 1),)
            if self.ledger is None or (delta is None and self.ledger.entries == whole):
                return self.accountant.guarantee(self.account)
        if self.ledger is None:
            raise errors.SettingsError(
                "Without their ledgers, lanes have no guarantee."
            )
        if np.any(self.account.overdrawn):
            raise errors.BudgetExceededError("An overdrawn account has no guarantee.")
        return self.ledger.guarantee(delta)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PateState(_Accounted):
    """The state of PATE's querying stage: the teachers' votes, the answers and the account.

    Its `votes` and `noise_key` are PRIVATE. So are its `queries`, if the pool's order follows
    the labels. The guarantee covers the rest. Orbax and `flax.serialization` save the votes,
    but not the key, and restore the state with a fresh one.

    Attributes:
      account: What the queries so far have left of the budget.
      accountant: The `Accountant` that keeps that account.
      ledger: Any earlier spending, and the whole of this budget.
      votes: int[queries, classes] of the teachers' exact counts.
      noise_key: The source of all noise. Whoever has it can remove the noise.
      queries: The row of the pool that each query is about, in the order of asking.
      labels: The answer to each query so far, or `NO_ANSWER`.
      taken: How many have been asked.
      pool_mark: If records are protected, a digest of the public pool that `init` got.
        Otherwise zeros.
    """

    accountant: accounting.Accountant = dataclasses.field(metadata=STATIC)
    votes: jax.Array = dataclasses.field(repr=False)
    noise_key: jax.Array | None = dataclasses.field(repr=False)
    queries: jax.Array
    labels: jax.Array
    taken: jax.Array
    pool_mark: jax.Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StudentState(_Accounted):
    """The training state of PATE's student, with the answers that it learns from.

    It holds no vote, no secret and no position of a row, and the guarantee covers all of it.
    A FixMatch student reads the pool by position, so give it one whose order does not follow
    the labels.

    Attributes:
      account: What was left of the budget after those answers.
      accountant: The `Accountant` that keeps that account; None once it is stacked.
      ledger: Any earlier spending, and the whole of this budget.
      train: The member's state: for a model, a `TrainState`.
      examples: The rows of the pool that were answered, and their answers.
      taken: The steps so far.
    """

    train: chex.ArrayTree
    examples: members.Examples
    taken: jax.Array

    def _released(self) -> chex.ArrayTree:
        return self.examples[1]

    def _as_lane(self) -> Self:
        return self.replace(accountant=None)


def check_restored(state: PateState | StudentState) -> None:
    """Raises if the state is a template."""
    if state.ledger is not None and not state.ledger.entries:
        raise errors.SettingsError(
            "This state is a template. Restore a checkpoint into it first."
        )
