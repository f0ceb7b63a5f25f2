"""`unbiased`: replaces each numeric label by an unbiased noisy one, of the least variance."""

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.run.allowance import Allowance
from labeldp_jax.methods.base import Facts, Method, Plan
from labeldp_jax.methods.common import numbers

_MIN_FOR_A_PRIOR = 2.0  # Below this epsilon, the best table hardly depends on one.


def plan(
    own: options.OfNumbers, allowance: Allowance, facts: Facts, spec: learners.Spec
) -> Plan:
    """Pays for a prior where that helps, unless the user gave a mechanism."""
    if own.mechanism is None and allowance.pure() >= _MIN_FOR_A_PRIOR:
        kind = mechanisms.OptimalUnbiased
        return numbers.plan_with_paid_prior(kind, allowance, facts, spec)
    return numbers.plan(own.mechanism or "unbiased", allowance, facts, spec)


METHOD = Method(plan, options.OfNumbers, kinds=("numbers",))
