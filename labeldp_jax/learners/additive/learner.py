"""Fits trees and a sparse linear model side by side, and blends them into one calibrated model."""

import dataclasses
import warnings
from concurrent import futures
from typing import NamedTuple

import jax
import numpy as np
import threadpoolctl
from scipy import sparse, special

from labeldp_jax import array_ops, features, training
from labeldp_jax.errors import DataWarning
from labeldp_jax.learners.additive import folds as folding
from labeldp_jax.learners.additive import linear, trees
from labeldp_jax.learners.additive.evidence import Evidence, RowLosses
from labeldp_jax.learners.additive.sums import Sums
from labeldp_jax.learners.base import Context, Fitted, Json, Task, Unseen
from labeldp_jax.learners.encoding import Encoding
from labeldp_jax.learners.signal import NO_SIGNAL
from labeldp_jax.models import additive

PARTS = ("trees", "sparse-linear")

_MAX_VALUES = 2**28  # Of the features that are held in memory.
_LUCKY_GAIN = 2.0  # In nats: what choosing and blending gain on pure noise.
_TELLING_GAIN = 12.0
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


def rows_to_learn(context: Context, task: Task, name: str) -> tuple[np.ndarray, int]:
    """Returns the task's held-out rows and then its others, and how many are held out."""
    judged = task.rows[:0] if task.judge is None else task.judge.rows
    rows = context.public_rng(f"{name}-rows").permutation(task.rows)
    return np.append(judged, np.sort(as_many_as_fit(rows, task.x))), len(judged)


def evidence_of(task: Task, rows: np.ndarray, num_classes: int) -> Evidence:
    """Returns what the task's targets say of these rows."""
    targets = jax.tree.map(lambda array: array[rows], task.targets)
    if task.evidence is not None:
        return task.evidence(targets)
    return RowLosses(task.loss, targets, num_classes)


class Learnt(NamedTuple):
    """A blended model.

    Attributes:
      fitted: Its `held_out_logits` are for all rows, each by a fold that did not see it.
      gain: Its held-out log-likelihood over that of the base rate, in nats.
      importance: The share of the model that rests on each column of `x`.
      is_judged: Which cells have their rows in `fitted.unseen`.
    """

    fitted: Fitted
    gain: float
    importance: np.ndarray
    is_judged: np.ndarray

    @property
    def is_telling(self) -> bool:
        """Whether it predicts well enough to guide how the next stage's cells are cut."""
        return self.gain >= _TELLING_GAIN


def _shares(amounts: np.ndarray) -> np.ndarray:
    return amounts / (amounts.sum() or 1)


@dataclasses.dataclass(frozen=True, eq=False)
class AdditiveLearner(Encoding):
    """A `Learner` of some of `PARTS`. Of its recipe, only the share held out counts.

    Attributes:
      columns: Where the features come from, unless an encoder has mixed them.
      is_straight: Whether the linear part is a plain head on an encoder's ranked columns.
    """

    recipe: training.Recipe
    num_classes: int
    parts: tuple[str, ...]
    columns: features.ColumnMap | None
    is_straight: bool = False

    @property
    def model(self) -> additive.Additive:
        return additive.Additive(self.num_classes)

    @property
    def reads_sparse(self) -> bool:
        return "sparse-linear" in self.parts and self.columns is not None

    def fit(self, context: Context, task: Task, *, name: str = "checkpoint") -> Fitted:
        """Cross-validates over all rows, the held-out ones too, and scores those out of fold."""
        rows, judged = rows_to_learn(context, task, name)
        evidence = evidence_of(task, rows, self.num_classes)
        fitted = self.learn(
            context, task.x, task.sparse_x, rows, evidence, judged=judged
        ).fitted
        return fitted._replace(held_out_logits=fitted.held_out_logits[:judged])

    def learn(
        self,
        context: Context,
        x: np.ndarray,
        sparse_x: sparse.csr_array | None,
        rows: np.ndarray,
        evidence: Evidence,
        *,
        judged: int = 0,
        is_final: bool = True,
    ) -> Learnt:
        """Fits `rows` of the encoded `x` and of `terms`, in the order of the evidence.

        Args:
          judged: So many of the first cells must each be held out of a fold.
        """
        context.progress.say(
            f"fitting {' and '.join(self.parts)} to {len(rows):,} rows"
        )
        x = np.asarray(array_ops.take(x, rows), np.float32).reshape(len(rows), -1)
        columns = self.columns or features.ColumnMap.numbered(x.shape[1])
        if sparse_x is None or not self.reads_sparse:
            columns = columns.without_sparse()
            sparse_x = sparse.csr_array((len(x), 0), dtype=np.float32)
        else:
            sparse_x = sparse_x[rows]

        rng = context.public_rng("folds")
        folds = folding.Folds(rng, evidence.sizes, judged)
        zeros = np.zeros((evidence.width, len(x)), np.float32)
        base = folding.level(evidence, zeros)
        shared = (evidence, folds, base, self.effort)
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
                # Numbers gained from larger trees than classes did.
                bushiness = 2 if isinstance(evidence, Sums) else 1
                boosted = trees.boost(rng, x, *shared, bushiness=bushiness)
            ridge = solving.result() if solving else None
            learnt = self._blended(evidence, folds, base, boosted, ridge, columns)
        if is_final and not learnt.fitted.chosen["signal"]:
            context.progress.say(NO_SIGNAL)
        is_unseen = np.repeat(folds.is_judged, evidence.sizes)
        unseen = Unseen(rows[is_unseen], learnt.fitted.held_out_logits[is_unseen])
        return learnt._replace(fitted=learnt.fitted._replace(unseen=unseen))

    def _blended(
        self,
        evidence: Evidence,
        folds: folding.Folds,
        base: np.ndarray,
        boosted: trees.Boosted | None,
        ridge: linear.Ridge | None,
        columns: features.ColumnMap,
    ) -> Learnt:
        unseen = np.stack([folds.out_of_fold(p.outputs) for p in (boosted, ridge) if p])
        means = unseen.mean(-1, keepdims=True)
        unseen -= means
        weights, gain = folding.blend(evidence, folds, base, [*unseen])
        has_signal = gain > _LUCKY_GAIN
        weights *= special.expit(gain - _LUCKY_GAIN) if has_signal else _MIN_TRUST
        blended = np.tensordot(weights, unseen, 1) + base
        shift = folding.level(evidence, blended)
        bias = (base + shift - np.tensordot(weights, means, 1))[:, 0]

        forest = additive.Trees.blank(evidence.width)
        ramps = additive.Ramps.blank()
        slopes = np.zeros((0, evidence.width))
        sparse_weights = None
        width = len(columns.of_features)
        importance = np.zeros(width + len(columns.of_sparse))
        spreads = weights * unseen.std(-1).mean(-1)
        chosen: Json = {"encoder": self.featurizer.name, "model": {"kind": "additive"}}
        if boosted:
            forest = boosted.trees._replace(values=weights[0] * boosted.trees.values)
            importance[:width] += spreads[0] * _shares(boosted.importance)
            chosen["trees"] = forest.values.shape[1] // folds.count
        if ridge:
            ramps = ridge.ramps
            slopes = weights[-1] * ridge.weights
            bias = bias + weights[-1] * ridge.bias
            if len(ridge.sparse_weights):
                sparse_weights = self._as_logits(weights[-1] * ridge.sparse_weights)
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
        variables = self.model.pack(forest, ramps, slopes, bias)
        logits = self._as_logits((blended + shift).T)
        fitted = Fitted(variables, logits, chosen, history, sparse_weights)
        return Learnt(fitted, gain, _shares(importance[:width]), folds.is_judged)

    def _as_logits(self, outputs: np.ndarray) -> np.ndarray:
        return np.pad(outputs, ((0, 0), (self.num_classes - outputs.shape[1], 0)))
