"""Shared code of the methods that randomize each numeric label once.

The randomizer's prior is either given, or estimated with a part of epsilon.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from labeldp_jax import labels, learners, mechanisms, options
from labeldp_jax.app.plans import local
from labeldp_jax.app.plans.base import DataInfo, Outcome, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.errors import SettingsError
from labeldp_jax.mechanisms.numbers import UNIT_GRID
from labeldp_jax.methods.common import teaching
from labeldp_jax.private_labels import Events

_MAX_FOR_THE_PRIOR = 0.2


def space_of(info: DataInfo) -> labels.NumberSpace:
    """Returns the space of a method that the registry lets learn only numbers."""
    assert isinstance(info.space, labels.NumberSpace)
    return info.space


def what_is_left(epsilon: float, *spent: float) -> float:
    """Returns a hair less than the rest, so that no rounding takes the sum past `epsilon`."""
    return (epsilon - math.fsum(spent)) * (1 - 1e-12)


def randomizer(
    asked: options.Part, budget: RunBudget, info: DataInfo
) -> mechanisms.NumberRandomizer:
    """Returns the user's randomizer for scaled labels, or the named one at their epsilon."""
    if isinstance(asked, str) and asked in mechanisms.OF_NUMBERS:
        return mechanisms.OF_NUMBERS[asked](epsilon=budget.pure(), grid=UNIT_GRID)
    if not isinstance(asked, mechanisms.NumberRandomizer):
        raise SettingsError(
            f"For numbers, the mechanism is {', '.join(mechanisms.OF_NUMBERS)} or a "
            f"GridLaplace, RROnBins or OptimalUnbiased; got {asked!r}."
        )
    grid = space_of(info).scaled(np.array(asked.grid))
    if not np.allclose(grid[[0, -1]], [0, 1], rtol=0, atol=1e-6):
        raise SettingsError("The mechanism's grid must begin and end with the range.")
    return dataclasses.replace(asked, grid=grid.tolist())


def plan(
    asked: options.Part, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Releases every label through the mechanism as it is, with any prior that it has."""
    mechanism = randomizer(asked, budget, info)
    chosen = local.best_learners(spec, info)
    return local.plan(options.Local(), budget, info, mechanism, *chosen)


def plan_with_paid_prior(
    kind: Callable[..., mechanisms.NumberRandomizer],
    budget: RunBudget,
    info: DataInfo,
    spec: learners.Spec,
) -> Plan:
    """Spends a part of epsilon on a histogram, and the rest on the table that suits it."""
    epsilon = budget.pure()
    enough = math.sqrt(len(UNIT_GRID) / info.rows)
    counter = mechanisms.GridCounts(
        epsilon=min(enough, _MAX_FOR_THE_PRIOR * epsilon), grid=UNIT_GRID
    )
    rest = what_is_left(epsilon, counter.epsilon)
    planned = budget.plan(Events.of(counter, kind(epsilon=rest, grid=(0, 1))))
    chosen = local.best_learners(spec, info)

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        prior = counter.prior(vault.release("prior", counter))
        mechanism = kind(epsilon=rest, grid=UNIT_GRID, prior=prior)
        course = local.Course(teaching.of(mechanism, info.space), *chosen)
        outcome = course.learn(context, vault.release("release", mechanism))
        about = {
            "mechanism": mechanisms.describe(mechanism),
            "prior_from": mechanisms.describe(counter),
        }
        return outcome._replace(chosen=outcome.chosen | about)

    return Plan(planned, ("prior", "release"), run, reads_sparse=chosen[0].reads_sparse)
