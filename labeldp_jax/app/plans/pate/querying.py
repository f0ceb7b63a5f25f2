"""Chooses and answers a run's queries, once, and writes the private analysis of the votes."""

import functools
import io
from collections.abc import Callable

import jax
import numpy as np

from labeldp_jax import features, learners, mechanisms, storage
from labeldp_jax.app.plans.pate.design import Design
from labeldp_jax.app.run.labels import PaidRecords
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.mechanisms.aggregators import StudentView, is_analysed
from labeldp_jax.methods import pate_analysis
from labeldp_jax.methods.pate import stages
from labeldp_jax.runtime import hosts

_ROWS_PER_QUERY = 100  # The most that are clustered.


def release_names(design: Design) -> tuple[str, ...]:
    """Returns the name of each round's answers."""
    return tuple(f"answers-{number + 1}" for number in range(design.rounds))


def choose_queries(
    context: learners.Context, encoded: np.ndarray | None, count: int
) -> np.ndarray:
    """Returns `count` rows of the pool in the order of asking. It reads no vote.

    With an encoding, they are the centres of clusters, which teach more than random rows.
    """

    pool = len(context.pool)

    def choose() -> np.ndarray:
        rng = context.public_rng("queries")
        rows = rng.permutation(pool)
        if encoded is None or 2 * count > pool:
            return rows[:count]
        rows = rows[: _ROWS_PER_QUERY * count]
        strongest = encoded[rows, :100]
        clusters = features.cluster(rng, strongest, count)
        centres = features.cluster_means(strongest, clusters, clusters.max() + 1)
        nearest = np.argsort(
            np.square(strongest - centres[clusters]).sum(1), kind="stable"
        )
        central = rows[nearest[np.unique(clusters[nearest], return_index=True)[1]]]
        spare = rows[~np.isin(rows, central)]
        return np.concatenate([rng.permutation(central), spare])[:count]

    return context.workspace.once("queries", choose)


def _draw(
    design: Design,
    votes: np.ndarray,
    view: StudentView | None,
    most: int,
    key: jax.Array,
) -> np.ndarray:
    # What lies past the cap is dropped here, before anything is stored or used.
    answer = functools.partial(stages.answer, design.aggregator, most=most)
    answers = jax.jit(answer)(key, votes, view)
    return np.stack([answers.labels, answers.from_teachers], 1)


def ask(
    context: learners.Context,
    access: PaidRecords,
    design: Design,
    votes: np.ndarray,
    guess: Callable[[np.ndarray, int], np.ndarray],
    delta: float | None,
) -> mechanisms.Answers:
    """Returns the answers to the queries that `votes` has rows for.

    Args:
      guess: Maps the labels so far and a round's number to the student's probabilities
        for every query. Only the interactive aggregator calls it.
      delta: That of the private analysis, which is made if there is one, and if the
        aggregator has a data-dependent cost.
    """
    drawn = np.tile([mechanisms.NO_ANSWER, 0], (len(votes), 1))
    views = np.zeros((len(votes), votes.shape[1] + 1), np.int32)
    is_interactive = isinstance(design.aggregator, mechanisms.InteractiveGNMax)
    parts = np.array_split(np.arange(len(votes)), design.rounds)
    for number, (name, rows) in enumerate(
        zip(release_names(design), parts, strict=True)
    ):
        if (left := design.max_answers - int(drawn[:, 1].sum())) <= 0:
            break
        expected = None
        if is_interactive:

            def view(number: int = number, rows: np.ndarray = rows) -> np.ndarray:
                probabilities = guess(drawn[:, 0], number)[rows]
                return np.column_stack(
                    design.aggregator.view(probabilities, design.teachers)
                )

            views[rows] = context.workspace.once(f"view-{number + 1}", view)
            expected = StudentView(views[rows, :-1], views[rows, -1])
        draw = functools.partial(_draw, design, votes[rows], expected, left)
        drawn[rows] = access.draw(name, design.describe(), draw)
    answers = mechanisms.Answers(drawn[:, 0], drawn[:, 1].astype(bool))
    student = views[:, :-1] / design.teachers if is_interactive else None
    hosts.by_leader(
        lambda: _file(
            context.workspace, design, votes, drawn[:, 1].astype(bool), student, delta
        )
    )
    return answers


def _file(
    workspace: RunStore,
    design: Design,
    votes: np.ndarray,
    answered: np.ndarray,
    student: np.ndarray | None,
    delta: float | None,
) -> None:
    """Writes the inputs of `labeldp account`, and what it would say, privately."""
    if workspace.folder is None:
        return
    for name, array in {
        "votes": votes,
        "answered": answered,
        "student": student,
    }.items():
        if array is not None:
            np.save(content := io.BytesIO(), array, allow_pickle=False)
            storage.write_bytes(
                workspace.folder / f"{name}.npy", content.getvalue(), private=True
            )
    if delta and is_analysed(design.aggregator):
        found = pate_analysis.account(
            votes,
            design.aggregator,
            delta=delta,
            answered=answered,
            max_answers=design.max_answers,
            student=student,
        )
        warning = "PRIVATE: this depends on the votes."
        content_json = {"warning": warning, **found.summary()}
        storage.write_json(
            workspace.folder / "pate_analysis.json",
            "analysis",
            content_json,
            private=True,
        )
