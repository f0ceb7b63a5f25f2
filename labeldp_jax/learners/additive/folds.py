"""Cross-validation over cells, and the blending of models by what they predict out of fold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from labeldp_jax.learners.additive.evidence import Evidence

_FOLDS = 4
_MANY_ROWS = 200_000  # From here one model with a tenth held out does as well.
_WEIGHT_PRECISION = 4.0
_LEVEL_PRECISION = 0.04
_MIN_WEIGHT = 0.02  # It keeps the order of the rows, which may still be of use.


class Folds:
    """Holds each cell out of at most one of `count` models, and surely the first `judged`.

    Attributes:
      is_trained: bool[count, cells].
      is_judged: bool[cells]: which are held out.
      judged: The number of cells that are held out.
      row_weights: float32[count, 1, rows]: 1 where a model trains on a row, and else 0.
    """

    def __init__(
        self, rng: np.random.Generator, sizes: np.ndarray, judged: int = 0
    ) -> None:
        self.count, parts = (_FOLDS, _FOLDS) if sizes.sum() < _MANY_ROWS else (1, 10)
        part = rng.permutation(len(sizes)) % parts
        part[:judged] %= self.count
        self.is_trained = part != np.arange(self.count)[:, None]
        self.row_weights = np.repeat(self.is_trained, sizes, 1)[:, None].astype("f4")
        self.is_judged = part < self.count
        self.judged = int(self.is_judged.sum())
        self._judged_rows = np.repeat(self.is_judged, sizes)
        self._judge = np.repeat(part.clip(max=self.count - 1), sizes)

    def out_of_fold(self, outputs: np.ndarray) -> np.ndarray:
        """Returns [width, rows]: each row's outputs by the model that did not see it, if any."""
        return np.take_along_axis(outputs, self._judge[None, None], 0)[0]

    def held_out_loss(self, losses: np.ndarray) -> float:
        """Adds up each model's losses on the cells that it did not see."""
        return float(losses[~self.is_trained].sum(dtype=float))

    def judge(
        self, evidence: Evidence, outputs: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Returns the held-out cells' loss for `out_of_fold` outputs, and its gradient."""
        slopes = evidence(outputs[None])
        loss = slopes.losses[0, self.is_judged].sum(dtype=float)
        return float(loss), slopes.gradients[0] * self._judged_rows


def level(evidence: Evidence, outputs: np.ndarray) -> np.ndarray:
    """Returns the [width, 1] that, added to [width, rows] of outputs, fits all cells best."""

    def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
        slopes = evidence(outputs[None] + shift.astype(np.float32)[:, None])
        prior = _LEVEL_PRECISION * shift
        loss = slopes.losses.sum(dtype=float) + prior @ shift / 2
        return loss, slopes.gradients[0].sum(-1, dtype=float) + prior

    start = np.zeros(evidence.width)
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
    evidence: Evidence, folds: Folds, base: np.ndarray, parts: Sequence[np.ndarray]
) -> Blend:
    """Weighs out-of-fold outputs with mean 0, against the constant outputs `base`."""
    stacked = np.stack(parts)
    count = len(parts)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, shift = np.split(point.astype(np.float32), [count])
        outputs = np.tensordot(weights, stacked, 1) + base + shift[:, None]
        loss, gradients = folds.judge(evidence, outputs)
        gaps = np.append(weights - 1 / count, shift)
        prior = gaps * np.repeat(
            [_WEIGHT_PRECISION, _LEVEL_PRECISION], [count, len(shift)]
        )
        slopes = np.append(np.tensordot(stacked, gradients, 2), gradients.sum(-1))
        return loss + prior @ gaps / 2, slopes + prior

    start = np.append(np.full(count, 1 / count), np.zeros(evidence.width))
    bounds = [(_MIN_WEIGHT, None)] * count + [(None, None)] * evidence.width
    found = optimize.minimize(
        objective,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        options={"maxfun": 40},
    )
    constant, _ = folds.judge(evidence, base + np.zeros_like(parts[0]))
    return Blend(found.x[:count].astype(np.float32), constant - float(found.fun))
