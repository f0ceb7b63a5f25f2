"""The rows that a run neither trains nor tunes on, by which it scores its own model.

A central method releases noisy sums of their labels. Nothing else reads those labels, so that
costs nothing on top. A local method has their randomized labels, and corrects for the noise.
"""

import math
from typing import NamedTuple

import numpy as np

from labeldp_jax import accounting, array_ops, labels, mechanisms, metrics, storage
from labeldp_jax.app.plans.base import Context, DataInfo, Outcome
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.run import migrations
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners.releases import Moments
from labeldp_jax.private_labels import Events

# Each pair is the rows that are wanted, and the largest share of all rows that they may be.
_FOR_FEW_ROWS, _FOR_MORE_ROWS = (200, 0.1), (1000, 0.05)
_MIN_FRACTION = 0.03
_MIN_ROWS, _MIN_PERSONS = 30, 15
# The deviation of the noise on a mean over the rows, past which they would say nothing. A
# release of sums shares its epsilon among several measures, which doubles that.
_MAX_NOISE, _MAX_NOISE_OF_SUMS = 0.1, 0.05
# How far logits may move, relative to their spread, and still be those of one model.
_MAX_DRIFT, _ROUNDING = 0.05, 1e-3

_TOO_FEW = (
    "the rows that could be held out are too few to say anything through the noise"
)
_NOT_WANTED = "no rows were held out"
_REMOTE = "the labels are another party's"
_BEGUN_EARLIER = "an earlier version began the run"


class HeldOut(NamedTuple):
    """The rows that are held out, and what releases their labels if the method does not.

    Attributes:
      rows: The most that there are. Taking whole persons can make them fewer.
      unscored: Why the run has no score, if that is known beforehand.
    """

    space: labels.LabelSpace
    fraction: float = 0.0
    rows: int = 0
    mechanism: mechanisms.Sums | mechanisms.SubsetSelection | None = None
    name: str = "scores"
    unscored: str | None = None

    @property
    def events(self) -> list[Events]:
        """What these rows pay, if there are any."""
        return [Events.of(self.mechanism)] if self.mechanism and self.rows else []

    @property
    def releases(self) -> tuple[str, ...]:
        """The name of their release, if there are any."""
        return (self.name,) if self.rows else ()

    def scored(
        self, outcome: Outcome, context: Context, secret: RunLabels, rows: np.ndarray
    ) -> Outcome:
        """Releases how well the outcome's model does on `rows`, and returns it with that."""
        mechanism = self.mechanism
        if mechanism is None or self.unscored or _are_too_few(context, rows):
            return outcome._replace(unscored=self.unscored or _TOO_FEW)
        if isinstance(mechanism, mechanisms.SubsetSelection):
            release = secret.release(self.name, mechanism, rows)
            return self.scored_on(outcome, context, rows, mechanism, release)
        # The stored sums answer for these logits, which a resume may not repeat exactly.
        latest = _logits(outcome, context, rows)
        logits = context.store.once(f"{self.name}-logits", lambda: latest)
        source = metrics.Summed(
            mechanism,
            lambda summands: secret.release_sums(self.name, mechanism, rows, summands),
        )
        like_epsilon = math.sqrt(2 / mechanism.variance) if mechanism.variance else 1
        quality = self.space.quality(
            source, logits, "held-out", like_epsilon, context.groups_of(rows)
        )
        if np.abs(latest - logits).mean() > _MAX_DRIFT * logits.std() + _ROUNDING:
            reason = "the held-out rows were spent on the model of an earlier attempt"
            return outcome._replace(unscored=reason)
        return outcome._replace(quality=quality, unscored=None)

    def scored_on(
        self,
        outcome: Outcome,
        context: Context,
        rows: np.ndarray,
        mechanism: mechanisms.Likelihood | Moments,
        release: np.ndarray,
    ) -> Outcome:
        """Returns the outcome with its score on the randomized labels of `rows`."""
        if self.unscored or _are_too_few(context, rows):
            return outcome._replace(unscored=self.unscored or _TOO_FEW)
        is_number = isinstance(self.space, labels.NumberSpace)
        estimate = getattr(mechanism, "moments" if is_number else "unbiased_one_hot")
        _, quality = self.space.score_release(
            _logits(outcome, context, rows),
            np.asarray(estimate(release), float),
            "held-out",
            context.groups_of(rows),
        )
        return outcome._replace(quality=quality, unscored=None)


def _are_too_few(context: Context, rows: np.ndarray) -> bool:
    """Tells whether there are no rows, or too few persons to show how persons vary."""
    if context.groups is None:
        return not len(rows)
    return len(np.unique(context.groups[rows])) < _MIN_PERSONS


def _logits(outcome: Outcome, context: Context, rows: np.ndarray) -> np.ndarray:
    x = array_ops.take(context.pool, rows)
    sparse_x = None if context.sparse_x is None else context.sparse_x[rows]
    logits = outcome.predictor.logits(x, sparse_x, cache=storage.cached)
    return logits if context.offsets is None else logits + context.offsets[rows, None]


def _usual_fraction(rows: int) -> float:
    shares = (min(n / rows, most) for n, most in (_FOR_FEW_ROWS, _FOR_MORE_ROWS))
    return max(_MIN_FRACTION, *shares)


def _sums(budget: RunBudget, epsilon: float, is_gaussian: bool) -> mechanisms.Sums:
    """Gaussian noise keeps a Gaussian run one, which a ledger adds up for less."""
    if not (is_gaussian and budget.delta):
        return mechanisms.BoundedSums(epsilon=epsilon)
    stddev = accounting.calibrate_gaussian(
        epsilon=epsilon, delta=budget.delta, l2_sensitivity=1
    )
    return mechanisms.GaussianSums(stddev=stddev)


def _as_begun(
    asked: float | None, sums: mechanisms.Sums, epsilon: float, info: DataInfo
) -> HeldOut:
    """Returns the rows that an earlier version held out, with what it charged them."""
    held = HeldOut(info.space, mechanism=sums, unscored=_BEGUN_EARLIER)
    fraction = asked or migrations.held_out_for_sums(info.rows, sums, info.begun)
    if info.begun.randomizes_held_out:
        subset = mechanisms.SubsetSelection(
            epsilon=epsilon, num_classes=info.num_classes
        )
        fraction = asked or migrations.held_out_in_0_1(info.rows, subset)
        held = held._replace(mechanism=subset)
    return held._replace(fraction=fraction, rows=int(fraction * info.rows))


def for_sums(
    spec: Spec,
    budget: RunBudget,
    info: DataInfo,
    *,
    beside_gaussian: bool = False,
    by_default: bool = True,
) -> HeldOut:
    """Holds out what the user asks; or else, `by_default`, the usual share if that says anything.

    Args:
      beside_gaussian: Whether the other rows get Gaussian noise. A person's rows are priced
        as if they lay on both sides, so that decides what a held-out row may spend.
    """
    name = "validation" if info.begun.randomizes_held_out else "scores"
    asked = spec.recipe.get("validation_fraction")
    if info.is_remote:
        return HeldOut(info.space, unscored=_REMOTE)
    if not (by_default and budget.epsilon is not None if asked is None else asked):
        return HeldOut(info.space, name=name, unscored=_NOT_WANTED)
    epsilon = budget.gaussian() if beside_gaussian else budget.pure()
    mechanism = _sums(budget, epsilon, beside_gaussian)
    if info.begun.is_of_first_plans:
        return _as_begun(asked, mechanism, epsilon, info)._replace(name=name)
    fraction = asked or _usual_fraction(info.rows)
    rows = int(fraction * (info.new_rows or info.rows))
    enough = max(_MIN_ROWS, math.sqrt(mechanism.variance) / _MAX_NOISE_OF_SUMS)
    if not asked and rows < enough:
        return HeldOut(info.space, unscored=_TOO_FEW)
    return HeldOut(info.space, fraction, rows, mechanism)


def _variance_of_a_row(mechanism: object, info: DataInfo) -> float | None:
    """Returns about the least that a randomizer adds to a label; None if its release is biased."""
    if isinstance(info.space, labels.NumberSpace):
        is_biased = isinstance(mechanism, mechanisms.RROnBins)
        return None if is_biased else getattr(mechanism, "variance", 0.0)
    if not hasattr(mechanism, "unbiased_one_hot"):
        return None
    event = getattr(mechanism, "event", None)
    if not (isinstance(event, accounting.DpEvent) and event.epsilon):
        return 0.0
    best = mechanisms.SubsetSelection(
        epsilon=event.epsilon, num_classes=info.num_classes
    )
    return cell_variance(best)


def cell_variance(subset: mechanisms.SubsetSelection) -> float:
    """Returns the mean variance of a cell of `subset.unbiased_one_hot`."""
    true, other = subset.rates
    total = true * (1 - true) + (subset.num_classes - 1) * other * (1 - other)
    return total / subset.num_classes / (true - other) ** 2


def for_release(spec: Spec, info: DataInfo, mechanism: object) -> HeldOut:
    """Holds out the usual share of the labels that `mechanism` randomizes, if that says anything.

    They come on top of the `validation_fraction`, by which the learner chooses its model.
    """
    fraction = _usual_fraction(info.rows)
    rows = int(fraction * info.rows)
    variance = _variance_of_a_row(mechanism, info)
    if info.begun.is_of_first_plans:
        reason = _BEGUN_EARLIER
    elif spec.recipe.get("validation_fraction") == 0:
        reason = _NOT_WANTED
    elif info.handed_over and info.handed_over.rows_per_person > 1:
        reason = "a release does not say which rows are one person's"
    elif variance is None:
        reason = "this mechanism gives no unbiased estimate of a label"
    elif rows < max(_MIN_ROWS, variance / _MAX_NOISE**2):
        reason = _TOO_FEW
    else:
        return HeldOut(info.space, fraction, rows)
    return HeldOut(info.space, unscored=reason)
