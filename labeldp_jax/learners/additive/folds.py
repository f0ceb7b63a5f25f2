"""Cross-validation over bags, and the blending of models by what they predict out of fold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from labeldp_jax.learners.likelihoods import BagLikelihood

_FOLDS = 4
_MANY_ROWS = 200_000  # From here one model with a tenth held out does as well.
_WEIGHT_PRECISION = 4.0
_LEVEL_PRECISION = 0.04
_MIN_WEIGHT = 0.02  # It keeps the order of the rows, which may still be of use.


def of_groups(groups: np.ndarray) -> np.ndarray:
    """Returns the fold of each of these persons."""
    return groups % _FOLDS


class Folds:
    """A K-fold split over bags, or for many rows one split with a tenth held out.

    The first `held_out` bags are each left out of some model's training. With `groups`, which
    has the person of each row, a bag goes to the fold of its first row's person.

    Attributes:
      is_trained: bool[count, bags].
      is_held_out: bool[bags]: which are held out.
      held_out: The number of bags that are held out.
      row_weights: float32[count, 1, rows]: 1 where a model trains on a row, and else 0.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        sizes: np.ndarray,
        held_out: int = 0,
        groups: np.ndarray | None = None,
    ) -> None:
        if groups is not None:
            self.count = _FOLDS
            part = of_groups(groups[sizes.cumsum() - sizes])
        else:
            is_few = sizes.sum() < _MANY_ROWS
            self.count, parts = (_FOLDS, _FOLDS) if is_few else (1, 10)
            part = rng.permutation(len(sizes)) % parts
            part[:held_out] %= self.count
        self.is_trained = part != np.arange(self.count)[:, None]
        self.row_weights = np.repeat(self.is_trained, sizes, 1)[:, None].astype("f4")
        self.is_held_out = part < self.count
        self.held_out = int(self.is_held_out.sum())
        self._held_out_rows = np.repeat(self.is_held_out, sizes)
        self._model_of_row = np.repeat(part.clip(max=self.count - 1), sizes)

    def out_of_fold(self, outputs: np.ndarray) -> np.ndarray:
        """Returns [width, rows]: each row's outputs by the model that did not see it, if any."""
        return np.take_along_axis(outputs, self._model_of_row[None, None], 0)[0]

    def held_out_loss(self, losses: np.ndarray) -> float:
        """Adds up each model's losses on the bags that it did not see."""
        return float(losses[~self.is_trained].sum(dtype=float))

    def loss_and_gradient(
        self, likelihood: BagLikelihood, outputs: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Returns the held-out bags' loss for `out_of_fold` outputs, and its gradient."""
        slopes = likelihood(outputs[None])
        loss = slopes.losses[0, self.is_held_out].sum(dtype=float)
        return float(loss), slopes.gradients[0] * self._held_out_rows


def level(likelihood: BagLikelihood, outputs: np.ndarray) -> np.ndarray:
    """Returns the [width, 1] that, added to [width, rows] of outputs, fits all bags best."""

    def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
        slopes = likelihood(outputs[None] + shift.astype(np.float32)[:, None])
        prior = _LEVEL_PRECISION * shift
        loss = slopes.losses.sum(dtype=float) + prior @ shift / 2
        return loss, slopes.gradients[0].sum(-1, dtype=float) + prior

    start = np.zeros(likelihood.width)
    options = {"ftol": 1e-8, "maxfun": 40}
    found = optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", options=options
    )
    return found.x.astype(np.float32)[:, None]


class Blend(NamedTuple):
    """A weight for each model, and the held-out log-likelihood that they gain, in nats."""

    weights: np.ndarray
    gain: float


def blend(
    likelihood: BagLikelihood,
    folds: Folds,
    base: np.ndarray,
    parts: Sequence[np.ndarray],
) -> Blend:
    """Weighs out-of-fold outputs with mean 0, against the constant outputs `base`."""
    stacked = np.stack(parts)
    count = len(parts)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, shift = np.split(point.astype(np.float32), [count])
        outputs = np.tensordot(weights, stacked, 1) + base + shift[:, None]
        loss, gradients = folds.loss_and_gradient(likelihood, outputs)
        gaps = np.append(weights - 1 / count, shift)
        prior = gaps * np.repeat(
            [_WEIGHT_PRECISION, _LEVEL_PRECISION], [count, len(shift)]
        )
        slopes = np.append(np.tensordot(stacked, gradients, 2), gradients.sum(-1))
        return loss + prior @ gaps / 2, slopes + prior

    start = np.append(np.full(count, 1 / count), np.zeros(likelihood.width))
    bounds = [(_MIN_WEIGHT, None)] * count + [(None, None)] * likelihood.width
    found = optimize.minimize(
        objective,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        options={"maxfun": 40},
    )
    constant, _ = folds.loss_and_gradient(likelihood, base + np.zeros_like(parts[0]))
    return Blend(found.x[:count].astype(np.float32), constant - float(found.fun))
