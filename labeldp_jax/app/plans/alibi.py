"""`alibi`: Laplace noise, or any other randomizer, and the posterior loss."""

import dataclasses

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.plans import local
from labeldp_jax.app.plans.base import DataInfo, Method, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.errors import SettingsError


def randomizer(
    asked: options.Part, budget: RunBudget, info: DataInfo
) -> mechanisms.Randomizer:
    """Returns the user's randomizer, or the named one at the user's epsilon."""
    if not isinstance(asked, str):
        return mechanisms.checked_randomizer(asked, info.num_classes)
    if asked in mechanisms.PURE:
        return mechanisms.PURE[asked](
            epsilon=budget.pure(), num_classes=info.num_classes
        )
    if asked != "gaussian":
        raise SettingsError(
            f"Unknown mechanism {asked!r}; use {', '.join(mechanisms.PURE)} or gaussian."
        )
    least = mechanisms.Gaussian.calibrated(
        epsilon=budget.gaussian(apart=True),
        delta=budget.delta,
        num_classes=info.num_classes,
    )
    stddev = info.begun.at_least("release", "stddev", least.stddev)
    return dataclasses.replace(least, stddev=stddev)


def plan(
    own: options.Alibi, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Trains a network on one release of every label."""
    asked = "laplace" if own.mechanism is None else own.mechanism
    mechanism = randomizer(asked, budget, info)
    return local.plan(
        own, budget, info, mechanism, spec.any_kind(info, prefer_head=False)
    )


METHOD = Method(plan, options.Alibi, kinds=("classes", "preferences"))
