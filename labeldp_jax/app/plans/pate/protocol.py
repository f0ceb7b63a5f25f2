"""Drives PATE's stages for `fit`: the plan, the vault, and what a resume keeps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from labeldp_jax import (
    accounting,
    array_ops,
    learners,
    mechanisms,
    options,
    training,
)
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.app.plans import held_out
from labeldp_jax.app.plans.base import DataInfo, Outcome, Plan, refuse
from labeldp_jax.app.plans.pate import design, querying
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import PaidRecords, RunLabels
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import Network
from labeldp_jax.methods.pate import stages
from labeldp_jax.private_labels import Events

INPUTS = ("public", "votes")


class Taught(NamedTuple):
    """A trained student, and its part of the report."""

    network: Network
    chosen: dict[str, Any]
    history: training.History


class School(NamedTuple):
    """The functions by which a kind of PATE trains its teachers and its student.

    They are built from the public pool alone.

    Attributes:
      encoded: The pool under a fitted encoder, if there is one.
      vote: Maps the labelled rows, [teachers, shard] of indices into them, and rows of
        the pool to the counts of the teachers' votes there.
      teach: Maps rows of the pool, their labels and a name to a student.
    """

    encoded: np.ndarray | None
    vote: Callable[[PaidRecords, np.ndarray, np.ndarray], np.ndarray]
    teach: Callable[[np.ndarray, np.ndarray, str], Taught]


class Prepared(NamedTuple):
    """A method's models, checked against the design, and what its teachers promise."""

    open_school: Callable[[learners.Context], School]
    other_guarantees: tuple[accounting.Guarantee, ...] = ()


def protects(info: DataInfo) -> Unit:
    """Returns "record" if there is a public pool, and else "label"."""
    return "label" if info.public_rows is None else "record"


def _shards(access: PaidRecords, rows: np.ndarray, chosen: design.Design) -> np.ndarray:
    about = chosen.describe() | {"rows": array_ops.digest(rows)}
    order = access.draw("shards", about, functools.partial(stages.shuffle, rows))
    return stages.cut(order, chosen.teachers)


def _held_out(
    own: options.Teachers, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> held_out.HeldOut:
    has_labels_alone = info.public_rows is None and info.teachers is None
    if spec.recipe.get("validation_fraction") and not (
        has_labels_alone and budget.epsilon
    ):
        raise SettingsError(
            "Holding out labels needs an epsilon, and no votes or public pool."
        )
    is_by_hand = own.sigma2 is not None or design.is_given(own.aggregator)
    return held_out.plan(
        spec,
        budget,
        info,
        beside_gaussian=design.is_gaussian(own, budget.delta),
        # Held-out labels cost the full epsilon, which would undo a data-dependent one.
        by_default=has_labels_alone and not is_by_hand,
    )


def plan(
    own: options.Teachers,
    budget: RunBudget,
    info: DataInfo,
    spec: learners.Spec,
    prepare: Callable[[design.Design], Prepared],
    **limits: int,
) -> Plan:
    """Fixes the design and its guarantee. `prepare` checks the models against it."""
    holding = _held_out(own, budget, info, spec)
    rows = info.rows - holding.rows
    if info.teachers is not None:
        own = dataclasses.replace(own, teachers=info.teachers)
    elif (own.teachers or 0) > rows:
        raise SettingsError(
            f"{rows} rows cannot serve {own.teachers} teachers; use fewer."
        )
    pool = info.public_rows or info.rows
    chosen = design.choose(
        own, budget, rows=rows, pool=pool, classes=info.num_classes, **limits
    )
    open_school, other_guarantees = prepare(chosen)
    cost = Events(tuple(chosen.charges))
    planned = budget.plan(cost, *holding.costs, protects=protects(info))

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        school = open_school(context)
        queries = querying.choose_queries(context, school.encoded, chosen.max_queries)
        used, kept = context.split(holding.fraction)
        access = vault.open(cost, used)
        theirs = None if info.teachers else _shards(access, used, chosen)

        def vote() -> np.ndarray:
            if theirs is None:
                return access.labels(queries)
            context.progress.say(
                f"training {chosen.teachers:,} teachers on {rows // chosen.teachers} rows each"
            )
            return school.vote(access, theirs, queries)

        def teach(labels: np.ndarray, name: str) -> Taught:
            known = stages.answered(queries, labels, info.num_classes)
            return school.teach(*known, name)

        def guess(labels: np.ndarray, number: int) -> np.ndarray:
            if np.all(labels == mechanisms.NO_ANSWER):
                return np.full((len(labels), info.num_classes), 1 / info.num_classes)
            student = teach(labels, f"student-{number}").network
            return special.softmax(student.logits(context.pool[queries]), axis=-1)

        votes = context.workspace.once("votes", vote)
        answers = querying.ask(context, access, chosen, votes, guess, budget.delta)
        count = int(answers.from_teachers.sum())
        context.progress.say(f"the teachers answered {count:,} queries")
        if not count:
            raise SettingsError(
                "No query passed the threshold, so there is no student. The budget is "
                "spent; a new run with a lower threshold spends it again."
            )
        student = teach(np.asarray(answers.labels), "student")
        about = {"answers": count, "votes_given": info.teachers is not None}
        validation, quality = holding.score(context, vault, kept, student.network)
        return Outcome(
            learners.Mixture((student.network,)),
            chosen.describe() | about | student.chosen,
            validation,
            student.history,
            quality,
        )

    releases = ("shards", *querying.release_names(chosen), holding.name)
    return Plan(planned, releases, run, other_guarantees=other_guarantees)


def check_teachers_are_ours(
    own: options.Teachers, info: DataInfo, **more: object
) -> None:
    """Raises if settings describe teachers whose votes were given in their place."""
    if info.teachers is not None:
        names = ("teachers", "teacher_model", "teacher_epochs")
        refuse("Given votes", **{name: getattr(own, name) for name in names}, **more)
