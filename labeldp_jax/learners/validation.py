"""Validation on held-out rows by their randomized labels, which costs no further privacy."""

from typing import NamedTuple, Protocol

import jax
import numpy as np

from labeldp_jax import labels, mechanisms
from labeldp_jax.labels.families import Spread


class Validator(Protocol):
    """Scores a model's outputs on held-out rows, using only those rows' noisy labels."""

    @property
    def rows(self) -> np.ndarray: ...

    def losses(self, logits: np.ndarray) -> np.ndarray:
        """Returns the loss of each row or bag. Their noise is independent."""

    def score(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the `validation_loss` in nats a row, and any further figures."""


class ClassValidation(NamedTuple):
    """The `Validator` of classes: held-out rows, their release, and what released it."""

    rows: np.ndarray
    release: np.ndarray
    mechanism: mechanisms.Likelihood

    def losses(self, logits: np.ndarray) -> np.ndarray:
        likelihood = self.mechanism.log_likelihood(self.release)
        return np.asarray(jax.jit(mechanisms.marginal_loss)(logits, likelihood))

    def score(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the loss and, if the mechanism allows, the accuracy estimate."""
        scores = {"validation_loss": float(self.losses(logits).mean(dtype=float))}
        if hasattr(self.mechanism, "unbiased_one_hot"):
            unbiased = self.mechanism.unbiased_one_hot(self.release)
            estimate = mechanisms.estimate_accuracy(logits.argmax(-1), unbiased)
            scores |= estimate._asdict()
        return scores


class NumberValidation(NamedTuple):
    """The `Validator` of numbers: held-out rows, and the moments that their release gives."""

    rows: np.ndarray
    moments: np.ndarray
    space: labels.NumberSpace
    spread: Spread

    def losses(self, logits: np.ndarray) -> np.ndarray:
        family = self.space.family
        means = family.mean(np.asarray(logits, float)[:, 0])
        return np.asarray(family.loss(means, self.moments[:, 0], self.spread))

    def score(self, logits: np.ndarray) -> dict[str, float]:
        return {"validation_loss": float(self.losses(logits).mean())}


def is_clearly_worse(losses: np.ndarray, others: np.ndarray) -> bool:
    """Tells whether `losses` exceed `others` on the same data by over two standard errors."""
    gaps = np.asarray(losses, float) - others
    return bool(gaps.mean() > 2 * gaps.std() / np.sqrt(len(gaps)))
