import warnings

import jax
import numpy as np
import optax
import pytest

from labeldp_jax import training


@pytest.mark.parametrize("columns", [None, 3])
def test_squared_error_gives_the_ridge_solution(columns):
    rng = np.random.default_rng(0)
    x, targets = (
        rng.normal(size=(50, 6)).astype("f"),
        rng.normal(1, size=(50, 2)).astype("f"),
    )
    solver = training.LinearSolver(x, 2, lambda z, t: optax.l2_loss(z, t).sum(1))
    weights = solver.solve(targets, scale=0.5, curvature=50, passes=50, columns=columns)

    design = np.c_[x[:, :columns], np.ones(50)]
    prior = [np.square(x).mean(0).sum() / 0.25] * (design.shape[1] - 1) + [1 / 4]
    expected = np.linalg.solve(design.T @ design + np.diag(prior), design.T @ targets)
    np.testing.assert_allclose(weights, expected, atol=2e-3)


def solved(loss):
    x = np.random.default_rng(0).normal(size=(50, 4)).astype("f")
    solver = training.LinearSolver(x, 2, loss)
    return solver.solve(x[:, :2], scale=1, curvature=50, passes=50)


def test_a_failed_line_search_is_reported():
    def backwards(logits, targets):  # Its value and its gradient disagree.
        loss = optax.l2_loss(logits, targets).sum(1)
        return 2 * jax.lax.stop_gradient(loss) - loss

    with pytest.warns(RuntimeWarning, match="stopped short of the minimum"):
        solved(backwards)
    with warnings.catch_warnings(action="error"):
        solved(lambda z, t: optax.l2_loss(z, t).sum(1))


def test_a_loss_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="not finite"):
        solved(lambda z, t: np.nan * z.sum(1))
