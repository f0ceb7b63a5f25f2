"""Noisy sums of clipped numbers, and the correction of the bias that clipping leaves.

These are the releases of `staged_sums`. Labels are scaled to [0, 1].
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from labeldp_jax import mechanisms
from labeldp_jax.labels import NumberSpace
from labeldp_jax.labels.families import Family, Spread, Squared
from labeldp_jax.learners import likelihoods
from labeldp_jax.learners.targets import SumTargets
from labeldp_jax.methods.base import Released
from labeldp_jax.private_labels import PrivateLabels

_USUAL_ERROR = 0.16  # A guess at a label's mean distance from its prediction.
_DEVIATION_PER_ERROR = 1.25  # As for Gaussian errors.
_WIDTH_PER_ERROR = 2.5
_FOLLOWED = 0.65  # About the share of labels that lie within their band.
_MAX_STRETCH = 5.0


class Band(NamedTuple):
    """The interval [low, low + width] to which each label is clipped; its width is the sensitivity.

    Attributes:
      error: The labels' mean distance from the predictions that the band was laid around.
      means: Those predictions.
    """

    lows: np.ndarray
    width: float = 1.0
    error: float = _USUAL_ERROR
    means: np.ndarray | None = None

    @classmethod
    def around(cls, means: np.ndarray, error: float) -> "Band":
        """Returns the band that holds most labels, if they stray so far from `means`."""
        width = min(_WIDTH_PER_ERROR * error, 1.0)
        return cls((means - width / 2).clip(0, 1 - width), width, error, means)


class Total(NamedTuple):
    """A noisy sum of labels, and the variance of its noise."""

    value: float
    variance: float

    def combined(self, other: "Total") -> "Total":
        """Weighs it against another estimate, whose error is independent."""
        share = self.variance / (self.variance + other.variance)
        value = self.value + share * (other.value - self.value)
        return Total(value, share * other.variance)


def _in_one_bag_each(bags: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(bags)), bags, np.arange(len(bags) + 1)))


TERMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sums": np.positive,
    "sums of squares": np.square,
    "sums of signs": np.sign,
}


@dataclasses.dataclass(frozen=True, eq=False)
class BagTerms:
    """Summands that follow from the bags alone, so that another party can be asked for them.

    A row's term is a function in `TERMS` of where its label lies in its bag's interval.

    Attributes:
      lows: float[bags] of the intervals' lower ends, for labels that are scaled to [0, 1].
    """

    kind: str
    bags: np.ndarray
    lows: np.ndarray
    width: float = 1.0
    space: NumberSpace = NumberSpace(0, 1)  # noqa: RUF009

    @classmethod
    def of_all(cls, kind: str, rows: int) -> "BagTerms":
        """Returns those of one bag, whose labels are not clipped."""
        return cls(kind, np.zeros(rows, int), np.zeros(1))

    def __call__(self, y: np.ndarray) -> list[mechanisms.Summand]:
        within = (self.space.scaled(y).clip(0, 1) - self.lows[self.bags]) / self.width
        values = TERMS[self.kind](within.clip(0, 1))
        return [mechanisms.Summand(values, _in_one_bag_each(self.bags))]


@dataclasses.dataclass(frozen=True)
class ReleaseSums:
    """Releases sums of a function of each label, once that is scaled to [0, 1]."""

    labels: PrivateLabels
    space: NumberSpace

    def __call__(
        self,
        name: str,
        mechanism: mechanisms.BoundedSums,
        rows: np.ndarray,
        bags: np.ndarray,
        value_of: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Returns float[bags] of noisy sums. The mechanism clips each value to [0, 1]."""
        weights = _in_one_bag_each(bags)

        def summands(y: np.ndarray) -> list[mechanisms.Summand]:
            return [
                mechanisms.Summand(value_of(self.space.scaled(y).clip(0, 1)), weights)
            ]

        return self.labels.release_sums(name, mechanism, rows, summands)

    def of_bags(
        self,
        name: str,
        mechanism: mechanisms.BoundedSums,
        rows: np.ndarray,
        terms: BagTerms,
    ) -> np.ndarray:
        """Returns float[bags] of the noisy sums of `terms`."""
        scaled = dataclasses.replace(terms, space=self.space)
        return self.labels.release_sums(name, mechanism, rows, scaled)


def release_total(
    release: ReleaseSums,
    name: str,
    mechanism: mechanisms.BoundedSums,
    rows: np.ndarray,
    weights: np.ndarray,
) -> Total:
    """Releases the weighted sum of the labels, which no band has clipped.

    The public weights are divided by the largest, so no label moves the sum by more than 1.
    """
    largest, one_bag = weights.max(), np.zeros(len(rows), int)
    if (weights == largest).all():
        (value,) = release.of_bags(
            name, mechanism, rows, BagTerms.of_all("sums", len(rows))
        )
    else:
        (value,) = release(
            name, mechanism, rows, one_bag, lambda y: y * (weights / largest)
        )
    return Total(largest * value, largest**2 * mechanism.variance)


def release_error(
    release: ReleaseSums,
    name: str,
    mechanism: mechanisms.BoundedSums,
    rows: np.ndarray,
    means: np.ndarray,
) -> float:
    """Releases the labels' mean distance from `means`. Where noise hides it, it errs high."""
    one_bag = np.zeros(len(rows), int)
    (value,) = release(name, mechanism, rows, one_bag, lambda y: abs(y - means))
    return float(np.hypot(max(value, 0), 2 * mechanism.variance**0.5) / len(rows))


def error_by_variance(squares: Total, mean: float, means: np.ndarray) -> float:
    """Returns the labels' mean distance from `means`, from what those leave of their variance.

    It needs no release that follows the model. Where noise hides it, it errs high.
    """
    unexplained = squares.value / len(means) - mean**2 - means.var()
    variance = np.hypot(max(unexplained, 0), 2 * squares.variance**0.5 / len(means))
    return float(np.sqrt(variance) / _DEVIATION_PER_ERROR)


class Stage(NamedTuple):
    """The noisy sums of the clipped labels of `rows`, each of which lies in one of `bags`."""

    rows: np.ndarray
    bags: np.ndarray
    band: Band
    sums: np.ndarray
    variance: float | np.ndarray

    @classmethod
    def of(cls, earlier: Released) -> "Stage":
        """Returns the sums of an earlier call, from which it has taken any bias of clipping."""
        band = Band(np.zeros(len(earlier.rows)))
        return cls(earlier.rows, earlier.bags, band, earlier.totals, earlier.variances)

    @property
    def released(self) -> Released:
        variances = np.full(len(self.sums), self.variance)
        return Released(self.rows, self.bags, self.sums, variances)

    @classmethod
    def release(
        cls,
        release: ReleaseSums,
        name: str,
        mechanism: mechanisms.BoundedSums,
        rows: np.ndarray,
        bags: np.ndarray,
        band: Band,
    ) -> "Stage":
        """Releases where in its band each label lies, summed over each bag."""
        lows = np.zeros(bags.max() + 1)
        lows[bags] = band.lows
        if (lows[bags] == band.lows).all():
            within = release.of_bags(
                name, mechanism, rows, BagTerms("sums", bags, lows, band.width)
            )
        else:
            within = release(
                name, mechanism, rows, bags, lambda y: (y - band.lows) / band.width
            )
        sums = band.width * within + np.bincount(bags, band.lows)
        variance = band.width**2 * mechanism.variance
        if band.means is None or band.width == 1:
            return cls(rows, bags, band, sums, variance)
        # A clipped label follows only a part of a change in its mean, so this undoes that.
        expected = np.bincount(bags, band.means)
        sums = expected + (sums - expected) / _FOLLOWED
        return cls(rows, bags, band, sums, variance / _FOLLOWED**2)

    @property
    def is_banded(self) -> bool:
        return self.band.width < 1

    def bag_weights(self, weights: np.ndarray) -> np.ndarray:
        """Returns each bag's mean weight, given the weights of all rows of the features."""
        return np.bincount(self.bags, weights[self.rows]) / np.bincount(self.bags)


def _in_bags(stages: Sequence[Stage], weights: np.ndarray) -> Total:
    """Returns the weighted sum of all bags."""
    of_bags = [(stage, stage.bag_weights(weights)) for stage in stages]
    return Total(
        sum(own @ stage.sums for stage, own in of_bags),
        sum(own @ (own * stage.variance) for stage, own in of_bags),
    )


def best_total(
    stages: Sequence[Stage], total: Total | None, weights: np.ndarray
) -> float:
    """Returns the labels' weighted sum. Bags have a say only if no band has biased them."""
    if total is None:
        return _in_bags(stages, weights).value
    if any(stage.is_banded for stage in stages):
        return total.value
    return total.combined(_in_bags(stages, weights)).value


def unclipped(
    stages: Sequence[Stage], total: float, weights: np.ndarray
) -> list[Stage]:
    """Gives back to the banded bags what their sums lack of `total`, or takes their excess.

    A long tail is cut most where labels are large, so each bag gets its part in proportion
    to its distance from the other end of the range.
    """
    lack = total - _in_bags(stages, weights).value
    end = 0.0 if lack > 0 else 1.0
    gaps = [stage.sums - end * np.bincount(stage.bags) for stage in stages]
    both = [*zip(stages, gaps, strict=True)]
    whole = sum(s.bag_weights(weights) @ gap for s, gap in both if s.is_banded)
    stretch = float(np.clip(1 + lack / whole, 1, _MAX_STRETCH)) if whole else 1.0
    return [
        stage._replace(
            sums=stage.sums + (stretch - 1) * gap, variance=stretch**2 * stage.variance
        )
        if stage.is_banded
        else stage
        for stage, gap in both
    ]


def sum_targets(stages: Sequence[Stage], family: Family) -> SumTargets:
    """Returns what the stages say together."""
    rows = np.concatenate([s.rows[np.argsort(s.bags, stable=True)] for s in stages])
    sizes = np.concatenate([np.bincount(stage.bags) for stage in stages])
    sums = np.concatenate([stage.sums for stage in stages])
    noise = np.concatenate([np.full(len(s.sums), s.variance) for s in stages])
    error = stages[-1].band.error
    mean = np.array(max(sums.sum() / len(rows), error / 2))
    variance = (_DEVIATION_PER_ERROR * error) ** 2
    dispersion = float(variance / family.unit_variance(mean, np.array(1)))
    kind = likelihoods.LaplaceSums if isinstance(family, Squared) else likelihoods.Sums
    return SumTargets(rows, 1, kind(family, sums, Spread(sizes, dispersion, noise)))
