"""`staged-sums`: releases noisy sums of numeric labels in small cells of similar rows.

It runs in three stages, on disjoint rows. A model of the earlier stages shapes the
cells of the next, and each of its labels is clipped to a narrow band around that
model's prediction, which lowers the sensitivity and so the noise. One more sum, of
unclipped labels, sets the mean prediction.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy import optimize

from labeldp_jax import (
    array_ops,
    features,
    labels,
    learners,
    mechanisms,
    options,
)
from labeldp_jax.app.plans import central, held_out, numbers
from labeldp_jax.app.plans.base import DataInfo, Method, Outcome, Plan, refuse
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.features import bags as cutting
from labeldp_jax.learners import additive
from labeldp_jax.methods.staged_sums import stages as staging
from labeldp_jax.methods.staged_sums.stages import Band, Stage
from labeldp_jax.private_labels import Events

_RELEASES = ("total", "sums-1", "error-2", "sums-2", "error-3", "sums-3")

# The constants were tuned on splits of the training rows of two tables.
_ENDS = (0.2, 0.5)  # Of the first two stages, as shares of the rows.
_MIN_FOR_STAGES = 1000  # Rows times epsilon.
_ROWS_PER_NOISE = 15.0  # A cell's size, over the deviation of its noise.
_MAX_CELLS = 100_000  # In a stage.
_MAX_LEVELLED = 50_000


class _Budget(NamedTuple):
    """How a row's epsilon is parted. Too few rows get only the `first` sums."""

    first: mechanisms.BoundedSums
    total: mechanisms.BoundedSums | None = None
    error: mechanisms.BoundedSums | None = None
    later: mechanisms.BoundedSums | None = None

    @classmethod
    def of(cls, epsilon: float, rows: int) -> "_Budget":
        if rows * epsilon < _MIN_FOR_STAGES or rows < 100:
            return cls(mechanisms.BoundedSums(epsilon=epsilon))
        total = float(np.clip(800 / rows, 0.01 * epsilon, 0.1 * epsilon))
        error = float(np.clip(400 / rows, 0.01 * epsilon, 0.04 * epsilon))
        first = numbers.what_is_left(epsilon, total)
        later = numbers.what_is_left(epsilon, total, error)
        parts = (first, total, error, later)
        return cls(*(mechanisms.BoundedSums(epsilon=part) for part in parts))

    @property
    def costs(self) -> list[Events]:
        """What a row of the first stage pays, and what a later one does."""
        if not (self.total and self.error and self.later):
            return [Events.of(self.first)]
        return [
            Events.of(self.total, self.first),
            Events.of(self.total, self.error, self.later),
        ]


def _sizes(rows: int, band: Band, mechanism: mechanisms.BoundedSums) -> np.ndarray:
    size = _ROWS_PER_NOISE * band.width * mechanism.variance**0.5
    # A few rows still get some cells, and very many get no more than are quick to draw.
    return np.full(rows, np.clip(size, max(rows / _MAX_CELLS, 1), max(rows / 8, 1)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Run:
    """The stages of one run on the encoded rows `x`."""

    context: learners.Context
    learner: additive.AdditiveLearner
    space: labels.NumberSpace
    x: np.ndarray

    def learn(self, stages: list[Stage], *, is_final: bool) -> additive.Learnt:
        rows, evidence = staging.evidence(stages, self.space.family)
        sparse_x = self.context.sparse_x
        return self.learner.learn(
            self.context, self.x, sparse_x, rows, evidence, is_final=is_final
        )

    def outputs(self, fitted: learners.Fitted, rows: np.ndarray) -> np.ndarray:
        network = fitted.network(features.Encoder(), self.learner.model)
        sparse_x = self.context.sparse_of(rows)
        return network.logits(array_ops.take(self.x, rows), sparse_x).astype(float)

    def _points(self, rows: np.ndarray) -> tuple[cutting.Space, np.ndarray]:
        columns = self.learner.columns or features.ColumnMap.numbered(self.x.shape[1])
        own = array_ops.take(self.x, rows)
        is_embedding = columns.is_direction | self.learner.is_straight
        return cutting.Space.fit(own, is_embedding), own

    def first(
        self, vault: RunLabels, mechanism: mechanisms.BoundedSums, rows: np.ndarray
    ) -> Stage:
        """Releases cells that are cut by all columns alike."""
        band = Band(np.zeros(len(rows)))

        def cut() -> np.ndarray:
            space, own = self._points(rows)
            sizes = _sizes(len(rows), band, mechanism)
            rng = self.context.public_rng("cells")
            return cutting.cut(rng, space.project(own, 32), sizes)

        cells = self.context.workspace.once("sums-1-cells", cut)
        return Stage.release(vault, "sums-1", mechanism, rows, cells, band)

    def later(
        self, vault: RunLabels, budget: _Budget, before: list[Stage], rows: np.ndarray
    ) -> Stage:
        """Releases cells and bands that follow a model of the stages `before`."""
        assert budget.error and budget.later
        mechanism, name = budget.later, f"sums-{len(before) + 1}"
        learnt = functools.cache(lambda: self.learn(before, is_final=False))
        # They are stored: the sums answer for them, and a resume may not repeat them exactly.
        once = self.context.workspace.once
        means = once(
            f"{name}-means",
            lambda: self.space.means(self.outputs(learnt().fitted, rows)),
        )
        error = staging.release_error(
            vault, f"error-{len(before) + 1}", budget.error, rows, means
        )
        band = Band.around(means, error)

        def cut() -> np.ndarray:
            space, own = self._points(rows)
            if learnt().is_telling:
                points = space.guided(own, means[:, None], learnt().importance)
            else:
                points = space.project(own, 32)
            sizes = _sizes(len(rows), band, mechanism)
            return cutting.cut(self.context.public_rng("cells"), points, sizes)

        cells = once(f"{name}-cells", cut)
        return Stage.release(vault, name, mechanism, rows, cells, band)

    def levelled(
        self, fitted: learners.Fitted, rows: np.ndarray, mean: float
    ) -> learners.Fitted:
        """Moves the bias until the predictions for the shuffled `rows` have this mean."""
        outputs = self.outputs(fitted, np.sort(rows[:_MAX_LEVELLED]))
        mean = float(np.clip(mean, 1e-6, 1 - 1e-6))
        reach = np.abs(outputs).max() + 20
        shift = optimize.brentq(
            lambda shift: self.space.means(outputs + shift).mean() - mean, -reach, reach
        )
        params = fitted.variables["params"]
        params = params | {"bias": params["bias"] + np.float32(shift)}
        return fitted._replace(variables=fitted.variables | {"params": params})


def _learners(
    spec: learners.Spec, info: DataInfo
) -> tuple[additive.AdditiveLearner, learners.Learner | None]:
    """Returns what is fitted to the sums, and any network that it is distilled into."""
    if spec.names_additive or spec.leans_additive(info):
        return spec.additive_learner(info), None
    central.check_ranked(spec.encoder)
    student = central.student(spec, info)
    if student is None:
        refuse("With a linear head", epochs=spec.recipe.get("epochs"))
    return spec.straight_learner(info), student


def plan(
    _: options.Nothing, run_budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Each row is in one stage and in the total, or is held out to score the model."""
    space = numbers.space_of(info)
    learner, student = _learners(spec, info)
    budget = _Budget.of(run_budget.pure(), info.rows)
    holding = held_out.plan(spec, run_budget, info, beside_gaussian=False)
    planned = run_budget.plan(*budget.costs, *holding.costs)

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        encoder, x = learner.encode(context)
        own = _Run(context, learner, space, x.reshape(len(x), -1))
        used, kept = context.split(holding.fraction)
        # It is stored: under another generator a resume would put a row in two stages.
        order = context.workspace.once(
            "stages", lambda: context.public_rng("stages").permutation(used)
        )
        order = additive.as_many_as_fit(order, own.x)
        ends = [round(end * len(order)) or 1 for end in _ENDS if budget.later]
        first, *others = [np.sort(rows) for rows in np.split(order, ends) if len(rows)]
        total = None
        if budget.total is not None:
            total = staging.release_total(vault, budget.total, order)
        stages = [own.first(vault, budget.first, first)]
        for rows in others:
            stages.append(own.later(vault, budget, stages, rows))

        best = staging.best_total(stages, total)
        fitted = own.learn(staging.unclipped(stages, best), is_final=True).fitted
        fitted = own.levelled(fitted, order, best / len(order))
        network = fitted.network(encoder, learner.model)
        chosen = {
            "mechanism": mechanisms.describe(budget.later or budget.first),
            "stages": [
                {
                    "rows": len(stage.rows),
                    "cells": len(stage.sums),
                    "band": stage.band.width * space.span,
                }
                for stage in stages
            ],
            **fitted.chosen,
        }
        if student is not None:
            means = space.means(own.outputs(fitted, np.arange(len(x))))
            network, chosen["student"] = central.distil(
                context, student, space.loss, means.astype(np.float32)
            )
        validation, quality = holding.score(context, vault, kept, network)
        mixture = learners.Mixture((network,))
        return Outcome(mixture, chosen, validation, fitted.history, quality)

    reads_sparse = (student or learner).reads_sparse
    return Plan(planned, (*_RELEASES, holding.name), run, reads_sparse=reads_sparse)


METHOD = Method(plan, kinds=("numbers",))
