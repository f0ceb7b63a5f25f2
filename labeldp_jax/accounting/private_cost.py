"""The running data-dependent cost of PATE's answers (Papernot et al., 2017 and 2018)."""

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from labeldp_jax import errors
from labeldp_jax.accounting import renyi
from labeldp_jax.accounting.accountant import Answered, check_answered, check_where
from labeldp_jax.accounting.events import Priced


def _zeros() -> jax.Array:
    return jnp.zeros(len(renyi.ORDERS), jnp.float32)


@flax.struct.dataclass
class PrivateCost:
    """A running total of the data-dependent privacy cost of PATE's answers.

    In PATE (Private Aggregation of Teacher Ensembles), an answer costs less when the
    teachers agree. This total depends on their votes, so it is PRIVATE, and it is not a
    guarantee. Do not publish it or stop on it: the point at which the queries stopped
    would then reveal something about the votes.

    It is a pytree that works under jit, scan and vmap. `labeldp_jax.account` gives the
    same figure in float64, and can add the noise that makes it safe to publish.

    >>> from labeldp_jax import mechanisms, secret_key
    >>> rule = mechanisms.GNMax(sigma=5)
    >>> votes = jnp.array([[200, 50]] * 100)
    >>> cost = PrivateCost().add(rule, votes, rule.aggregate(secret_key(), votes))
    >>> round(float(cost.data_dependent_epsilon(1e-5)), 2)
    0.19

    Attributes:
      private_renyi_dp: The total Renyi DP at each of a fixed list of orders.
      private_remainder: The rounding error of that total, which the next sum makes up.
    """

    private_renyi_dp: jax.Array = flax.struct.field(default_factory=_zeros, repr=False)
    private_remainder: jax.Array = flax.struct.field(default_factory=_zeros, repr=False)

    def add(
        self,
        aggregator: Priced,
        votes: ArrayLike,
        answers: Answered,
        *student: object,
        where: ArrayLike = True,
    ) -> "PrivateCost":
        """Returns the cost after one more query, or a batch of them.

        Args:
          aggregator: `LNMax`, `GNMax`, `ConfidentGNMax` or `InteractiveGNMax`.
          votes: What it was given, with `student` for `InteractiveGNMax`.
          answers: What it returned.
          where: One boolean. If it is false, nothing is added.
        """
        where = check_where(where)
        if not hasattr(aggregator, "private_renyi_dp"):
            raise errors.SettingsError(
                f"{type(aggregator).__name__} has no data-dependent analysis. "
                "An Accountant prices its worst case."
            )
        costs = aggregator.private_renyi_dp(
            jnp.asarray(votes), check_answered(answers), renyi.ORDERS, *student
        )
        # Kahan's sum, since float32 would lose a small cost beside a large total.
        cost = jnp.where(where, costs.sum(0), 0).astype(jnp.float32)
        owed = cost + self.private_remainder
        total = self.private_renyi_dp + owed
        return PrivateCost(total, owed - (total - self.private_renyi_dp))

    def data_dependent_epsilon(self, delta: float) -> jax.Array:
        """Returns the data-dependent epsilon so far, at a `delta` above 0. It is PRIVATE."""
        delta = errors.positive("delta", errors.fraction("delta", delta))
        total = jnp.asarray(self.private_renyi_dp)
        return (total + renyi.conversion(renyi.ORDERS, delta)).min(-1).clip(0)
