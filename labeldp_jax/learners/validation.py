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

    def score(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the `validation_loss` in nats a row, and any further figures."""


class ClassValidation(NamedTuple):
    """The `Validator` of classes: held-out rows, their release, and what released it."""

    rows: np.ndarray
    release: np.ndarray
    mechanism: mechanisms.Likelihood

    def score(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the loss and, if the mechanism allows, the accuracy estimate."""
        likelihood = self.mechanism.log_likelihood(self.release)
        losses = np.asarray(jax.jit(mechanisms.marginal_loss)(logits, likelihood))
        scores = {"validation_loss": float(losses.mean(dtype=float))}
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

    def score(self, logits: np.ndarray) -> dict[str, float]:
        family = self.space.family
        means = family.mean(np.asarray(logits, float)[:, 0])
        losses = family.loss(means, self.moments[:, 0], self.spread)
        return {"validation_loss": float(losses.mean())}
