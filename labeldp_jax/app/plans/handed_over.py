"""Trains on labels that are randomized already. It draws nothing and spends nothing."""

import functools

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.plans import local
from labeldp_jax.app.plans.base import ALL_KINDS, DataInfo, Method, Outcome, Plan
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.errors import SettingsError
from labeldp_jax.methods.common import teaching


def _plan(
    name: str,
    own: options.Local,
    budget: RunBudget,
    info: DataInfo,
    spec: learners.Spec,
) -> Plan:
    assert info.handed_over is not None
    mechanism_name, mechanism, guarantee = info.handed_over
    if name not in ("auto", "alibi", mechanism_name):
        raise SettingsError(
            f"These labels are randomized already, so the method {name} does not apply."
        )
    if budget.epsilon is not None and budget.epsilon < (guarantee.epsilon or 0):
        raise SettingsError(
            f"These labels were released at epsilon {guarantee.epsilon:g}. Leave out --epsilon."
        )
    if name == "auto":
        chosen = local.best_learners(spec, info)
    else:
        chosen = [spec.any_kind(info, prefer_head=False)]
    taught = teaching.of(mechanism, info.space, own.post_processing)
    course = local.Course(taught, *chosen)
    about = {
        "mechanism": mechanisms.describe(mechanism),
        "guarantee_from": "the manifest",
    }

    def run(context: learners.Context, _: RunLabels) -> Outcome:
        assert context.handed_over is not None
        outcome = course.learn(context, context.handed_over)
        return outcome._replace(chosen=outcome.chosen | about)

    return Plan(
        PlannedGuarantee(guarantee), (), run, reads_sparse=chosen[0].reads_sparse
    )


def method(name: str) -> Method:
    """Returns what stands in for the method that the user named."""
    return Method(functools.partial(_plan, name), options.Local, kinds=ALL_KINDS)
