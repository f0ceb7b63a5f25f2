"""The likelihood of a release given a model's outputs, with the derivatives that boosting needs.

A bag is a set of rows whose labels were released together, as in learning from label
proportions. A randomized label is a bag of one row. Outputs are float32[models, width, rows],
so that all the folds of a cross-validation go at once.
"""

from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from labeldp_jax.labels.families import Family, Spread
from labeldp_jax.predictors.models import as_logits, width_for
from labeldp_jax.training.trainer import Loss

_LARGEST_LOGIT = 12.0
_PROBE = 0.1
# Past this squared decay times variance, binomial tails underflow.
_MAX_EXACT_SPREAD = 300
# Laplace noise of scale 1 tells about as much as Gaussian noise of this variance.
_AS_GAUSSIAN = 1.5


class Slopes(NamedTuple):
    """The loss of each bag, [models, bags], and its derivatives by each output."""

    losses: np.ndarray
    gradients: np.ndarray
    curvatures: np.ndarray


class BagLikelihood(Protocol):
    """The loss that a release implies for some rows, which are ordered bag by bag."""

    @property
    def width(self) -> int:
        """The outputs of a row."""

    @property
    def sizes(self) -> np.ndarray:
        """The rows of each bag."""

    def __call__(self, outputs: np.ndarray) -> Slopes:
        """Returns the negative log-likelihood, up to a constant for each bag."""


def probabilities(outputs: np.ndarray) -> np.ndarray:
    """Returns the chance of each output's class, kept clear of 0 and 1."""
    if outputs.shape[-2] == 1:
        return 1 / (1 + np.exp(-outputs.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)))
    least = np.float32(special.expit(-_LARGEST_LOGIT))
    return special.softmax(outputs, axis=-2).clip(least, 1 - least)


class Weighted:
    """A `BagLikelihood` whose rows have public weights, and offsets to their outputs.

    A bag counts by the mean weight of its rows. The weights are scaled so that the loss stays
    in nats: unequal ones carry less evidence than equal ones.
    """

    def __init__(
        self, likelihood: BagLikelihood, weights: np.ndarray, offsets: np.ndarray
    ) -> None:
        self.width, self.sizes = likelihood.width, likelihood.sizes
        self._likelihood = likelihood
        self._offsets = offsets.astype(np.float32)
        of_bags = (
            np.add.reduceat(weights, self.sizes.cumsum() - self.sizes) / self.sizes
        )
        self._of_bags = np.float32(of_bags * of_bags.sum() / (of_bags @ of_bags))
        self._of_rows = np.repeat(self._of_bags, self.sizes)

    def __call__(self, outputs: np.ndarray) -> Slopes:
        losses, gradients, curvatures = self._likelihood(outputs + self._offsets)
        return Slopes(
            losses * self._of_bags,
            gradients * self._of_rows,
            curvatures * self._of_rows,
        )


class RowLosses:
    """The `BagLikelihood` of any loss on single rows, such as a randomizer's likelihood."""

    def __init__(self, loss: Loss, targets: chex.ArrayTree, num_classes: int) -> None:
        self.width = width_for(num_classes)
        self.sizes = np.ones(len(jax.tree.leaves(targets)[0]), int)
        self._targets = jax.device_put(targets)

        def total(outputs: jax.Array, targets: chex.ArrayTree) -> tuple[jax.Array, ...]:
            losses = loss(as_logits(outputs.T, num_classes), targets)
            return losses.sum(), losses

        self._gradient = jax.jit(jax.vmap(jax.grad(total, has_aux=True), (0, None)))
        self._noise = self._noise_variance()

    def _noise_variance(self) -> np.float32:
        """Returns the v for which a label of variance w has the curvature w^2 / (w + v)."""
        shape = (1, self.width, len(self.sizes))
        probe = np.random.default_rng(0).choice(
            np.array([-_PROBE, _PROBE], np.float32), shape
        )
        above = np.asarray(self._gradient(probe, self._targets)[0])
        below = np.asarray(self._gradient(-probe, self._targets)[0])
        chance = probabilities(np.zeros((self.width, 1))).mean()
        spread = chance * (1 - chance)
        # The first is right for soft labels, and the second is steadier under much noise.
        curvature = np.mean((above - below) / probe) / 2
        information = np.square(above + below).mean() / 4
        share = np.clip(max(curvature, information) / spread, 1e-12, 1)
        return np.float32(spread * (1 / share - 1))

    def __call__(self, outputs: np.ndarray) -> Slopes:
        gradients, losses = self._gradient(jnp.asarray(outputs), self._targets)
        chances = probabilities(outputs)
        spreads = chances * (1 - chances)
        curvatures = spreads * spreads / (spreads + self._noise)
        return Slopes(np.asarray(losses), np.asarray(gradients), curvatures)


def _laplace_log_likelihood(
    count: np.ndarray, size: np.ndarray, logit: np.ndarray, decay: float
) -> np.ndarray:
    """Returns the log of the sum over k of Binomial(k; size, p) exp(-decay |count - k|).

    On each side of `count` the sum is the tail of a binomial with a shifted logit.
    """
    count = count.clip(0, size)  # What lies beyond only changes a constant.
    chance = special.expit(logit)
    with np.errstate(divide="ignore"):
        below = np.log(special.bdtr(count, size, special.expit(logit + decay)))
        above = np.log(special.bdtrc(count, size, special.expit(logit - decay)))
    below += size * np.log1p(chance * np.expm1(decay)) - decay * count
    above += size * np.log1p(chance * np.expm1(-decay)) + decay * count
    return np.logaddexp(below, above)


class Counts:
    """The `BagLikelihood` of noisy class counts, taking each bag's true count for a binomial.

    A bag's loss depends only on its size, its count and the logit of its mean prediction,
    so it is read from a table.

    Args:
      counts: [bags, classes].
      variance: That of the noise on one count.
      decay: If the noise k has the chance exp(-decay |k|), which is then used exactly.
        Otherwise only its variance counts.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        counts: np.ndarray,
        variance: float,
        decay: float | None = None,
    ) -> None:
        self.width = width_for(counts.shape[1])
        self.sizes = sizes
        self._starts = np.cumsum(sizes) - sizes
        self._variance = np.float32(variance)
        self._step = float(np.clip((2 * variance + 1e-9) ** -0.5, 0.01, 0.25))
        self._first = -_LARGEST_LOGIT - 2 * self._step
        logits = np.arange(self._first, self._step - self._first, self._step)
        observed = np.stack(np.broadcast_arrays(counts.T[-self.width :], sizes), -1)
        kinds, which = np.unique(observed.reshape(-1, 2), axis=0, return_inverse=True)
        self._offsets = which.reshape(self.width, -1) * len(logits)
        scores = self._scores_at(kinds[:, :1], kinds[:, 1:].astype(int), logits, decay)
        # The loss is the integral of the interpolated score, so that the two agree exactly.
        losses = (np.cumsum(scores, 1) - scores / 2) * self._step
        self._scores = scores.astype(np.float32).ravel()
        self._losses = (
            (losses - losses.min(1, keepdims=True)).astype(np.float32).ravel()
        )

    def _scores_at(
        self,
        count: np.ndarray,
        size: np.ndarray,
        logits: np.ndarray,
        decay: float | None,
    ) -> np.ndarray:
        """Returns [kinds, logits] of the loss's derivative."""
        chance = special.expit(logits)
        spread = size * chance * (1 - chance)
        scores = (size * chance - count) * spread / (spread + self._variance)
        if decay is not None:
            exact = np.flatnonzero(decay**2 * size[:, 0] / 4 < _MAX_EXACT_SPREAD)
            edges = np.append(logits, logits[-1] + self._step) - self._step / 2
            found = _laplace_log_likelihood(count[exact], size[exact], edges, decay)
            scores[exact] = -np.diff(found) / self._step
        return scores

    def __call__(self, outputs: np.ndarray) -> Slopes:
        chances = probabilities(outputs)
        sizes = self.sizes.astype(np.float32)
        means = np.add.reduceat(chances, self._starts, -1) / sizes
        place = (np.log(means / (1 - means)) - self._first) / self._step
        index = place.astype(np.int32)
        fraction = place - index.astype(np.float32)
        index = index + self._offsets
        left = self._scores[index]
        rise = (self._scores[index + 1] - left) * fraction
        losses = self._losses[index] + (left + rise / 2) * fraction * self._step

        bag_spreads = sizes * means * (1 - means)
        by_chance = np.repeat((left + rise) / bag_spreads, self.sizes, -1)
        spreads = chances * (1 - chances)
        if self.width == 1:
            gradients = spreads * by_chance
        else:
            mean_slope = (chances * by_chance).sum(-2, keepdims=True)
            gradients = chances * (by_chance - mean_slope)
        informed = bag_spreads / (bag_spreads + self._variance)
        curvatures = spreads * np.repeat(informed, self.sizes, -1)
        return Slopes(losses.sum(-2), gradients, curvatures)


class Sums:
    """An unbiased release of the sum of each bag's labels. `spread.rows` are their sizes."""

    width = 1

    def __init__(self, family: Family, released: np.ndarray, spread: Spread) -> None:
        self.sizes = np.broadcast_to(spread.rows, released.shape).astype(int)
        self._family = family
        self._released = released
        self._spread = spread
        self._starts = np.cumsum(self.sizes) - self.sizes

    def _for_rows(self, of_bags: np.ndarray) -> np.ndarray:
        return np.repeat(of_bags.astype(np.float32), self.sizes, -1)

    def __call__(self, outputs: np.ndarray) -> Slopes:
        family, spread = self._family, self._spread
        means = family.mean(outputs)
        slopes = family.slope(means)
        sums = np.add.reduceat(means, self._starts, -1, float)
        variances = spread.dispersion * family.unit_variance(sums, self.sizes)
        variances = variances + spread.noise

        # A bag's rows are alike, so a step moves them together.
        together = np.add.reduceat(slopes, self._starts, -1)
        return Slopes(
            family.loss(sums, self._released, spread)[:, 0],
            slopes * self._for_rows((sums - self._released) / variances),
            slopes * self._for_rows(together / variances),
        )


class LaplaceSums(Sums):
    """`Sums` under squared loss and Laplace noise, by their exact likelihood.

    A bag's true sum is taken as Gaussian. In small bags this has up to twice the
    information of the variance alone.
    """

    def __call__(self, outputs: np.ndarray) -> Slopes:
        means = self._family.mean(outputs)
        gaps = np.add.reduceat(means, self._starts, -1, float) - self._released
        scale = np.sqrt(self._spread.noise / 2)
        deviation = np.sqrt(self._spread.dispersion * self.sizes)
        # The noise was either below 0, or above.
        below, above = (
            special.log_ndtr(side * gaps / deviation - deviation / scale)
            - side * gaps / scale
            for side in (1, -1)
        )
        losses = -np.logaddexp(below, above) - (deviation / scale) ** 2 / 2
        slopes = self._family.slope(means)
        by_sum = np.tanh((below - above) / 2) / scale
        together = np.add.reduceat(slopes, self._starts, -1)
        information = 1 / (deviation**2 + _AS_GAUSSIAN * scale**2)
        return Slopes(
            losses[:, 0],
            slopes * self._for_rows(by_sum),
            slopes * self._for_rows(together * information),
        )
