"""`staged-counts`: counts a table's classes in small cells, in two stages of disjoint rows.

Cells that are made without labels spend their detail on columns that do not matter. So a
first stage takes a part of the rows, and a model of its release shapes the cells of the
rest. Each label is in one count.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from scipy import special

from labeldp_jax import (
    array_ops,
    features,
    learners,
    mechanisms,
    metrics,
    options,
)
from labeldp_jax.app.plans import held_out
from labeldp_jax.app.plans.base import BUDGET, DataInfo, Method, Outcome, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.features import bags as cutting
from labeldp_jax.learners import additive
from labeldp_jax.methods.common import clusters
from labeldp_jax.private_labels import Events

RELEASES = ("counts-1", "counts-2")

_FIRST_SHARE = 0.2
_MAX_FIRST_ROWS = 150_000
_USUAL_SPREAD = 0.1  # A guess at p (1 - p).
_MIN_SPREAD = 1e-3


def _wanted_sizes(spreads: np.ndarray, variance: float) -> np.ndarray:
    """Returns cells that grow with the noise, and where the label is nearly certain.

    The constants were tuned on splits of the training rows of seven tables.
    """
    spreads = spreads.clip(_MIN_SPREAD)
    for_detail = 2.5 * variance**0.75 * np.sqrt(_USUAL_SPREAD / spreads)
    # Many cells would drown a rare class's total.
    for_the_rate = 0.25 * variance / spreads
    return np.maximum(for_detail, for_the_rate)


def _blind_cells(
    rng: np.random.Generator,
    space: cutting.Space,
    x: np.ndarray,
    variance: float,
    spread: float,
) -> np.ndarray:
    """Cuts by all columns alike. Unusual rows get the smaller cells."""
    points = space.project(x, 32)
    oddness = np.square(np.square(points).sum(1) + 0.1)
    spreads = np.minimum(spread * oddness / oddness.mean(), 0.25)
    return cutting.cut(rng, points, _wanted_sizes(spreads, variance))


def _spread_at_most(counted: clusters.Counted) -> float:
    """Returns a cautious estimate of p (1 - p) for the commonest class."""
    rows = len(counted.rows)
    others = rows - counted.counts.sum(0).max()
    error = np.sqrt(len(counted.counts) * counted.mechanism.variance)
    return min((max(others, 0) + error) / rows, _USUAL_SPREAD)


def _guided_cells(
    rng: np.random.Generator,
    space: cutting.Space,
    x: np.ndarray,
    variance: float,
    logits: np.ndarray,
    importance: np.ndarray,
) -> np.ndarray:
    """Cuts by a model. Rows that it is sure of get the larger cells."""
    points = space.guided(x, logits - logits.mean(1, keepdims=True), importance)
    likeliest = special.softmax(logits, axis=1).max(1)
    return cutting.cut(
        rng, points, _wanted_sizes(likeliest * (1 - likeliest), variance)
    )


def _cross_validated(
    counted: Sequence[clusters.Counted], learnt: additive.Learnt
) -> held_out.Scores:
    """Scores each cell's counts against the fold that did not see them."""
    assert learnt.fitted.unseen is not None
    logits = learnt.fitted.unseen.logits
    noise = counted[0].mechanism
    sizes, counts = clusters.joined(counted)
    source = metrics.Counted(
        metrics.probabilities(logits),
        sizes[learnt.is_judged],
        counts[learnt.is_judged],
        noise.variance * noise.coupling,
    )
    quality = metrics.cross_validated(source, logits, is_calibrated=True)
    return held_out.Scores.of(quality)


def plan(
    _: options.Nothing, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """The learner cross-validates over cells, which scores it too, so no row need be held out."""
    learner = spec.additive_learner(info)
    epsilon = budget.pure()
    priced_as = clusters.counter(epsilon, info)
    holding = held_out.plan(spec, budget, info, beside_gaussian=False, by_default=False)
    planned = budget.plan(Events.of(priced_as), *holding.costs)

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        encoder, x = learner.encode(context)
        x = x.reshape(len(x), -1)
        used, kept = context.split(holding.fraction)
        # It is stored: under another generator a resume would put a row in both stages.
        order = context.workspace.once(
            "stages", lambda: context.public_rng("stages").permutation(used)
        )
        order = additive.as_many_as_fit(order, x)
        end = min(round(_FIRST_SHARE * len(order)), _MAX_FIRST_ROWS) or 1
        stages = [np.sort(rows) for rows in np.split(order, [end]) if len(rows)]
        columns = learner.columns or features.ColumnMap.numbered(x.shape[1])
        counted: list[clusters.Counted] = []

        def learn(is_final: bool) -> additive.Learnt:
            rows, evidence = clusters.evidence(counted)
            return learner.learn(
                context, x, context.sparse_x, rows, evidence, is_final=is_final
            )

        def find_cells(rows: np.ndarray) -> np.ndarray:
            rng = context.public_rng("cells")
            own = array_ops.take(x, rows)
            space = cutting.Space.fit(own, columns.is_direction)
            if not counted:
                return _blind_cells(rng, space, own, priced_as.variance, _USUAL_SPREAD)
            learnt = learn(is_final=False)
            if not learnt.is_telling:
                spread = _spread_at_most(counted[0])
                return _blind_cells(rng, space, own, priced_as.variance, spread)
            network = learnt.fitted.network(features.Encoder(), learner.model)
            logits = network.logits(own, context.sparse_of(rows))
            return _guided_cells(
                rng, space, own, priced_as.variance, logits, learnt.importance
            )

        for name, rows in zip(RELEASES, stages, strict=False):
            cells = context.workspace.once(
                f"{name}-cells", functools.partial(find_cells, rows)
            )
            mechanism = clusters.counter(epsilon, info, cells)
            count = mechanism.num_clusters
            context.progress.say(f"counting {len(rows):,} rows in {count:,} cells")
            # Empty cells round the shape up, so that another run finds the sampler compiled.
            padded = dataclasses.replace(
                mechanism, num_clusters=1 << count.bit_length()
            )
            counts = clusters.release(vault, padded, rows, cells, name)[:count]
            counted.append(clusters.Counted(mechanism, rows, cells, counts))

        learnt = learn(is_final=True)
        fitted = learnt.fitted
        about = {
            "mechanism": mechanisms.describe(counted[-1].mechanism),
            "stages": [{"rows": len(c.rows), "cells": len(c.counts)} for c in counted],
        }
        network = fitted.network(encoder, learner.model)
        validation, quality = (
            holding.score(context, vault, kept, network)
            if len(kept)
            else _cross_validated(counted, learnt)
        )
        return Outcome(
            learners.Mixture((network,)),
            about | fitted.chosen,
            validation,
            fitted.history,
            quality,
        )

    return Plan(
        planned, (*RELEASES, holding.name), run, reads_sparse=learner.reads_sparse
    )


METHOD = Method(plan, takes=(*BUDGET, "validation_fraction"))
