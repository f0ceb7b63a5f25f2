"""Targets: what a release says about some rows, as a loss on a model's outputs for them."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from labeldp_jax import errors
from labeldp_jax.learners import likelihoods, totals
from labeldp_jax.learners.likelihoods import BagLikelihood
from labeldp_jax.learners.validation import Validator
from labeldp_jax.predictors import links
from labeldp_jax.training.trainer import Loss


class Targets(Protocol):
    """The protocol of what a learner learns from: a loss that a noisy release implies.

    Both methods take `outputs`, float[len(rows), num_outputs], in the order of `rows`.
    """

    @property
    def rows(self) -> np.ndarray:
        """int[n]: the rows of the features that the release is about."""

    @property
    def num_outputs(self) -> int:
        """The number of classes, or 1 for labels that are numbers."""

    def loss(self, outputs: jax.Array) -> jax.Array:
        """Returns the release's negative log-likelihood, up to a constant, as a scalar.

        It works under `jax.grad` and `jax.jit`.
        """

    def gradient_and_hessian(
        self, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the gradient of `loss`, and a positive stand-in for its Hessian's diagonal.

        Both have the shape of `outputs`, and are what XGBoost and LightGBM ask of an objective.
        """


@dataclasses.dataclass(frozen=True, eq=False)
class _Targets:
    rows: np.ndarray
    num_outputs: int

    def _check(self, outputs: jax.Array | np.ndarray) -> None:
        if outputs.shape != (shape := (len(self.rows), self.num_outputs)):
            raise errors.DataError(
                f"Give outputs of shape {shape}, for x[targets.rows]; got {outputs.shape}."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class BagTargets(_Targets, abc.ABC):
    """`Targets` of totals over bags of rows. Their `rows` are in order, bag after bag."""

    @property
    @abc.abstractmethod
    def likelihood(self) -> BagLikelihood:
        """The loss of each bag."""

    @property
    def _is_binary(self) -> bool:
        """Whether two classes share one output, which is the difference of their logits."""
        return self.num_outputs > self.likelihood.width

    def _slopes(self, outputs: np.ndarray) -> likelihoods.Slopes:
        outputs = np.asarray(outputs, np.float32)
        self._check(outputs)
        return self.likelihood(
            (np.diff(outputs) if self._is_binary else outputs).T[None]
        )

    def _evaluate(
        self, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the loss, its gradient and its curvature."""
        slopes = self._slopes(outputs)
        gradient, curvature = slopes.gradients[0].T, slopes.curvatures[0].T
        if self._is_binary:
            gradient, curvature = gradient * [-1, 1], curvature * [1, 1]
        loss = np.asarray(slopes.losses.sum(dtype=float), np.float32)
        return loss, gradient.astype(np.float32), curvature.astype(np.float32)

    def gradient_and_hessian(
        self, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._evaluate(outputs)[1:]

    @functools.cached_property
    def _loss(self) -> Callable[[jax.Array], jax.Array]:
        """The likelihoods run on the host, so JAX is given their gradient."""

        def on_host(outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._evaluate(outputs)[:2]

        def with_gradient(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
            shapes = (jnp.zeros((), jnp.float32), outputs)
            return jax.pure_callback(on_host, shapes, outputs, vmap_method="sequential")

        loss = jax.custom_vjp(lambda outputs: with_gradient(outputs)[0])
        loss.defvjp(with_gradient, lambda gradient, scale: (scale * gradient,))
        return loss

    def loss(self, outputs: jax.Array) -> jax.Array:
        self._check(outputs)
        return self._loss(jnp.asarray(outputs, jnp.float32))


@dataclasses.dataclass(frozen=True, eq=False)
class RowTargets(BagTargets):
    """`Targets` with a loss for each row, as randomized labels have. Each row is a bag.

    Attributes:
      row_loss: Maps some rows' outputs and their `values` to a loss for each.
      values: A pytree of arrays with a row for each row of the features.
      validation: Held-out rows, which are not among `rows`, to choose a model by.
      is_flat: Whether the loss takes noisy targets as they are, unlike a likelihood.
      as_likelihood: Maps some rows' `values` to their likelihood, unless they are of classes.
      name: Tells this fit's checkpoint from the others of its run.
      standard: For numbers, the link under which the outputs should have mean 0 and variance 1.
    """

    row_loss: Loss
    values: chex.ArrayTree
    validation: Validator | None = None
    is_flat: bool = False
    as_likelihood: Callable[[np.ndarray], BagLikelihood] | None = None
    name: str = "checkpoint"
    standard: links.Affine | None = None

    @property
    def validator(self) -> Validator | None:
        """The validation, if it has any rows."""
        has_rows = self.validation is not None and len(self.validation.rows)
        return self.validation if has_rows else None

    def values_of(self, rows: np.ndarray) -> chex.ArrayTree:
        """Returns the `values` of these rows of the features."""
        return jax.tree.map(lambda array: array[rows], self.values)

    def likelihood_of(self, rows: np.ndarray) -> BagLikelihood:
        """Returns the likelihood of these rows of the features."""
        values = self.values_of(rows)
        if self.as_likelihood is not None:
            return self.as_likelihood(np.asarray(values))
        return likelihoods.RowLosses(self.row_loss, values, self.num_outputs)

    @functools.cached_property
    def likelihood(self) -> BagLikelihood:
        return self.likelihood_of(self.rows)

    def loss(self, outputs: jax.Array) -> jax.Array:
        self._check(outputs)
        return self.row_loss(outputs, self.values_of(self.rows)).sum()


@dataclasses.dataclass(frozen=True, eq=False)
class CountTargets(BagTargets):
    """`Targets` of the noisy count of each class in each bag.

    Attributes:
      sizes: int[bags] of rows.
      counts: [bags, classes].
      variance: That of the noise on one count.
      coupling: A factor on that variance for the difference of two counts.
      decay: If the noise k has a chance in proportion to exp(-decay |k|).
      validator: Scores a model on other bags, if some were held out.
      name: Tells this fit's checkpoint from the others of its run.
    """

    sizes: np.ndarray
    counts: np.ndarray
    variance: float
    coupling: int = 1
    decay: float | None = None
    validator: "CountValidation | None" = None
    name: str = "counts-checkpoint"

    @property
    def bags(self) -> np.ndarray:
        """int[n]: the bag of each of `rows`."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    def of_bags(self, is_kept: np.ndarray) -> "CountTargets":
        """Returns the targets of the bags where bool[bags] is true."""
        return dataclasses.replace(
            self,
            rows=self.rows[is_kept[self.bags]],
            sizes=self.sizes[is_kept],
            counts=self.counts[is_kept],
        )

    @functools.cached_property
    def likelihood(self) -> BagLikelihood:
        return likelihoods.Counts(self.sizes, self.counts, self.variance, self.decay)


class CountValidation(NamedTuple):
    """Scores a model by the likelihood of held-out bags' counts, which costs no privacy."""

    targets: CountTargets

    @property
    def rows(self) -> np.ndarray:
        return self.targets.rows

    def losses(self, logits: np.ndarray) -> np.ndarray:
        """Returns the loss of each bag."""
        return self.targets._slopes(logits).losses[0]

    def score(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the `validation_loss` in nats a row."""
        total = float(self.losses(logits).sum(dtype=float))
        return {"validation_loss": total / len(self.rows)}


@dataclasses.dataclass(frozen=True, eq=False)
class SumTargets(BagTargets):
    """`Targets` of the noisy sum of each bag's labels, which are numbers."""

    sums: likelihoods.Sums

    @property
    def likelihood(self) -> BagLikelihood:
        return self.sums


@dataclasses.dataclass(frozen=True, eq=False)
class LabelSumTargets(_Targets):
    """`Targets` of each class's noisy sum of public vectors, one for each row.

    Attributes:
      design: float[rows, totals] of those vectors.
      sums: float[totals, classes].
      variance: That of the Gaussian noise on one sum.
    """

    design: np.ndarray
    sums: np.ndarray
    variance: float

    @functools.cached_property
    def measurements(self) -> totals.Measurements:
        """The sums, with the variance of each given the features."""
        squares = np.square(self.design).sum(0)
        of_labels = totals.label_variance(self.num_outputs) * squares
        sums = self.sums.astype(np.float32)
        return totals.Measurements(sums, self.variance + of_labels, self.design)

    def loss(self, outputs: jax.Array) -> jax.Array:
        self._check(outputs)
        return totals.misfit(outputs, self.measurements).sum()

    def gradient_and_hessian(
        self, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        gradient = jax.grad(self.loss)(jnp.asarray(outputs, jnp.float32))
        chances = special.softmax(outputs, axis=-1)
        spreads = chances * (1 - chances)
        # Rows move the same sums, so this bounds the Gauss-Newton matrix by its row sums.
        weights = np.abs(self.design)
        moved = weights.T @ spreads / self.measurements.variances[:, None]
        return np.asarray(gradient), (spreads * (weights @ moved)).astype(np.float32)
