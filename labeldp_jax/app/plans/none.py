"""`none`: ordinary training on the true labels, as a baseline. It has no guarantee."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import learners, options
from labeldp_jax.app.plans import local
from labeldp_jax.app.plans.base import (
    ALL_KINDS,
    EPOCHS,
    DataInfo,
    Method,
    Outcome,
    Plan,
)
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.methods.common import teaching


@dataclasses.dataclass(frozen=True)
class _Exact:
    """The likelihood and the moments of labels without noise."""

    num_classes: int
    variance: float = 0.0

    def moments(self, release: np.ndarray) -> np.ndarray:
        return np.column_stack([release, np.square(release), np.zeros(len(release))])

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        return jnp.log(self.unbiased_one_hot(release))

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        return jax.nn.one_hot(release, self.num_classes)


def plan(
    _: options.Nothing, __: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Takes the labels themselves as the release."""
    learner = spec.any_kind(info, prefer_head=False)
    course = local.Course(teaching.of(_Exact(info.num_classes), info.space), learner)

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        return course.learn(context, vault.open(None).labels())

    lineup = course.lineup(lambda _, labels: labels)
    return Plan(PlannedGuarantee(), (), run, lineup, reads_sparse=learner.reads_sparse)


METHOD = Method(plan, takes=EPOCHS, kinds=ALL_KINDS)
