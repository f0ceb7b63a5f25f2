"""`none`: ordinary training on the true labels, as a baseline. It has no guarantee."""

import dataclasses

import jax
import jax.numpy as jnp

from labeldp_jax import learners, options, runs
from labeldp_jax.methods.base import EPOCHS, Facts, Method, Outcome, Plan
from labeldp_jax.methods.common import local


@dataclasses.dataclass(frozen=True)
class _Exact:
    """The likelihood of labels without noise."""

    num_classes: int

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        return jnp.log(self.unbiased_one_hot(release))

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        return jax.nn.one_hot(release, self.num_classes)


def plan(
    _: options.Nothing, __: runs.Allowance, facts: Facts, spec: learners.Spec
) -> Plan:
    """Takes the labels themselves as the release."""
    learner = spec.any_kind(facts, prefer_head=False)
    course = local.Course(_Exact(facts.num_classes), "posterior", learner)

    def run(context: learners.Context, vault: runs.Vault) -> Outcome:
        return course.learn(context, vault.open(None).labels())

    lineup = course.lineup(lambda _, labels: labels)
    return Plan(runs.Promise(), (), run, lineup, reads_terms=learner.reads_terms)


METHOD = Method(plan, takes=EPOCHS)
