"""Principal-direction partitioning: splits rows into many small bags of similar rows."""

import dataclasses

import numpy as np

from labeldp_jax import array_ops
from labeldp_jax.features import spectrum

_SAMPLE_ROWS = 10_000
_POWER_ITERATIONS = 3
_CLIP = 6.0
_KNOTS = 65
_UNINFORMED_SHARE = 0.1  # Of the space, for columns that a model does not use yet.


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """Maps a table's rows to points in which each of its columns has about the same spread.

    A number counts half by its rank and half by its value, so that both its bulk and its
    tails are told apart. Flags and embeddings stay as they are.

    Attributes:
      knots: For each numeric column, some of its values and where they go.
      sample: Some rows as points.
    """

    knots: dict[int, tuple[np.ndarray, np.ndarray]]
    sample: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, is_embedding: np.ndarray) -> "Space":
        """Returns the space of the public rows `x`."""
        rows = np.asarray(spectrum.sample(x, _SAMPLE_ROWS), np.float32)
        is_flag = ((rows == 0) | (rows == 1)).all(0)
        is_number = ~is_flag & ~is_embedding & (np.ptp(rows, axis=0) > 0)
        knots = {}
        for column in np.flatnonzero(is_number):
            values = np.sort(rows[:, column]).astype(float)
            ranks = values.searchsorted(values) + values.searchsorted(values, "right")
            places = (_standard(ranks) + _standard(values).clip(-_CLIP, _CLIP)) / 4
            kept = np.linspace(0, len(values) - 1, _KNOTS).astype(int)
            knots[int(column)] = values[kept], places[kept]
        return cls(knots, cls(knots, rows)._points(rows))

    def _points(self, rows: np.ndarray) -> np.ndarray:
        points = np.array(rows, np.float32)
        for column, (values, places) in self.knots.items():
            points[:, column] = np.interp(points[:, column], values, places)
        return points

    def project(
        self, x: np.ndarray, axes: int, shares: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns `x` on the strongest `axes`, where all columns together have the variance 1.

        Args:
          shares: The variance that each column should have; by default, its own.
        """
        variances = self.sample.var(0)
        shares = variances if shares is None else shares
        scales = np.sqrt(shares / (shares.sum() + 1e-30) / (variances + 1e-12))
        scales = np.where(variances > 0, scales, 0).astype(np.float32)
        mean, _, directions = spectrum.components(self.sample * scales, axes)
        parts = (self._points(rows) * scales - mean for rows in array_ops.chunks(x))
        return np.concatenate([part @ directions for part in parts])

    def guided(
        self, x: np.ndarray, outputs: np.ndarray, importance: np.ndarray
    ) -> np.ndarray:
        """Returns points that follow half a model's outputs, and half the columns it rests on."""
        variances = self.sample.var(0)
        usual = variances / (variances.sum() + 1e-30)
        shares = (1 - _UNINFORMED_SHARE) * importance + _UNINFORMED_SHARE * usual
        outputs = outputs / (np.sqrt(outputs.var(0).sum()) + 1e-9)
        return np.hstack([self.project(x, 16, shares), outputs], dtype=np.float32)


def _along_top_direction(
    rng: np.random.Generator, points: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Returns each point's place along its bag's principal direction. It centres `points`."""
    starts = np.cumsum(sizes) - sizes
    means = np.add.reduceat(points, starts) / sizes[:, None].astype(np.float32)
    points -= np.repeat(means, sizes, 0)
    places = rng.standard_normal(len(points), np.float32)
    for _ in range(_POWER_ITERATIONS):
        directions = np.add.reduceat(points * places[:, None], starts)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-20
        places = np.einsum("ij,ij->i", points, np.repeat(directions, sizes, 0))
    return places


def cut(
    rng: np.random.Generator, points: np.ndarray, wanted_sizes: np.ndarray
) -> np.ndarray:
    """Returns each point's bag, by halving bags until their points' wishes are about met.

    A bag is cut at its mean, which follows the gaps between categories where a median
    would not, but no part is left far too small.
    """
    order = np.arange(len(points))
    sizes = np.array([len(points)])
    bags = np.empty(len(points), np.int32)
    count = 0
    while True:
        loads = np.add.reduceat(1 / wanted_sizes[order], np.cumsum(sizes) - sizes)
        is_done = (loads < np.sqrt(2)) | (sizes == 1)
        is_placed = np.repeat(is_done, sizes)
        numbers = count + np.arange(is_done.sum())
        bags[order[is_placed]] = np.repeat(numbers, sizes[is_done])
        count += len(numbers)
        if is_done.all():
            return bags
        order = order[~is_placed]
        sizes = sizes[~is_done]
        places = _along_top_direction(rng, points[order], sizes)
        owners = np.repeat(np.arange(len(sizes)), sizes)
        by_bag_and_place = 4 * owners + np.arctan(places, dtype=float)
        order = order[np.argsort(by_bag_and_place, stable=True)]
        left = np.bincount(owners, places < 0).astype(int)
        least = np.minimum(sizes // 8, np.ceil(0.3 * sizes / loads[~is_done])).clip(1)
        is_uncut = (left == 0) | (left == sizes)
        bounded = left.clip(least, sizes - least).astype(int)
        left = np.where(is_uncut, sizes // 2, bounded)
        sizes = np.stack([left, sizes - left], 1).ravel()
