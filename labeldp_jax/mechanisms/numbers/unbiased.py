"""The optimal unbiased randomizer (Badanidiyuru et al., arXiv 2312.05659)."""

import dataclasses
import functools
import math

import numpy as np
from scipy import optimize, sparse

from labeldp_jax import errors
from labeldp_jax.mechanisms import tables
from labeldp_jax.mechanisms.numbers.base import Lattice, TableRandomizer

_MIN_EPSILON = 1e-3
_MAX_EPSILON = 12.0  # Past it the solver's tolerance exceeds the smallest chances.
_MAX_POINTS = 65
_SLACK = 1e-7  # Of epsilon, which leaves room to mend the solver's errors.
_UNUSED = 1e-8


def _lattice(grid: tuple[float, ...], boost: float, count: int) -> Lattice:
    """Spans the outputs of debiased randomized response, which is one solution."""
    low, high = (
        ((boost + len(grid)) * grid[end] - sum(grid)) / boost for end in (0, -1)
    )
    return Lattice(low, (high - low) / (count - 1))


@functools.lru_cache(maxsize=16)
def _solved(
    epsilon: float, grid: tuple[float, ...], prior: tuple[float, ...], count: int
) -> tuple[Lattice, np.ndarray, tuple[tuple[int, ...], ...]]:
    """Returns the candidates, the places of those in use, and the exact table.

    A chance is a floor for its output, plus an extra of at most `boost` times that floor.
    """
    boost = math.expm1(min(epsilon, _MAX_EPSILON) * (1 - _SLACK))
    lattice = _lattice(grid, boost, count)
    values = lattice.origin + lattice.step * np.arange(count)
    middle, span = (grid[0] + grid[-1]) / 2, grid[-1] - grid[0]
    outputs, labels = (values - middle) / span, (np.array(grid) - middle) / span
    # A trace of weight keeps the noise small even where the prior expects no label.
    costs = (np.array(prior)[:, None] + 1e-6) * np.square(outputs - labels[:, None])
    floors = sparse.kron(np.ones((len(grid), 1)), sparse.eye_array(count))
    extras = sparse.eye_array(costs.size)
    chances = sparse.hstack([floors, extras])
    moments = sparse.kron(sparse.eye_array(len(grid)), [np.ones(count), outputs])
    solution = optimize.linprog(
        costs.ravel() @ chances,
        A_ub=sparse.hstack([-boost * floors, extras]),
        b_ub=np.zeros(costs.size),
        A_eq=moments @ chances,
        b_eq=np.column_stack([np.ones(len(grid)), labels]).ravel(),
    )
    if not solution.success:
        raise errors.SettingsError(
            "No unbiased table was found for this epsilon and grid. Use the mechanism laplace."
        )
    law = (chances @ solution.x).reshape(costs.shape)
    used = np.flatnonzero(law.max(0) > _UNUSED)
    law = np.maximum(law[:, used], law[:, used].max(0) / (1 + boost))
    return lattice, used, tables.exact_rows(law, epsilon)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimalUnbiased(TableRandomizer):
    """The unbiased randomizer of numeric labels that has the least variance under a prior.

    It releases a number whose expectation is the label (Badanidiyuru et al., arXiv
    2312.05659).

    Any regression tool can train on the release with squared or Poisson loss. Its values
    may lie far outside the range, and must not be clipped. A linear programme finds the
    table, which is then rounded to integers and checked exactly.

    Attributes:
      candidates: The evenly spaced outputs among which it chooses.

    >>> mechanism = OptimalUnbiased(epsilon=1, grid=[0, 1, 2])
    >>> (mechanism.law @ mechanism.outputs).round(4) + 0
    array([0., 1., 2.])
    """

    candidates: int = 201

    def __post_init__(self) -> None:
        super().__post_init__()
        errors.integer("candidates", self.candidates, 2, 1001)
        if self.epsilon < _MIN_EPSILON or len(self.grid) > _MAX_POINTS:
            raise errors.SettingsError(
                f"The unbiased randomizer needs an epsilon of at least {_MIN_EPSILON:g} "
                f"for a row, and at most {_MAX_POINTS} points."
            )
        _ = self.weights  # It raises now if there is no table.

    @property
    def _solution(self) -> tuple[Lattice, np.ndarray, tuple[tuple[int, ...], ...]]:
        return _solved(self.epsilon, self.grid, self.prior, self.candidates)

    @property
    def lattice(self) -> Lattice:
        """The origin and step of the candidate outputs, which do not depend on the solver."""
        return self._solution[0]

    @property
    def weights(self) -> tuple[tuple[int, ...], ...]:
        return self._solution[2]

    @property
    def outputs(self) -> np.ndarray:
        """The values that it may release, in rising order."""
        return self.lattice.origin + self.lattice.step * self._solution[1]

    @property
    def _estimates(self) -> np.ndarray:
        return self.outputs
