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
from labeldp_jax.app.plans.base import DataInfo
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.private_labels import Events

_SUMS, _RANDOMIZED = "scores", "validation"
_MIN_FRACTION, _MAX_FRACTION = 0.03, 0.05
_WANTED_ROWS = 1000
_MIN_ROWS = 30
# The noise on a count, as a share of the rows, past which they would say nothing.
_MAX_NOISE = 0.1


class Scores(NamedTuple):
    """The report's fields of these names."""

    validation: learners.Json | None = None
    quality: learners.Json | None = None

    @classmethod
    def of(cls, quality: learners.Json) -> "Scores":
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
    def costs(self) -> list[Events]:
        """What these rows pay, if there are any."""
        return [Events.of(self.mechanism)] if self.mechanism and self.rows else []

    def score(
        self,
        context: learners.Context,
        vault: RunLabels,
        rows: np.ndarray,
        network: learners.Network,
    ) -> Scores:
        """Releases how well `network` does on `rows`."""
        mechanism, space = self.mechanism, self.space
        if mechanism is None or space is None or not len(rows):
            return Scores()
        # The stored sums answer for these logits, which a resume may not repeat exactly.
        logits = context.workspace.once(
            f"{self.name}-logits", lambda: _logits(context, rows, network)
        )
        source = metrics.Summed(
            mechanism,
            lambda summands: vault.release_sums(self.name, mechanism, rows, summands),
        )
        like_epsilon = math.sqrt(2 / mechanism.variance) if mechanism.variance else 1
        return Scores.of(space.quality(source, logits, "held-out", like_epsilon))


class Randomized(NamedTuple):
    """Rows whose labels are randomized, so that a learner can choose by them too."""

    fraction: float = 0.0
    rows: int = 0
    mechanism: mechanisms.SubsetSelection | None = None
    name: str = _RANDOMIZED

    @property
    def costs(self) -> list[Events]:
        """What these rows pay, if there are any."""
        return [Events.of(self.mechanism)] if self.mechanism and self.rows else []

    def release(self, vault: RunLabels, rows: np.ndarray) -> learners.Validation | None:
        """Randomizes the labels of `rows`."""
        if self.mechanism is None or not len(rows):
            return None
        release = vault.release(self.name, self.mechanism, rows)
        return learners.Validation(rows, release, self.mechanism)

    def score(
        self,
        context: learners.Context,
        vault: RunLabels,
        rows: np.ndarray,
        network: learners.Network,
    ) -> Scores:
        """Releases `rows`, and tells how well `network` does on them."""
        if (validation := self.release(vault, rows)) is None:
            return Scores()
        logits = _logits(context, rows, network)
        return Scores(validation.report(logits), validation.quality(logits))


HeldOut = Summed | Randomized


def _logits(
    context: learners.Context, rows: np.ndarray, network: learners.Network
) -> np.ndarray:
    x = array_ops.take(context.pool, rows)
    return network.logits(x, context.sparse_of(rows), cache=storage.cached)


def randomized(fraction: float, epsilon: float, info: DataInfo) -> Randomized:
    """Holds out so many, at the epsilon that a row may spend."""
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=info.num_classes)
    return Randomized(fraction, int(fraction * info.rows), subset)


def _as_version_0_1(
    fraction: float | None, epsilon: float, info: DataInfo
) -> Randomized:
    """A run that it began must finish on the same rows, and with the same release."""
    if fraction is not None:
        return randomized(fraction, epsilon, info)
    usual = randomized(0.03, epsilon, info)
    assert usual.mechanism is not None
    true, other = usual.mechanism.rates
    margin = 1.96 * 0.5 / (true - other) / math.sqrt(max(usual.rows, 1))
    return usual if margin <= 0.1 and usual.rows >= 100 else Randomized()


def _sums(budget: RunBudget, epsilon: float, is_gaussian: bool) -> mechanisms.Sums:
    """Gaussian noise keeps a Gaussian run one, which a ledger adds up for less."""
    if not (is_gaussian and budget.delta):
        return mechanisms.BoundedSums(epsilon=epsilon)
    stddev = accounting.calibrate_gaussian(
        epsilon=epsilon, delta=budget.delta, l2_sensitivity=1
    )
    return mechanisms.GaussianSums(stddev=stddev)


def plan(
    spec: learners.Spec,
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
    is_old = _RANDOMIZED in info.begun.releases
    asked = spec.recipe.get("validation_fraction")
    is_wanted = (
        by_default and budget.epsilon is not None if asked is None else asked > 0
    )
    if not is_wanted:
        return Randomized() if is_old else Summed()
    epsilon = budget.gaussian() if beside_gaussian else budget.pure()
    if is_old:
        return _as_version_0_1(asked, epsilon, info)
    mechanism = _sums(budget, epsilon, beside_gaussian)
    usual = min(max(_WANTED_ROWS / info.rows, _MIN_FRACTION), _MAX_FRACTION)
    fraction = asked or usual
    rows = int(fraction * info.rows)
    enough = max(_MIN_ROWS, math.sqrt(mechanism.variance) / _MAX_NOISE)
    if not asked and rows < enough:
        return Summed()
    return Summed(fraction, rows, mechanism, space=info.space)
