"""`rr-on-bins`: randomized response on bins of a number, cut to suit a noisy histogram."""

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.plans import numbers
from labeldp_jax.app.plans.base import DataInfo, Method, Plan
from labeldp_jax.app.run.budget import RunBudget


def plan(
    own: options.OfNumbers, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Pays for the prior, unless the user gave a mechanism. The model learns the bins' means."""
    if own.mechanism is not None:
        return numbers.plan(own.mechanism, budget, info, spec)
    return numbers.plan_with_paid_prior(mechanisms.RROnBins, budget, info, spec)


METHOD = Method(plan, options.OfNumbers, kinds=("numbers",))
