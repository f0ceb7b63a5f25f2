"""The plans that randomize each numeric label once, under a prior that is given or paid for."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from labeldp_jax import labels, mechanisms, options
from labeldp_jax.app.plans import held_out, local
from labeldp_jax.app.plans.base import Context, DataInfo, Method, Outcome, Plan
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.mixing import FromRandomized, best_pipelines
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.errors import SettingsError
from labeldp_jax.mechanisms.numbers import UNIT_GRID
from labeldp_jax.methods.base import what_is_left
from labeldp_jax.private_labels import Events

_MAX_FOR_THE_PRIOR = 0.2
# Below this epsilon, the best unbiased table hardly depends on a prior.
_MIN_FOR_A_PRIOR = 2.0


def space_of(info: DataInfo) -> labels.NumberSpace:
    """Returns the space of a method that the registry lets learn only numbers."""
    assert isinstance(info.space, labels.NumberSpace)
    return info.space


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


def _as_it_is(
    asked: options.Part, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """Releases every label through the mechanism, with any prior that it has."""
    mechanism = randomizer(asked, budget, info)
    return local.randomizing(mechanism, budget, info, best_pipelines(spec, info), spec)


def _with_paid_prior(
    kind: Callable[..., mechanisms.NumberRandomizer],
    budget: RunBudget,
    info: DataInfo,
    spec: Spec,
) -> Plan:
    """Spends a part of epsilon on a histogram, and the rest on the table that suits it."""
    epsilon = budget.pure()
    enough = math.sqrt(len(UNIT_GRID) / info.rows)
    counter = mechanisms.GridCounts(
        epsilon=min(enough, _MAX_FOR_THE_PRIOR * epsilon), grid=UNIT_GRID
    )
    rest = what_is_left(epsilon, counter.epsilon)
    planned = budget.plan(Events.of(counter, kind(epsilon=rest, grid=(0, 1))))
    pipelines = best_pipelines(spec, info)

    def run(context: Context, secret: RunLabels) -> Outcome:
        prior = counter.prior(secret.release("prior", counter))
        mechanism = kind(epsilon=rest, grid=UNIT_GRID, prior=prior)
        holding = held_out.for_release(spec, info, mechanism)
        training = FromRandomized(mechanism, holding, pipelines)
        outcome = training.release_and_learn(context, secret)
        described = {"prior_from": mechanisms.describe(counter)}
        return outcome._replace(chosen=outcome.chosen | described)

    reads_sparse = pipelines[0].reads_sparse
    return Plan(planned, ("prior", "release"), run, reads_sparse=reads_sparse)


def _unbiased(
    own: options.OfNumbers, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """Pays for a prior where that helps, unless the user gave a mechanism."""
    if own.mechanism is None and budget.pure() >= _MIN_FOR_A_PRIOR:
        return _with_paid_prior(mechanisms.OptimalUnbiased, budget, info, spec)
    return _as_it_is(own.mechanism or "unbiased", budget, info, spec)


def _rr_on_bins(
    own: options.OfNumbers, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """Pays for the prior, unless the user gave a mechanism. The model learns the bins' means."""
    if own.mechanism is None:
        return _with_paid_prior(mechanisms.RROnBins, budget, info, spec)
    return _as_it_is(own.mechanism, budget, info, spec)


UNBIASED = Method(_unbiased, options.OfNumbers, kinds=("numbers",))
RR_ON_BINS = Method(_rr_on_bins, options.OfNumbers, kinds=("numbers",))
