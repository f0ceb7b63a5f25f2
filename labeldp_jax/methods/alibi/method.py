"""`alibi`: Laplace noise, or any other randomizer, and the posterior loss."""

import dataclasses

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.run.allowance import Allowance
from labeldp_jax.errors import SettingsError
from labeldp_jax.methods.base import Facts, Method, Plan
from labeldp_jax.methods.common import local


def randomizer(
    asked: options.Part, allowance: Allowance, facts: Facts
) -> mechanisms.Randomizer:
    """Returns the user's randomizer, or the named one at the user's epsilon."""
    if not isinstance(asked, str):
        return mechanisms.checked_randomizer(asked, facts.num_classes)
    if asked in mechanisms.PURE:
        return mechanisms.PURE[asked](
            epsilon=allowance.pure(), num_classes=facts.num_classes
        )
    if asked != "gaussian":
        raise SettingsError(
            f"Unknown mechanism {asked!r}; use {', '.join(mechanisms.PURE)} or gaussian."
        )
    least = mechanisms.Gaussian.calibrated(
        epsilon=allowance.gaussian(apart=True),
        delta=allowance.delta,
        num_classes=facts.num_classes,
    )
    stddev = facts.begun.at_least("release", "stddev", least.stddev)
    return dataclasses.replace(least, stddev=stddev)


def plan(
    own: options.Alibi, allowance: Allowance, facts: Facts, spec: learners.Spec
) -> Plan:
    """Trains a network on one release of every label."""
    asked = "laplace" if own.mechanism is None else own.mechanism
    mechanism = randomizer(asked, allowance, facts)
    return local.plan(
        own, allowance, facts, mechanism, spec.any_kind(facts, prefer_head=False)
    )


METHOD = Method(plan, options.Alibi, kinds=("classes", "preferences"))
