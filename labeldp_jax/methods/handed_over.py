"""Trains on labels that are randomized already. It draws nothing and spends nothing."""

import functools

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.run.allowance import Allowance, Promise
from labeldp_jax.app.run.vault import Vault
from labeldp_jax.errors import SettingsError
from labeldp_jax.methods.base import ALL_KINDS, Facts, Method, Outcome, Plan
from labeldp_jax.methods.common import local, teaching


def _plan(
    name: str,
    own: options.Local,
    allowance: Allowance,
    facts: Facts,
    spec: learners.Spec,
) -> Plan:
    assert facts.handed_over is not None
    mechanism_name, mechanism, guarantee = facts.handed_over
    if name not in ("auto", "alibi", mechanism_name):
        raise SettingsError(
            f"These labels are randomized already, so the method {name} does not apply."
        )
    if allowance.epsilon is not None and allowance.epsilon < (guarantee.epsilon or 0):
        raise SettingsError(
            f"These labels were released at epsilon {guarantee.epsilon:g}. Leave out --epsilon."
        )
    if name == "auto":
        chosen = local.best_learners(spec, facts)
    else:
        chosen = [spec.any_kind(facts, prefer_head=False)]
    taught = teaching.of(mechanism, facts.space, own.post_processing)
    course = local.Course(taught, *chosen)
    about = {
        "mechanism": mechanisms.describe(mechanism),
        "guarantee_from": "the manifest",
    }

    def run(context: learners.Context, _: Vault) -> Outcome:
        assert context.handed_over is not None
        outcome = course.learn(context, context.handed_over)
        return outcome._replace(chosen=outcome.chosen | about)

    return Plan(Promise(guarantee), (), run, reads_terms=chosen[0].reads_terms)


def method(name: str) -> Method:
    """Returns what stands in for the method that the user named."""
    return Method(functools.partial(_plan, name), options.Local, kinds=ALL_KINDS)
