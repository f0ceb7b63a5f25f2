"""The encoders of columns of numbers, times, dates and lists of numbers."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from labeldp_jax.data.tables import cells, columns
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.data.tables.fields import HUGE, Field, Fitted, share
from labeldp_jax.errors import DataError

# So many numbers in a list, with spreads within this factor, are parts of one direction.
_EMBEDDING_WIDTH, _EMBEDDING_SPREADS = 16, 10
_DAY = 86_400
_FAR = 2**10  # So many spreads from zero, float32 has 14 bits left for the spread.


def _median(values: np.ndarray) -> float:
    # 0.0 and -0.0 tie, so the rows' order would choose the sign. Adding 0.0 drops it.
    return float(np.quantile(values, 0.5, method="lower")) + 0.0


def _centre(values: np.ndarray, median: float) -> float:
    """Returns the median if the values lie so close to it that float32 would blur them."""
    if abs(median) > HUGE:
        return 0.0
    gaps = np.abs(values[values != median] - median)
    return median if len(gaps) and abs(median) > _FAR * _median(gaps) else 0.0


class Numbers:
    """Numbers and times: the value, and if training lacked any, whether it is missing."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.lost = (
            f"hold a word in place of a {kind}, and count as missing. Correct them if "
            "they are not."
        )

    def fit(self, name: str, column: Column, usual: str | None) -> Fitted:
        style = column.style(self.kind, usual)
        values = column.read(self.kind, style, skip_words=True)
        present = values[~np.isnan(values)]
        if not len(present):
            concern = (
                f"The column {column.name!r} is not used: all {len(column):,} of its cells "
                "are missing. Fill it, or name it under --ignore."
            )
            return Fitted(None, "not used: empty", [concern])
        fill = _median(present)
        is_centred = self.kind == "number" and column.rules > columns.FIRST_RULES
        field = Field(
            name,
            self.kind,
            style,
            fill,
            flags_missing=len(present) < len(values),
            rules=column.rules,
            unit=column.unit,
            centre=_centre(present, fill) if is_centred else 0.0,
        )
        field = self._with_scale(field, column, values)
        concerns = []
        if words := column.words(self.kind, style):
            concerns.append(
                f"{share(sum(words.values()), column.name, len(column))} hold a word such "
                f"as {min(words)[:30]!r} in place of a {self.kind}, and count as missing. "
                "Correct or empty them, or name the column under --categorical."
            )
        has_seconds = column.is_duration and is_centred
        reading = columns.describe(self.kind, style, "s" if has_seconds else field.unit)
        reading += ", in percent" * field.in_percent + ", in UTC" * bool(
            field.has_zones
        )
        varies = field.flags_missing or bool((present != fill).any())
        return Fitted(field, reading, concerns, varies)

    def width(self, field: Field) -> int:
        return 1 + field.flags_missing

    def _with_scale(self, field: Field, column: Column, values: np.ndarray) -> Field:
        """Returns the field with what `_check_scale` must know of training."""
        return dataclasses.replace(field, in_percent=bool(column.is_percent().any()))

    def _check_scale(self, field: Field, column: Column, values: np.ndarray) -> None:
        """Raises if 12 stands for what is 12% in other cells, or in training."""
        is_percent = column.is_percent()
        if not (field.in_percent or is_percent.any()):
            return
        fractions, bare = values[is_percent], values[~is_percent & ~np.isnan(values)]
        if field.in_percent and not len(fractions):
            fractions = np.array([field.fill])
        if not (field.in_percent or len(bare)):
            bare = np.array([field.fill])
        if cells.are_percentage_points(bare, fractions):
            raise DataError(
                f"The column {column.name!r} has numbers such as 12 where other cells, or "
                "those of training, have 12%, which is 0.12. Write all in one way."
            )

    def _features(self, field: Field, values: np.ndarray) -> np.ndarray:
        return (values - field.centre)[:, None]

    def write(self, field: Field, column: Column, out: np.ndarray) -> int:
        values = column.read(self.kind, field.style, skip_words=True)
        self._check_scale(field, column, values)
        is_missing = np.isnan(values)
        values = np.where(is_missing, field.fill, values)
        if (is_huge := np.abs(values) > HUGE).any():
            raise DataError(
                f"Row {is_huge.argmax() + column.first_row} of the column "
                f"{column.name!r} is infinite or beyond 1e37. Correct or empty the cell."
            )
        features = self._features(field, values)
        out[:, : features.shape[1]] = features
        if field.flags_missing:
            out[:, -1] = is_missing
        return sum(column.words(self.kind, field.style).values())


class Dates(Numbers):
    """Days from the median, the weekday, the day of the year, and the time of day."""

    def width(self, field: Field) -> int:
        return 4 + field.flags_missing

    def _zones(self, column: Column, values: np.ndarray) -> set[bool]:
        """Returns whether the times have a zone. A day without a time has no say."""
        has_zone = column.has_zone()
        return {*np.unique(has_zone[has_zone | (values % _DAY > 0)]).tolist()}

    def _with_scale(self, field: Field, column: Column, values: np.ndarray) -> Field:
        zones = (
            self._zones(column, values) if field.rules > columns.SECOND_RULES else ()
        )
        return dataclasses.replace(field, has_zones=max(zones, default=None))

    def _check_scale(self, field: Field, column: Column, values: np.ndarray) -> None:
        """Raises if local times stand beside times in UTC, here or in training."""
        if field.has_zones is None:
            return
        if self._zones(column, values) - {field.has_zones}:
            here, there = ("without", "one") if field.has_zones else ("with", "none")
            raise DataError(
                f"The column {column.name!r} has times {here} a zone or an offset such as "
                f"+02:00, and training has times with {there}. Their hours would not be "
                "comparable. Write all in one way."
            )

    def _features(self, field: Field, values: np.ndarray) -> np.ndarray:
        days = values / _DAY
        cycles = (np.floor(days + 3) % 7, np.floor(days) % 365.2425, days % 1)
        return np.column_stack([days - field.fill / _DAY, *cycles])


class Vectors:
    """Lists of numbers of one length, such as embeddings. A missing number counts as 0."""

    lost = "lack some of their numbers, which count as 0."

    def _matrices(
        self, column: Column, width: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields row numbers with their float32[rows, width], by default that of the first."""
        for rows, lengths, numbers in column.vectors():
            if not len(rows):
                continue
            width = width or int(lengths[0])
            if (is_wrong := lengths != width).any():
                raise DataError(
                    f"Row {rows[is_wrong][0] + column.first_row} of the column "
                    f"{column.name!r} has a list of {lengths[is_wrong][0]:,} numbers, and "
                    f"others have {width:,}. Give all one length, or when training, name the "
                    "column under --ignore."
                )
            if np.isinf(numbers).any():
                raise DataError(f"The column {column.name!r} has an infinite number.")
            yield rows, numbers.reshape(-1, width)

    def fit(self, name: str, column: Column, usual: str | None) -> Fitted:
        count, lows, highs = 0, [], []
        for rows, matrix in self._matrices(column, None):
            count += len(rows)
            lows.append(np.nan_to_num(matrix).min(0))
            highs.append(np.nan_to_num(matrix).max(0))
        spreads = np.max(highs, 0) - np.min(lows, 0)
        is_even = spreads.max() <= _EMBEDDING_SPREADS * np.median(spreads)
        field = Field(
            name,
            "vector",
            flags_missing=count < len(column),
            rules=column.rules,
            dimensions=len(spreads),
            is_embedding=bool(is_even and len(spreads) >= _EMBEDDING_WIDTH),
        )
        varies = field.flags_missing or bool(spreads.any())
        return Fitted(field, f"list of {len(spreads):,} numbers", (), varies)

    def width(self, field: Field) -> int:
        return field.dimensions + field.flags_missing

    def write(self, field: Field, column: Column, out: np.ndarray) -> int:
        out[:, field.dimensions :] = 1
        lost = 0 if field.flags_missing else len(column)
        for rows, matrix in self._matrices(column, field.dimensions):
            out[rows, : field.dimensions] = np.nan_to_num(matrix)
            out[rows, field.dimensions :] = 0
            lost += int(np.isnan(matrix).any(1).sum())
            lost -= 0 if field.flags_missing else len(rows)
        return lost
