"""Drives PATE's stages for `fit`: the plan, and what a resume keeps."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import numpy as np
from scipy import special

from labeldp_jax import (
    accounting,
    array_ops,
    learners,
    mechanisms,
    methods,
    options,
    training,
)
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.app.plans import held_out
from labeldp_jax.app.plans.base import Context, DataInfo, Outcome, Plan, refuse
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.pate import design, querying
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import PaidRecords, RunLabels
from labeldp_jax.base import Json
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import Network
from labeldp_jax.learners.base import named_rng
from labeldp_jax.methods.pate import answered, into_shards
from labeldp_jax.private_labels import Events

INPUTS = ("public", "votes")


class Student(NamedTuple):
    """A trained student, and its part of the report."""

    network: Network
    chosen: Json
    history: training.History


class Teachers(NamedTuple):
    """The arguments of `PateMethod.vote`, and the `member` that each teacher is.

    Attributes:
      x: [teachers, shard, ...] of their PRIVATE features.
      asked: [queries, ...] of the rows that they vote on.
    """

    member: training.Member
    key: jax.Array
    x: np.ndarray
    asked: np.ndarray
    shared: dict[str, chex.ArrayTree] | None = None


class Models(NamedTuple):
    """How a kind of PATE makes its teachers and its student, from the public pool alone.

    Attributes:
      encoded: The pool under an encoder with ranked columns, if there is one.
      teachers: Maps the labelled rows, int[teachers, shard] of indices into them, and the
        queries to the teachers.
      train_student: Maps rows of the pool, their labels and a checkpoint's name to a student.
    """

    encoded: np.ndarray | None
    teachers: Callable[[PaidRecords, np.ndarray, np.ndarray], Teachers]
    train_student: Callable[[np.ndarray, np.ndarray, str], Student]


class Prepared(NamedTuple):
    """What builds the `Models` of a design, and any guarantee that its teachers have."""

    models: Callable[[Context], Models]
    other_guarantees: tuple[accounting.Guarantee, ...] = ()


def protects(info: DataInfo) -> Unit:
    """Returns "record" if there is a public pool, and else "label"."""
    return "label" if info.public_rows is None else "record"


def _queries(context: Context, encoded: np.ndarray | None, count: int) -> np.ndarray:
    """Returns int[count] of rows of the pool, in the order of asking."""

    def choose() -> np.ndarray:
        if encoded is None:
            rng = named_rng(context.key, "queries")
            return rng.permutation(len(context.pool))[:count]
        return methods.choose_queries(context.key, encoded, count)

    return context.store.once("queries", choose)


def _shards(
    method: methods.PateMethod,
    access: PaidRecords,
    rows: np.ndarray,
    chosen: design.Design,
) -> np.ndarray:
    """Returns int[teachers, shard] of `rows`, which a resumed run finds unchanged."""
    about = chosen.describe() | {"rows": array_ops.digest(rows)}
    order = access.draw(
        "shards", about, lambda key: rows[method.shard(key, len(rows))].ravel()
    )
    return into_shards(order, chosen.teachers)


def _held_out(
    own: options.Teachers, budget: RunBudget, info: DataInfo, spec: Spec
) -> held_out.HeldOut:
    has_labels_alone = info.public_rows is None and info.teachers is None
    if spec.recipe.get("validation_fraction") and not (
        has_labels_alone and budget.epsilon
    ):
        raise SettingsError(
            "Holding out labels needs an epsilon, and no votes or public pool."
        )
    is_by_hand = own.sigma2 is not None or design.is_given(own.aggregator)
    return held_out.for_sums(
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
    spec: Spec,
    prepare: Callable[[design.Design], Prepared],
    most_teachers: int,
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
        own,
        budget,
        rows=rows,
        pool=pool,
        classes=info.num_classes,
        most_teachers=most_teachers,
    )
    build_models, other_guarantees = prepare(chosen)
    cost = Events(tuple(chosen.charges))
    planned = budget.plan(cost, *holding.events, protects=protects(info))

    def run(context: Context, secret: RunLabels) -> Outcome:
        method = querying.method_for(chosen, info.num_classes)
        models = build_models(context)
        queries = _queries(context, models.encoded, chosen.max_queries)
        used, kept = context.split(holding.fraction)
        access = secret.open(cost, used)
        shards = None if info.teachers else _shards(method, access, used, chosen)

        def vote() -> np.ndarray:
            if shards is None:
                return access.labels(queries)
            context.progress.say(
                f"training {chosen.teachers:,} teachers on {shards.shape[1]} rows each"
            )
            teachers = models.teachers(access, shards, queries)
            return dataclasses.replace(method, teacher=teachers.member).vote(
                teachers.key,
                teachers.x,
                access.labels(shards),
                teachers.asked,
                shared=teachers.shared,
                workspace=context.store,
                progress=context.progress,
            )

        def teach(labels: np.ndarray, name: str) -> Student:
            return models.train_student(
                *answered(queries, labels, info.num_classes), name
            )

        def guess(labels: np.ndarray, number: int) -> np.ndarray:
            if np.all(labels == mechanisms.NO_ANSWER):
                return np.full((len(labels), info.num_classes), 1 / info.num_classes)
            student = teach(labels, f"student-{number}").network
            return special.softmax(student.logits(context.pool[queries]), axis=-1)

        votes = context.store.once("votes", vote)
        answers = querying.ask(
            context, access, method, chosen, queries, votes, guess, budget.delta
        )
        count = int(answers.from_teachers.sum())
        context.progress.say(f"the teachers answered {count:,} queries")
        if not count:
            raise SettingsError(
                "No query passed the threshold, so there is no student. The budget is "
                "spent; a new run with a lower threshold spends it again."
            )
        student = teach(np.asarray(answers.labels), "student")
        about = {"answers": count, "votes_given": info.teachers is not None}
        outcome = Outcome(
            learners.Mixture((student.network,)),
            chosen.describe() | about | student.chosen,
            student.history,
        )
        return holding.scored(outcome, context, secret, kept)

    releases = ("shards", *querying.release_names(chosen), holding.name)
    return Plan(planned, releases, run, other_guarantees=other_guarantees)


def check_teachers_are_ours(
    own: options.Teachers, info: DataInfo, **more: object
) -> None:
    """Raises if settings describe teachers whose votes were given in their place."""
    if info.teachers is not None:
        names = ("teachers", "teacher_model", "teacher_epochs")
        refuse("Given votes", **{name: getattr(own, name) for name in names}, **more)
