"""Drives `PateMethod.ask` for a run, once, and writes the private analysis of the votes."""

import dataclasses
import functools
import io
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from labeldp_jax import accounting, mechanisms, methods, storage, training
from labeldp_jax.accounting.accountant import Answered, Rule
from labeldp_jax.app.plans.base import Context
from labeldp_jax.app.plans.pate.design import Design
from labeldp_jax.app.run.labels import PaidRecords
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.mechanisms.aggregators import StudentView, is_analysed
from labeldp_jax.methods import pate_analysis
from labeldp_jax.runtime import hosts


@dataclasses.dataclass(frozen=True)
class _Capped(accounting.Accountant):
    """Stops at a number of the teachers' answers, which the run has paid for in full.

    A run's caps are fixed beforehand, so they are priced more tightly than a filter could.
    """

    answers: int = 0

    def init(self) -> accounting.Account:
        return super().init()._replace(left=jnp.int32(self.answers))

    def can_afford(
        self, spent: accounting.Account, rule: Rule, *, count: int = 1
    ) -> jax.Array:
        return spent.left >= count

    def spend(
        self,
        spent: accounting.Account,
        rule: Rule,
        answers: Answered | None = None,
        *,
        key: jax.Array | None = None,
        where: ArrayLike = True,
        count: int | None = None,
    ) -> accounting.Account:
        used = 0 if answers is None else jnp.sum(answers.from_teachers, dtype=jnp.int32)
        return spent._replace(left=spent.left - used)

    def guarantee(self, spent: accounting.Account) -> NoReturn:
        raise RuntimeError("The run's labels state the guarantee.")


class _OnAllHosts(methods.PateMethod):
    """PATE in a run, where every host asks, and only the leader's answers are kept or used."""

    def _check_hosts(self) -> None:
        pass


def _untrained(*_: object) -> NoReturn:
    raise RuntimeError("This stage of PATE has no such model.")


def method_for(design: Design, num_classes: int) -> methods.PateMethod:
    """Returns PATE under the design's caps. The caller puts in a teacher if one is to vote."""
    nobody = training.Member(_untrained, _untrained)
    return _OnAllHosts(
        teacher=nobody,
        student=nobody,
        aggregator=design.aggregator,
        accountant=_capped(design.max_answers),
        num_teachers=design.teachers,
        num_classes=num_classes,
    )


def _capped(answers: int) -> _Capped:
    unused = accounting.Budget(1.0)
    return _Capped("label", "replace-one", unused, answers=answers)


def release_names(design: Design) -> tuple[str, ...]:
    """Returns the name of each round's answers."""
    return tuple(f"answers-{number + 1}" for number in range(design.rounds))


def _draw(
    method: methods.PateMethod,
    votes: np.ndarray,
    queries: np.ndarray,
    views: StudentView | None,
    key: jax.Array,
) -> np.ndarray:
    """Returns int[queries, 2]: each label, and whether the teachers gave it."""
    state = method.begin(key, votes, queries)
    _, answers = jax.lax.scan(method.ask, state, views, length=len(votes))
    return np.stack([answers.labels, answers.from_teachers], 1)


def ask(
    context: Context,
    access: PaidRecords,
    method: methods.PateMethod,
    design: Design,
    queries: np.ndarray,
    votes: np.ndarray,
    guess: Callable[[np.ndarray, int], np.ndarray],
    delta: float | None,
) -> mechanisms.Answers:
    """Returns the answers to the queries whose int[queries, classes] of `votes` are given.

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

            views[rows] = context.store.once(f"view-{number + 1}", view)
            expected = StudentView(views[rows, :-1], views[rows, -1])
        capped = dataclasses.replace(method, accountant=_capped(left))
        draw = functools.partial(_draw, capped, votes[rows], queries[rows], expected)
        drawn[rows] = access.draw(name, design.describe(), draw)
    answered = drawn[:, 1].astype(bool)
    student = views[:, :-1] / design.teachers if is_interactive else None
    hosts.by_leader(
        lambda: _write_analysis(context.store, design, votes, answered, student, delta)
    )
    return mechanisms.Answers(drawn[:, 0], answered)


def _write_analysis(
    store: RunStore,
    design: Design,
    votes: np.ndarray,
    answered: np.ndarray,
    student: np.ndarray | None,
    delta: float | None,
) -> None:
    """Writes the inputs of `labeldp account`, and what it would say, privately."""
    if store.folder is None:
        return
    arrays = {"votes": votes, "answered": answered, "student": student}
    for name, array in arrays.items():
        if array is not None:
            np.save(content := io.BytesIO(), array, allow_pickle=False)
            storage.write_bytes(
                store.folder / f"{name}.npy", content.getvalue(), private=True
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
        summary = {"warning": warning, **found.summary()}
        storage.write_json(
            store.folder / "analysis.json", "analysis", summary, private=True
        )
