"""The rows that a central method keeps out of its totals or teachers, to score itself.

Nothing else reads their labels, so what is released of them costs nothing on top.
"""

import math
from typing import NamedTuple

import numpy as np

from labeldp_jax import (
    accounting,
    array_ops,
    labels,
    learners,
    mechanisms,
    metrics,
    storage,
)
from labeldp_jax.app.plans.base import Context, DataInfo
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.run import migrations
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.base import Json
from labeldp_jax.learners.validation import ClassValidation
from labeldp_jax.private_labels import Events

_SUMS, _RANDOMIZED = "scores", "validation"
_MIN_FRACTION, _MAX_FRACTION = 0.03, 0.05
_WANTED_ROWS = 1000
_MIN_ROWS = 30
# The noise on a count, as a share of the rows, past which they would say nothing.
_MAX_NOISE = 0.1
# How far logits may move, relative to their spread, and still be those of one model.
_MAX_DRIFT, _ROUNDING = 0.05, 1e-3


class Scores(NamedTuple):
    """The report's fields of these names."""

    validation: Json | None = None
    quality: Json | None = None

    @classmethod
    def of(cls, quality: Json) -> "Scores":
        """Gives `quality` in the form of `validation` too."""
        if (accuracy := quality.get("accuracy")) is None:
            return cls(None, quality)
        validation = {
            "accuracy": accuracy["value"],
            "low": accuracy["low"],
            "high": accuracy["high"],
            "rows": quality["rows"],
            "loss": quality["log_loss"]["value"],
        }
        return cls(validation, quality)


class Summed(NamedTuple):
    """Rows whose scores are released as noisy sums; with the defaults, none."""

    fraction: float = 0.0
    rows: int = 0
    mechanism: mechanisms.Sums | None = None
    name: str = _SUMS
    space: labels.LabelSpace | None = None

    @property
    def events(self) -> list[Events]:
        """What these rows pay, if there are any."""
        return [Events.of(self.mechanism)] if self.mechanism and self.rows else []

    def score(
        self,
        context: Context,
        secret: RunLabels,
        rows: np.ndarray,
        network: learners.Network,
    ) -> Scores:
        """Releases how well `network` does on `rows`."""
        mechanism, space = self.mechanism, self.space
        if mechanism is None or space is None or not len(rows):
            return Scores()
        # The stored sums answer for these logits, which a resume may not repeat exactly.
        latest = _logits(context, rows, network)
        logits = context.store.once(f"{self.name}-logits", lambda: latest)
        source = metrics.Summed(
            mechanism,
            lambda summands: secret.release_sums(self.name, mechanism, rows, summands),
        )
        like_epsilon = math.sqrt(2 / mechanism.variance) if mechanism.variance else 1
        quality = space.quality(source, logits, "held-out", like_epsilon)
        if np.abs(latest - logits).mean() > _MAX_DRIFT * logits.std() + _ROUNDING:
            context.progress.say(
                "the held-out rows were spent on the model of an earlier attempt, so "
                "this one has no score"
            )
            return Scores()
        return Scores.of(quality)


class Randomized(NamedTuple):
    """Rows whose labels are randomized, in a run that began so; see `migrations`."""

    fraction: float = 0.0
    rows: int = 0
    mechanism: mechanisms.SubsetSelection | None = None
    name: str = _RANDOMIZED

    @property
    def events(self) -> list[Events]:
        """What these rows pay, if there are any."""
        return [Events.of(self.mechanism)] if self.mechanism and self.rows else []

    def score(
        self,
        context: Context,
        secret: RunLabels,
        rows: np.ndarray,
        network: learners.Network,
    ) -> Scores:
        """Releases `rows`, and tells how well `network` does on them."""
        if self.mechanism is None or not len(rows):
            return Scores()
        release = secret.release(self.name, self.mechanism, rows)
        validation = ClassValidation(rows, release, self.mechanism)
        logits = _logits(context, rows, network)
        return Scores(validation.report(logits), validation.quality(logits))


HeldOut = Summed | Randomized


def _logits(
    context: Context, rows: np.ndarray, network: learners.Network
) -> np.ndarray:
    x = array_ops.take(context.pool, rows)
    sparse_x = None if context.sparse_x is None else context.sparse_x[rows]
    return network.logits(x, sparse_x, cache=storage.cached)


def _as_begun(fraction: float | None, epsilon: float, info: DataInfo) -> Randomized:
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=info.num_classes)
    fraction = fraction or migrations.held_out_in_0_1(info.rows, subset)
    return Randomized(fraction, int(fraction * info.rows), subset)


def _sums(budget: RunBudget, epsilon: float, is_gaussian: bool) -> mechanisms.Sums:
    """Gaussian noise keeps a Gaussian run one, which a ledger adds up for less."""
    if not (is_gaussian and budget.delta):
        return mechanisms.BoundedSums(epsilon=epsilon)
    stddev = accounting.calibrate_gaussian(
        epsilon=epsilon, delta=budget.delta, l2_sensitivity=1
    )
    return mechanisms.GaussianSums(stddev=stddev)


def plan(
    spec: Spec,
    budget: RunBudget,
    info: DataInfo,
    *,
    beside_gaussian: bool,
    by_default: bool = True,
) -> HeldOut:
    """Holds out what the user asks; or else, `by_default`, 3% to 5% if those say anything.

    Args:
      beside_gaussian: Whether the other rows get Gaussian noise. A person's rows may lie
        on both sides, so that decides what a held-out row may spend.
    """
    is_old = info.begun.randomizes_held_out
    asked = spec.recipe.get("validation_fraction")
    is_wanted = (
        by_default and budget.epsilon is not None if asked is None else asked > 0
    )
    if not is_wanted:
        return Randomized() if is_old else Summed()
    epsilon = budget.gaussian() if beside_gaussian else budget.pure()
    if is_old:
        return _as_begun(asked, epsilon, info)
    mechanism = _sums(budget, epsilon, beside_gaussian)
    usual = min(max(_WANTED_ROWS / info.rows, _MIN_FRACTION), _MAX_FRACTION)
    fraction = asked or usual
    rows = int(fraction * info.rows)
    enough = max(_MIN_ROWS, math.sqrt(mechanism.variance) / _MAX_NOISE)
    if not asked and rows < enough:
        return Summed()
    return Summed(fraction, rows, mechanism, space=info.space)
