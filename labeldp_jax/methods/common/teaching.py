"""How a release of each label becomes a learner's task, for each kind of label."""

import dataclasses
from typing import NamedTuple, Protocol, cast

import jax
import numpy as np

from labeldp_jax import labels, learners, mechanisms, metrics
from labeldp_jax.app.plans.base import refuse
from labeldp_jax.labels.families import Spread
from labeldp_jax.learners import additive
from labeldp_jax.mechanisms.post_processing import check_post_processing

_MIN_VARIANCE = 1e-8
_MIN_MEAN = 0.01
_MIN_JUDGED = 30


class Teaching(Protocol):
    """Turns noisy labels into a learner's task: its loss, targets and validation."""

    def describe(self) -> learners.Json:
        """Returns its part of the report."""

    def task(
        self, release: np.ndarray, rows: np.ndarray, held_out: np.ndarray
    ) -> learners.Task:
        """Returns the task on `rows`, judged on `held_out`. It lacks only the features."""

    def cross_validated(
        self, release: np.ndarray, logits: np.ndarray
    ) -> learners.Json | None:
        """Returns the report's `quality`, from out-of-fold logits and their rows' release."""


@dataclasses.dataclass(frozen=True, eq=False)
class OfClasses:
    """The `Teaching` of classes and preferences, by the mechanism's likelihood."""

    mechanism: mechanisms.Likelihood
    post_processing: str

    def __post_init__(self) -> None:
        check_post_processing(self.post_processing, self.mechanism)

    def describe(self) -> learners.Json:
        return {"post_processing": self.post_processing}

    def task(
        self, release: np.ndarray, rows: np.ndarray, held_out: np.ndarray
    ) -> learners.Task:
        return learners.Task(
            np.empty(0),
            mechanisms.release_loss(self.mechanism, self.post_processing),
            (release, np.arange(len(release), dtype=np.int32)),
            rows,
            learners.Validation(held_out, release[held_out], self.mechanism),
            flat=self.post_processing != "posterior",
        )

    def cross_validated(
        self, release: np.ndarray, logits: np.ndarray
    ) -> learners.Json | None:
        rows = np.arange(len(release))
        source = learners.Validation(rows, release, self.mechanism).source
        return source and metrics.cross_validated(
            source, logits, is_calibrated=self.post_processing == "posterior"
        )


class Moments(Protocol):
    """The part of a `NumberRandomizer` that learning needs."""

    @property
    def variance(self) -> float: ...

    def moments(self, release: np.ndarray) -> np.ndarray: ...


class _NumberJudge(NamedTuple):
    rows: np.ndarray
    moments: np.ndarray
    space: labels.NumberSpace
    spread: Spread

    def score(self, logits: np.ndarray) -> dict[str, float]:
        family = self.space.family
        means = family.mean(np.asarray(logits, float)[:, 0])
        losses = family.loss(means, self.moments[:, 0], self.spread)
        return {"validation_loss": float(losses.mean())}

    def report(self, logits: np.ndarray) -> None:
        return None

    def quality(self, logits: np.ndarray) -> learners.Json | None:
        if len(self.rows) < _MIN_JUDGED:
            return None
        return self.space.score_release(logits, self.moments, "held-out")[1]


@dataclasses.dataclass(frozen=True, eq=False)
class OfNumbers:
    """The `Teaching` of numbers, by the space's loss on the mechanism's estimates."""

    mechanism: Moments
    space: labels.NumberSpace

    def describe(self) -> learners.Json:
        return {}

    def _spread(self, estimates: np.ndarray) -> Spread:
        """Parts the variance of the release into that of the noise and that of the labels."""
        whole = max(float(estimates.var()), _MIN_VARIANCE)
        noise = min(self.mechanism.variance, 0.99 * whole)
        mean = np.array(max(estimates.mean(), _MIN_MEAN))
        unit = self.space.family.unit_variance(mean, np.array(1))
        return Spread(1, float((whole - noise) / unit), noise)

    def task(
        self, release: np.ndarray, rows: np.ndarray, held_out: np.ndarray
    ) -> learners.Task:
        family = self.space.family
        moments = self.mechanism.moments(release)
        spread = self._spread(moments[:, 0])

        def loss(outputs: jax.Array, estimates: jax.Array) -> jax.Array:
            return family.loss(family.mean(outputs[..., 0]), estimates, spread)

        return learners.Task(
            np.empty(0),
            loss,
            moments[:, 0].astype(np.float32),
            rows,
            _NumberJudge(held_out, moments[held_out], self.space, spread),
            evidence=lambda estimates: additive.Sums(family, estimates, spread),
        )

    def cross_validated(
        self, release: np.ndarray, logits: np.ndarray
    ) -> learners.Json | None:
        if len(release) < _MIN_JUDGED:
            return None
        moments = self.mechanism.moments(release)
        return self.space.score_release(logits, moments, "cross-validated")[1]


def of(
    mechanism: mechanisms.Likelihood | Moments,
    space: labels.LabelSpace,
    post_processing: str | None = None,
) -> Teaching:
    """Returns the teaching that suits the space, from a mechanism of that kind."""
    if isinstance(space, labels.NumberSpace):
        refuse("For numbers", post_processing=post_processing)
        return OfNumbers(cast(Moments, mechanism), space)
    likelihood = cast(mechanisms.Likelihood, mechanism)
    return OfClasses(likelihood, post_processing or "posterior")
