"""The manifest of labels that are numbers, and the column that holds their release."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from labeldp_jax import errors, mechanisms
from labeldp_jax.app.handover.manifest import Correction, Manifest, mismatch
from labeldp_jax.data.label_readers import LabelReader, NumberReader
from labeldp_jax.data.tables import cells, labels
from labeldp_jax.mechanisms.numbers import UNIT_GRID

_DIGITS = 6  # Past the first of the range's width.
_MAX_ROUNDING = 0.1  # Of a step between released values: what another tool may add.
_TALLIES = 64
_LITTLE_NOISE = 0.03  # Of the range.


@dataclasses.dataclass(frozen=True)
class NumberManifest(Manifest):
    """A `Manifest` without classes, whose mechanism is "unbiased" or "laplace".

    Attributes:
      range: The public bounds, to which the true labels were clipped.
    """

    range: tuple[float, float] = (0.0, 1.0)

    @property
    def space(self) -> NumberReader:
        return NumberReader.of(self.range)

    @property
    def is_one_column(self) -> bool:
        return True

    @functools.cached_property
    def randomizer(self) -> mechanisms.OptimalUnbiased | mechanisms.GridLaplace:
        """What randomizes one row, once the range is scaled to [0, 1]."""
        if self.mechanism not in mechanisms.OF_NUMBERS:
            raise errors.SettingsError(
                f"For numbers, the mechanism is {' or '.join(mechanisms.OF_NUMBERS)}; got "
                f"{self.mechanism!r}."
            )
        kind = mechanisms.OF_NUMBERS[self.mechanism]
        return kind(epsilon=self.row_epsilon, grid=UNIT_GRID)

    @property
    def noise_stddev(self) -> float:
        """How far a released number lies from its label, if labels fill the range evenly."""
        from_rounding = UNIT_GRID[1] ** 2 / 6
        return self.space.span * math.sqrt(self.randomizer.variance + from_rounding)

    @property
    def expected_changed(self) -> float:
        """Always 1, since each label is replaced by one of the mechanism's own values."""
        return 1.0

    @property
    def witness_rate(self) -> float:
        """A cautious guess: half of what randomized response changes of two classes."""
        return float(special.expit(-self.row_epsilon)) / 2

    @property
    def effect(self) -> str:
        return (
            "Each was clipped to the range {:g} to {:g}, and has noise with a standard "
            "deviation of about {:,.3g}".format(*self.range, self.noise_stddev)
        )

    @property
    def weakness(self) -> str | None:
        if self.noise_stddev >= _LITTLE_NOISE * self.space.span:
            return None
        return f"their noise has a standard deviation of {self.noise_stddev:,.3g}"

    @property
    def correction(self) -> Correction:
        """None is needed, since a released number has its label for its mean."""
        return Correction(0.0, 1.0)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"noise_stddev": self.noise_stddev}

    def tally(self, release: np.ndarray) -> np.ndarray:
        """Counts the outcomes by their remainders, since Laplace noise has unboundedly many."""
        return np.bincount(self.outcomes(release) % _TALLIES, minlength=_TALLIES)

    def outcomes(self, release: np.ndarray) -> np.ndarray:
        """Returns each one's place among the evenly spaced values that may be released."""
        origin, step = self.randomizer.lattice
        return np.rint((release.astype(float) - origin) / step).astype(np.int64)

    def _exact(self, release: np.ndarray) -> np.ndarray:
        origin, step = self.randomizer.lattice
        return origin + step * self.outcomes(release)

    def unbiased(self, release: np.ndarray, space: LabelReader) -> np.ndarray:
        """Returns the randomizer's `moments`."""
        if space.describe().get("range") != self.space.describe()["range"]:
            raise mismatch(self.space, space)
        return self.randomizer.moments(release)

    def encode(
        self, release: np.ndarray, has_label: np.ndarray, *, as_text: bool
    ) -> list[pa.Array]:
        digits = _DIGITS - math.floor(math.log10(self.space.span))
        values = self.space.unscaled(self._exact(release)).round(digits) + 0.0
        return [pa.array(values, mask=~has_label)]

    def _cells(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        (column,) = self._found(table)
        # They are written with a point and no separators, so a comma is another tool's point.
        if cells.is_text(column):
            column = pc.replace_substring_regex(
                column, r"^(\s*-?\d+),(\d+\s*)$", r"\1.\2"
            )
        values = labels.numbers(column, ",", allow_empty=True)
        has_label = ~np.isnan(values)
        release = self.space.scaled(values[has_label]).clip(-1e12, 1e12)
        exact = self._exact(release)
        is_off = np.abs(release - exact) > _MAX_ROUNDING * self.randomizer.lattice.step
        if is_off.any():
            row = np.flatnonzero(has_label)[is_off.argmax()] + 1
            raise errors.DataError(
                f"Row {row} does not hold a release of {self.mechanism}. Leave the column "
                f"{self.label!r} as it was handed over, neither clipped nor rounded; true "
                "labels need --epsilon and no manifest."
            )
        return exact.astype(np.float32), has_label
