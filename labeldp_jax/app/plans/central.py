"""Shared code of the central methods, which release noisy totals over many rows, once."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import optax
from scipy import special

from labeldp_jax import accounting, features, learners, mechanisms, options, training
from labeldp_jax.app.plans import held_out
from labeldp_jax.app.plans.base import DataInfo, Outcome, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import search, totals
from labeldp_jax.private_labels import Events
from labeldp_jax.training.trainer import Loss


class Measured(NamedTuple):
    """The arguments of `totals.fit`, and the report's description of the mechanism."""

    points: np.ndarray
    measurements: totals.Measurements
    precision: float | np.ndarray
    about: learners.Json


Measure = Callable[[learners.Context, RunLabels, np.ndarray, np.ndarray], Measured]
"""Releases totals, given the encoded features of all rows and the rows to add up."""


def check_ranked(encoder: str | None) -> None:
    """Raises unless `encoder` is left open, or gives uncorrelated columns, strongest first."""
    if encoder is not None and not features.featurizer(encoder).ranked:
        ranked = [name for name, kind in features.FEATURIZERS.items() if kind.ranked]
        raise SettingsError(f"This method needs a fitted encoder: {', '.join(ranked)}.")


def own_totals(
    own: options.Central, over: str, info: DataInfo
) -> mechanisms.Totals | None:
    """Returns the user's mechanism, if there is one and it adds up what the method does."""
    if own.mechanism is None:
        return None
    if not isinstance(own.mechanism, mechanisms.Totals) or own.mechanism.over != over:
        raise SettingsError(
            f"This method takes no mechanism but a Totals over {over}; leave it out."
        )
    return mechanisms.checked_totals(own.mechanism, info.num_classes)


def student(spec: learners.Spec, info: DataInfo) -> learners.Learner | None:
    """Returns the learner of the model that the user asked for, unless that is a linear head."""
    if spec.model in (None, "linear") and not spec.wants_steps:
        return None
    return dataclasses.replace(spec, encoder=None).any_kind(info, prefer_head=False)


def distil(
    context: learners.Context,
    learner: learners.Learner,
    loss: Loss,
    targets: np.ndarray,
) -> tuple[learners.Network, learners.Json]:
    """Fits the learner to a head's predictions for all rows, and says what it chose."""
    context.progress.say("distilling the linear head into the model")
    encoder, x = learner.encode(context)
    task = learners.Task(x, loss, targets, np.arange(len(x)), sparse_x=context.sparse_x)
    fitted = learner.fit(context, task, name="student")
    return fitted.network(encoder, learner.model), fitted.chosen


def plan(
    budget: RunBudget,
    info: DataInfo,
    spec: learners.Spec,
    *,
    release: str,
    priced_as: mechanisms.Totals,
    measure: Measure,
) -> Plan:
    """Fits a linear head to the totals, and distils it into a network if one is asked for."""
    check_ranked(spec.encoder)
    head = spec.for_model(None).choose(info, prefer_head=True)
    pupil = student(spec, info)
    passes = search.PASSES if pupil else spec.recipe.get("epochs", search.PASSES)
    is_gaussian = isinstance(priced_as.event, accounting.GaussianEvent)
    holding = held_out.plan(spec, budget, info, beside_gaussian=is_gaussian)
    planned = budget.plan(Events.of(priced_as), *holding.costs)

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        encoder, x = head.encode(context)
        rows, kept = context.split(holding.fraction)
        measured = measure(context, vault, x, rows)
        choice = totals.fit(
            context.public_rng("fission"),
            measured.points,
            measured.measurements,
            precision=measured.precision,
            passes=passes,
            progress=context.progress,
        )
        network = learners.Network(
            encoder, head.model, training.linear_variables(choice.weights)
        )
        chosen = {"mechanism": measured.about, **head.describe(), **choice.describe()}
        if pupil is not None:
            logits = training.linear_logits(choice.weights, x)
            network, chosen["student"] = distil(
                context,
                pupil,
                optax.softmax_cross_entropy,
                special.softmax(logits, axis=-1),
            )
        validation, quality = holding.score(context, vault, kept, network)
        mixture = learners.Mixture((network,))
        return Outcome(mixture, chosen, validation, choice.history, quality)

    return Plan(
        planned,
        (release, holding.name),
        run,
        reads_sparse=bool(pupil and pupil.reads_sparse),
    )
