"""L-BFGS on the full batch, which fits a linear model to any smooth loss of its logits."""

import warnings
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from labeldp_jax import errors
from labeldp_jax.runtime import devices
from labeldp_jax.training.adapters import Variables

_BIAS_SCALE = 2.0
_LINE_SEARCH_FAILED = 2  # SciPy's status.
_NEGLIGIBLE = 1e-3  # Of the objective.


def linear_variables(weights: np.ndarray) -> Variables:
    """Returns `models.Linear`'s variables from weights whose last row is the bias."""
    return {"params": {"Dense_0": {"kernel": weights[:-1], "bias": weights[-1]}}}


def linear_logits(weights: Any, x: Any) -> Any:
    """Returns the logits of weights for the leading columns, and then the bias."""
    return x[:, : len(weights) - 1] @ weights[:-1] + weights[-1]


def _minimum(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    passes: int,
) -> np.ndarray:
    """Runs L-BFGS on an objective whose curvature is about 1, and checks how it ended."""
    options = {"maxiter": passes, "maxfun": 2 * passes, "ftol": 1e-7}
    result = optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", options=options
    )
    if not (np.isfinite(result.fun) and np.isfinite(result.x).all()):
        raise errors.DataError(
            "The loss of the linear model is not finite. Check the scale of the features, "
            "and any loss of your own."
        )
    # At the minimum, rounding alone fails a line search. That is harmless.
    left_to_gain = np.square(result.jac).sum() / 2
    is_short = left_to_gain > _NEGLIGIBLE * max(abs(result.fun), 1)
    if result.status == _LINE_SEARCH_FAILED and is_short:
        warnings.warn(
            "L-BFGS stopped short of the minimum, so the linear model may be less accurate. "
            "Its loss is not smooth, or is computed too coarsely.",
            RuntimeWarning,
            stacklevel=3,
        )
    return result.x


class LinearSolver:
    """Minimises `sum(loss(logits, targets))` plus a Gaussian prior on the weights.

    It converges in tens of passes when the columns of `x` are uncorrelated, since
    it scales each weight by its expected curvature. The rows are spread over this
    host's devices.
    """

    def __init__(
        self,
        x: np.ndarray,
        num_classes: int,
        loss: Callable[[jax.Array, Any], jax.Array],
    ) -> None:
        self._team = devices.Team(devices.local())
        self._x = {x.shape[1]: self._team.deal(x)}  # By the number of leading columns.
        self._width = x.shape[1]
        self._num_classes = num_classes
        self._squares = np.append(np.square(x[:: len(x) // 10_000 + 1]).mean(0), [1.0])

        # A line search cannot follow the ten bits that an accelerator multiplies by default.
        @jax.default_matmul_precision("highest")
        def losses(
            weights: jax.Array, x: jax.Array, targets: chex.ArrayTree
        ) -> jax.Array:
            return loss(linear_logits(weights, devices.by_rows(x)), targets)

        @jax.default_matmul_precision("highest")
        def gradient(
            weights: jax.Array, x: jax.Array, targets: chex.ArrayTree
        ) -> tuple[jax.Array, jax.Array]:
            x = devices.by_rows(x)
            row_losses, pull_back = jax.vjp(
                lambda logits: loss(logits, targets), linear_logits(weights, x)
            )
            (slopes,) = pull_back(jnp.ones_like(row_losses))
            # Left to itself XLA transposes x, which on a CPU takes ten times the product.
            by_class = jax.lax.optimization_barrier(slopes.T @ x)
            return jnp.vstack([by_class.T, slopes.sum(0)]), row_losses

        self._losses = self._team.jit(losses)
        self._gradient = self._team.jit(gradient)

    def _columns(self, count: int) -> np.ndarray | jax.Array:
        if count not in self._x:
            self._x[count] = self._x[self._width][:, :count]
        return self._x[count]

    def loss(self, weights: np.ndarray, targets: chex.ArrayTree) -> float:
        """Returns the summed loss, without the prior."""
        losses = self._losses(weights, self._columns(len(weights) - 1), targets)
        return float(np.asarray(losses).sum(dtype=float))

    def solve(
        self,
        targets: chex.ArrayTree,
        *,
        scale: float,
        curvature: float | np.ndarray,
        passes: int,
        start: np.ndarray | None = None,
        columns: int | None = None,
    ) -> np.ndarray:
        """Returns [columns + 1, classes] weights; the last row is the bias.

        Args:
          targets: The loss's second argument.
          scale: The prior's standard deviation of a typical row's logit.
          curvature: About the loss's second derivative along a column of mean square
            1; one number, or one for each row of the weights. It affects only speed.
          passes: The most iterations.
          start: Where to begin; by default, zero. It may have fewer columns.
          columns: Use only so many of the leading columns.
        """
        x = self._columns(self._width if columns is None else min(columns, self._width))
        shape = (x.shape[1] + 1, self._num_classes)
        used = np.r_[: x.shape[1], -1]
        total_square = self._squares[:-1].sum() + 1e-12
        precision = np.full((shape[0], 1), total_square / scale**2)
        precision[-1] = _BIAS_SCALE**-2
        units = ((curvature * self._squares)[used, None] + precision) ** -0.5
        targets = self._team.copy(targets)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(shape) * units
            gradient, losses = self._gradient(weights.astype(np.float32), x, targets)
            prior = (precision * weights**2).sum() / 2
            value = np.asarray(losses).sum(dtype=float) + prior
            return value, ((np.asarray(gradient) + precision * weights) * units).ravel()

        first = np.zeros(shape)
        if start is not None:
            first[np.r_[: len(start) - 1, -1]] = start
        first /= units
        minimum = _minimum(objective, first.ravel(), passes)
        return (minimum.reshape(shape) * units).astype(np.float32)
