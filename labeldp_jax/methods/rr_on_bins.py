"""`rr-on-bins`: randomized response on bins of a number, cut to suit a noisy histogram."""

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.run.allowance import Allowance
from labeldp_jax.methods.base import Facts, Method, Plan
from labeldp_jax.methods.common import numbers


def plan(
    own: options.OfNumbers, allowance: Allowance, facts: Facts, spec: learners.Spec
) -> Plan:
    """Pays for the prior, unless the user gave a mechanism. The model learns the bins' means."""
    if own.mechanism is not None:
        return numbers.plan(own.mechanism, allowance, facts, spec)
    return numbers.plan_with_paid_prior(mechanisms.RROnBins, allowance, facts, spec)


METHOD = Method(plan, options.OfNumbers, kinds=("numbers",))
