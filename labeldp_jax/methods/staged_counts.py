"""Learning from noisy label proportions, in two stages of disjoint rows.

Bags that are made without labels spend their detail on columns that do not matter. So a first
stage takes a part of the rows, and a model of its counts shapes the bags of the rest. Each label
is in one count.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from labeldp_jax import mechanisms
from labeldp_jax.features import bags as cutting
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, PredictorT
from labeldp_jax.learners.targets import CountTargets
from labeldp_jax.methods import base
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.methods.cluster_counts import (
    NoisyCounts,
    count_targets,
    counted_before,
    counter_for,
    release_counts,
    released,
)
from labeldp_jax.private_labels import PrivateLabels

RELEASES = ("counts-1", "counts-2")

_FIRST_SHARE = 0.2
_MAX_FIRST_ROWS = 150_000
_USUAL_SPREAD = 0.1  # A guess at p (1 - p).
_MIN_SPREAD = 1e-3


class _Bagging(NamedTuple):
    """The points by which rows are cut into bags, and a guess at each one's p (1 - p)."""

    points: np.ndarray
    spreads: np.ndarray


def staged_counts(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    epsilon: float,
    num_classes: int,
    above: float | None = None,
    rows: np.ndarray | None = None,
    earlier: base.Released | None = None,
    say: base.Say = base.silent,
) -> MethodResult[PredictorT]:
    """Counts a table's classes in small bags of rows, in two stages, and fits `learner` to that.

    The stages take disjoint rows, so both cost `epsilon` together, under pure DP. The learner
    is fitted twice. If its first predictor has `importance`, float[columns] of shares, the
    second stage's bags follow those columns most. The arguments are those of `cluster_counts`,
    but the columns of `x` may have any order and scale. Any `earlier` counts are the first stage.

    Args:
      above: For labels that are numbers, the public value above which one is of the second of
        two classes.
    """
    base.check_arguments(key, labels, x, learner, CountTargets)
    table = Features.of(x)
    counter = counter_for(epsilon, num_classes)
    releases = counted_before(earlier, counter)
    order = base.shuffled(key, labels, table, base.new_rows(rows, len(x), earlier))
    end = 0 if releases else min(round(_FIRST_SHARE * len(order)), _MAX_FIRST_ROWS) or 1
    stages = [np.sort(part) for part in np.split(order, [end]) if len(part)]

    def bagging(rows: np.ndarray) -> _Bagging:
        points = table[rows].flat
        space = cutting.Space.fit(points, table.is_direction)
        if not releases:
            return _blind(space, points, _USUAL_SPREAD)
        guide = learner.fit(key, x, count_targets(releases))
        importance = base.column_importance(guide, points.shape[1])
        if importance is None:
            return _blind(space, points, _spread_at_most(releases[0]))
        logits = base.outputs_of(guide, x, rows)
        return _guided(space, points, logits, importance)

    def partition(rows: np.ndarray) -> np.ndarray:
        points, spreads = bagging(rows)
        sizes = _wanted_sizes(spreads, counter.variance)
        return base.cut_into_bags(key, table, rows, points, sizes)

    for name, stage in zip(RELEASES, stages, strict=False):
        bags = labels.once(f"{name}-cells", functools.partial(partition, stage))
        mechanism = counter_for(epsilon, num_classes, bags)
        count = mechanism.num_clusters
        say(f"counting {len(stage):,} rows in {count:,} bags")
        # Empty bags round the shape up, so that another run finds the sampler compiled.
        padded = dataclasses.replace(mechanism, num_clusters=1 << count.bit_length())
        releases.append(release_counts(labels, name, padded, stage, bags, above))

    targets = count_targets(releases)
    info = {
        "mechanism": mechanisms.describe(mechanism),
        "stages": [
            {"rows": len(one.rows), "cells": len(one.counts)} for one in releases
        ],
    }
    return MethodResult(
        learner.fit(key, x, targets), targets, info, released=released(releases)
    )


def _wanted_sizes(spreads: np.ndarray, variance: float) -> np.ndarray:
    """Returns bags that grow with the noise, and where the label is nearly certain.

    The constants were tuned on splits of the training rows of seven tables.
    """
    spreads = spreads.clip(_MIN_SPREAD)
    for_detail = 2.5 * variance**0.75 * np.sqrt(_USUAL_SPREAD / spreads)
    # Many bags would drown a rare class's total.
    for_the_rate = 0.25 * variance / spreads
    return np.maximum(for_detail, for_the_rate)


def _blind(space: cutting.Space, x: np.ndarray, spread: float) -> _Bagging:
    """Cuts by all columns alike. Unusual rows get the smaller bags."""
    points = space.project(x, 32)
    oddness = np.square(np.square(points).sum(1) + 0.1)
    return _Bagging(points, np.minimum(spread * oddness / oddness.mean(), 0.25))


def _spread_at_most(counted: NoisyCounts) -> float:
    """Returns a cautious estimate of p (1 - p) for the commonest class."""
    rows = len(counted.rows)
    others = rows - counted.counts.sum(0).max()
    error = np.sqrt(len(counted.counts) * counted.mechanism.variance)
    return min((max(others, 0) + error) / rows, _USUAL_SPREAD)


def _guided(
    space: cutting.Space, x: np.ndarray, logits: np.ndarray, importance: np.ndarray
) -> _Bagging:
    """Cuts by a model. Rows that it is sure of get the larger bags."""
    points = space.guided(x, logits - logits.mean(1, keepdims=True), importance)
    likeliest = special.softmax(logits, axis=1).max(1)
    return _Bagging(points, likeliest * (1 - likeliest))
