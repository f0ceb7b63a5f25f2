"""What both PATE methods do around their teachers and their student."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from labeldp_jax import accounting, mechanisms, randomness, storage, training
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.api.settings import Settings
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners.predictor import Mixture, Network
from labeldp_jax.methods.common import held_out
from labeldp_jax.methods.pate import design, querying
from labeldp_jax.runs.job import (
    Facts,
    Job,
    Outcome,
    Plan,
    empty_ledger,
    gaussian_mu,
    stated,
)


class Taught(NamedTuple):
    """A student, and its part of the report."""

    network: Network
    chosen: dict[str, Any]
    history: training.History


class School(NamedTuple):
    """How one method's teachers and student learn. All of it comes from the pool.

    Attributes:
      encoded: The pool under a fitted encoder, if there is one.
      predict: Maps [teachers, shard] of the job's rows, and rows of the pool, to each
        teacher's votes there.
      teach: Maps rows of the pool, their labels and a name to a student.
    """

    encoded: np.ndarray | None
    predict: Callable[[np.ndarray, np.ndarray], np.ndarray]
    teach: Callable[[np.ndarray, np.ndarray, str], Taught]


class Prepared(NamedTuple):
    """A method's models, checked against the design, and what its teachers promise."""

    open_school: Callable[[Job], School]
    other_guarantees: tuple[accounting.Guarantee, ...] = ()


def protects(facts: Facts) -> Unit:
    """Returns "record" if there is a public pool, and else "label"."""
    return "label" if facts.public_rows is None else "record"


def voting(member: training.Member) -> training.Member:
    """Returns `member` with one vote a row in place of its logits."""
    return member._replace(output=lambda *a: mechanisms.cast_votes(member.output(*a)))


def shards(job: Job, rows: np.ndarray, chosen: design.Design) -> np.ndarray:
    """Cuts `rows` into [teachers, shard] by a secret shuffle; the remainder is unused.

    Rows come sorted by their features, so replacing a record can move them all. Under
    a secret shuffle the shards have the same law in any order, and one teacher changes.
    """

    def shuffle(key: jax.Array) -> np.ndarray:
        return rows[randomness.permutation(key, len(rows))]

    order = job.draw_once(
        "shards", chosen.describe() | {"rows": storage.digest(rows)}, shuffle
    )
    teachers = chosen.teachers
    return order[: len(rows) // teachers * teachers].reshape(teachers, -1)


def plan(
    settings: Settings,
    facts: Facts,
    options: design.Options,
    prepare: Callable[[design.Design], Prepared],
    **limits: int,
) -> Plan:
    """Fixes the design and its guarantee. `prepare` checks the models against it."""
    settings.refuse("mechanism", "post_processing", "patience")
    if facts.teachers is not None:
        settings.refuse(
            "teachers",
            "teacher_model",
            "teacher_epochs",
            "teacher_steps",
            "teacher_epsilon",
        )
        options = dataclasses.replace(options, teachers=facts.teachers)
    # Held-out labels cost the full epsilon, which would undo a data-dependent one.
    can_hold_out = facts.public_rows is None and facts.teachers is None
    wanted = can_hold_out and options.sigma2 is None
    if settings.recipe.get("validation_fraction") and not (
        can_hold_out and settings.epsilon
    ):
        raise SettingsError(
            "Holding out labels needs an epsilon, and no votes or public pool."
        )
    holding = held_out.plan(settings, facts, by_default=wanted)
    rows = facts.rows - holding.rows
    if facts.teachers is None and (options.teachers or 0) > rows:
        raise SettingsError(
            f"{rows} rows cannot serve {options.teachers} teachers; use fewer."
        )
    pool = facts.public_rows or facts.rows
    chosen = design.choose(
        settings, options, rows=rows, pool=pool, classes=facts.num_classes, **limits
    )
    open_school, other_guarantees = prepare(chosen)

    is_pure = isinstance(chosen.aggregator, mechanisms.LNMax)
    empty = empty_ledger(
        dataclasses.replace(settings, delta=None) if is_pure else settings,
        protects(facts),
    )
    promised = (
        empty.add_all(chosen.charges, secret_noise=True),
        *holding.promised(empty),
    )
    promise = stated(settings, *promised)

    def run(job: Job) -> Outcome:
        school = open_school(job)
        queries = querying.choose_queries(job, pool, school.encoded, chosen.max_queries)
        used, kept = job.split(holding.fraction)
        own = None if facts.teachers else shards(job, used, chosen)

        def vote() -> np.ndarray:
            if own is None:
                return job.true_labels[queries]
            job.progress.say(
                f"training {chosen.teachers:,} teachers on {rows // chosen.teachers} rows each"
            )
            predictions = school.predict(own, queries)
            return mechanisms.count_votes(predictions, facts.num_classes)

        def teach(labels: np.ndarray, name: str) -> Taught:
            known = labels != mechanisms.NO_ANSWER
            return school.teach(queries[known], labels[known], name)

        def guess(labels: np.ndarray, number: int) -> np.ndarray:
            if np.all(labels == mechanisms.NO_ANSWER):
                return np.full((len(labels), facts.num_classes), 1 / facts.num_classes)
            student = teach(labels, f"student-{number}").network
            return special.softmax(student.logits(job.pool[queries]), axis=-1)

        ledger = empty.add_all(
            chosen.charges, secret_noise=randomness.is_secret(job.noise_key)
        )
        votes = job.workspace.once("votes", vote)
        answers = querying.ask(job, chosen, votes, guess, settings.delta)
        count = int(answers.from_teachers.sum())
        job.progress.say(f"the teachers answered {count:,} queries")
        if not count:
            raise SettingsError(
                "No query passed the threshold, so there is no student. The budget is "
                "spent; a new run with a lower threshold spends it again."
            )
        student = teach(answers.labels, "student")
        validation, ledgers = holding.report(job, kept, empty, student.network)
        report = {
            "validation": validation,
            "chosen": chosen.describe() | {"answers": count} | student.chosen,
            "history": student.history,
        }
        return Outcome(
            Mixture((student.network,)), stated(settings, ledger, *ledgers), report
        )

    return Plan(
        promise,
        ("shards", *querying.release_names(chosen), "validation"),
        run,
        other_guarantees=other_guarantees,
        mu=gaussian_mu(settings, *promised),
    )
