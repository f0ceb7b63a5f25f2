"""Fits trees and a sparse linear model side by side, and blends them into one calibrated model."""

import dataclasses
import warnings
from concurrent import futures
from typing import ClassVar

import jax
import numpy as np
import threadpoolctl
from scipy import sparse, special

from labeldp_jax import array_ops, errors, features
from labeldp_jax.base import Json
from labeldp_jax.errors import DataWarning
from labeldp_jax.labels.numbers import MAX_LEVELLED
from labeldp_jax.learners.additive import folds as folding
from labeldp_jax.learners.additive import linear, trees
from labeldp_jax.learners.base import (
    BuiltIn,
    Features,
    Fitted,
    Inputs,
    check_takes,
    named_rng,
)
from labeldp_jax.learners.likelihoods import BagLikelihood, Sums, Weighted
from labeldp_jax.learners.targets import BagTargets, RowTargets, Targets
from labeldp_jax.learners.validation import NumberValidation
from labeldp_jax.models import additive
from labeldp_jax.predictors.models import Ramps, Trees, as_logits

PARTS = ("trees", "sparse-linear")

_MAX_VALUES = 2**28  # Of the features that are held in memory.
_LUCKY_GAIN = 2.0  # In nats: what choosing and blending gain on pure noise.
_TELLING_GAIN = 12.0  # In nats: from here a model can guide the next stage's bags.
_MIN_TRUST = 0.02


def as_many_as_fit(shuffled: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Returns as many of the `shuffled` rows as fit in memory, and warns if any are left out."""
    most = _MAX_VALUES // x[0].size
    if len(shuffled) > most:
        warnings.warn(
            f"This model learns from a random {most:,} of the {len(shuffled):,} rows, which "
            "fill its memory. To use more, ignore some columns, or give --model mlp.",
            DataWarning,
            stacklevel=2,
        )
    return shuffled[:most]


def rows_to_learn(
    key: jax.Array, x: np.ndarray, targets: RowTargets
) -> tuple[np.ndarray, int]:
    """Returns the targets' held-out rows and then their others, and how many are held out."""
    validator = targets.validator
    held_out = targets.rows[:0] if validator is None else validator.rows
    rows = named_rng(key, "rows").permutation(targets.rows)
    return np.append(held_out, np.sort(as_many_as_fit(rows, x))), len(held_out)


def _levelled(
    key: jax.Array, fitted: Fitted, x: Features, rows: np.ndarray, targets: RowTargets
) -> Fitted:
    """Shifts a model of numbers so that its mean prediction is that of the labels' estimates."""
    if not isinstance(targets.validation, NumberValidation):
        return fitted
    space = targets.validation.space
    estimates = np.asarray(targets.values_of(rows))
    mean = np.average(estimates, weights=x.weights_of(rows))
    sample = np.sort(named_rng(key, "level").permutation(rows)[:MAX_LEVELLED])
    outputs = fitted.logits(x[sample]) + x.offsets_of(sample)[:, None]
    return fitted.shifted(space.levelling_offset(outputs, x.weights_of(sample), mean))


def _shares(amounts: np.ndarray) -> np.ndarray:
    return amounts / (amounts.sum() or 1)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AdditiveLearner(BuiltIn):
    """A `Learner` that cross-validates its `parts` over bags, and blends them out of fold.

    Attributes:
      effort: Multiplies the size of each part.
      is_straight: Whether the linear part is a plain head on an encoder's ranked columns.
    """

    takes: ClassVar = (BagTargets,)

    parts: tuple[str, ...] = PARTS
    effort: int = 1
    is_straight: bool = False

    def __post_init__(self) -> None:
        if "trees" in self.parts and (cause := trees.missing()):
            raise errors.SettingsError(cause)

    def fit(self, key: jax.Array, x: Inputs, targets: Targets) -> Fitted:
        check_takes(self, type(targets))
        assert isinstance(targets, BagTargets)
        x = Features.of(x)
        if isinstance(targets, RowTargets):
            # The held-out rows are learnt from too, and scored out of fold.
            rows, held_out = rows_to_learn(key, x.dense, targets)
            likelihood = targets.likelihood_of(rows)
        else:
            rows, held_out, likelihood = targets.rows, 0, targets.likelihood
        fitted = self.learn(key, x, rows, likelihood, targets.num_outputs, held_out)
        if isinstance(targets, RowTargets):
            fitted = _levelled(key, fitted, x, rows, targets)
        return dataclasses.replace(
            fitted, held_out_logits=fitted.held_out_logits[:held_out]
        )

    def learn(
        self,
        key: jax.Array,
        inputs: Features,
        rows: np.ndarray,
        likelihood: BagLikelihood,
        num_outputs: int,
        held_out: int,
    ) -> Fitted:
        """Fits `rows` of the inputs, which are in the order of the likelihood's bags.

        The result's `held_out_logits` are for all of them. The first `held_out` bags are
        surely left out of a fold.
        """
        self.progress.say(f"fitting {' and '.join(self.parts)} to {len(rows):,} rows")
        x = np.asarray(array_ops.take(inputs.dense, rows), np.float32)
        x = x.reshape(len(rows), -1)
        columns = inputs.columns or features.ColumnMap.numbered(x.shape[1])
        if inputs.sparse_x is None or "sparse-linear" not in self.parts:
            columns = columns.without_sparse()
            sparse_x = sparse.csr_array((len(x), 0), dtype=np.float32)
        else:
            sparse_x = inputs.sparse_x[rows]

        # Numbers gained from larger trees than classes did.
        bushiness = 2 if isinstance(likelihood, Sums) else 1
        if inputs.weights is not None or inputs.offsets is not None:
            likelihood = Weighted(
                likelihood, inputs.weights_of(rows), inputs.offsets_of(rows)
            )

        rng = named_rng(key, "folds")
        groups = None if inputs.groups is None else inputs.groups[rows]
        folds = folding.Folds(rng, likelihood.sizes, held_out, groups)
        zeros = np.zeros((likelihood.width, len(x)), np.float32)
        base = folding.level(likelihood, zeros)
        shared = (likelihood, folds, base, self.effort)
        # The two take a core each, which threads in their small products would only slow.
        with (
            threadpoolctl.threadpool_limits(1, "blas"),
            futures.ThreadPoolExecutor(1) as pool,
        ):
            used = np.flatnonzero(~columns.is_summary)
            solving = None
            if "sparse-linear" in self.parts:
                solving = pool.submit(
                    linear.fit, x, used, sparse_x, *shared, is_straight=self.is_straight
                )
            boosted = None
            if "trees" in self.parts:
                boosted = trees.boost(rng, x, *shared, bushiness=bushiness)
            ridge = solving.result() if solving else None
            return self._blended(
                likelihood, folds, base, boosted, ridge, columns, num_outputs
            )

    def _blended(
        self,
        likelihood: BagLikelihood,
        folds: folding.Folds,
        base: np.ndarray,
        boosted: trees.Boosted | None,
        ridge: linear.Ridge | None,
        columns: features.ColumnMap,
        num_outputs: int,
    ) -> Fitted:
        unseen = np.stack([folds.out_of_fold(p.outputs) for p in (boosted, ridge) if p])
        means = unseen.mean(-1, keepdims=True)
        unseen -= means
        weights, gain = folding.blend(likelihood, folds, base, [*unseen])
        has_signal = gain > _LUCKY_GAIN
        weights *= special.expit(gain - _LUCKY_GAIN) if has_signal else _MIN_TRUST
        if boosted and ridge and not has_signal:
            # Under so much noise the linear part orders the rows better alone.
            weights[0] = 0
        blended = np.tensordot(weights, unseen, 1) + base
        shift = folding.level(likelihood, blended)
        bias = (base + shift - np.tensordot(weights, means, 1))[:, 0]

        forest = Trees.blank(likelihood.width)
        ramps = Ramps.blank()
        slopes = np.zeros((0, likelihood.width))
        sparse_weights = None
        width = len(columns.of_features)
        importance = np.zeros(width + len(columns.of_sparse))
        spreads = weights * unseen.std(-1).mean(-1)
        chosen: Json = {"model": {"kind": "additive"}}
        if boosted:
            forest = boosted.trees._replace(values=weights[0] * boosted.trees.values)
            importance[:width] += spreads[0] * _shares(boosted.importance)
            chosen["trees"] = forest.values.shape[1] // folds.count
        if ridge:
            ramps = ridge.ramps
            slopes = weights[-1] * ridge.weights
            bias = bias + weights[-1] * ridge.bias
            if len(ridge.sparse_weights):
                sparse_weights = weights[-1] * ridge.sparse_weights
                sparse_weights = as_logits(sparse_weights, num_outputs)
            owners = np.append(ramps.columns, np.arange(width, len(importance)))
            variances = np.bincount(owners, ridge.variances, len(importance))
            importance += spreads[-1] * _shares(variances)
            chosen["prior_scale"] = ridge.scale
        chosen |= {
            "weights": dict(zip(self.parts, weights.tolist(), strict=True)),
            "signal": has_signal,
            "importance": columns.shares(importance) if has_signal else {},
        }
        history = next((p.history for p in (boosted, ridge) if p and p.history), [])
        model = additive.Additive(num_outputs)
        return Fitted(
            model,
            model.pack(forest, ramps, slopes, bias),
            as_logits((blended + shift).T, num_outputs),
            chosen,
            history,
            sparse_weights,
            importance=_shares(importance[:width]),
            is_informative=gain >= _TELLING_GAIN,
        )
