"""`unbiased`: replaces each numeric label by an unbiased noisy one, of the least variance."""

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.plans import numbers
from labeldp_jax.app.plans.base import DataInfo, Method, Plan
from labeldp_jax.app.run.budget import RunBudget

_MIN_FOR_A_PRIOR = 2.0  # Below this epsilon, the best table hardly depends on one.


def plan(
    own: options.OfNumbers, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Pays for a prior where that helps, unless the user gave a mechanism."""
    if own.mechanism is None and budget.pure() >= _MIN_FOR_A_PRIOR:
        kind = mechanisms.OptimalUnbiased
        return numbers.plan_with_paid_prior(kind, budget, info, spec)
    return numbers.plan(own.mechanism or "unbiased", budget, info, spec)


METHOD = Method(plan, options.OfNumbers, kinds=("numbers",))
