"""Column encoders: how each kind of column is fitted, and written as features.

A new kind is a class here and an entry in `KINDS`. A new attribute of `Field` needs a
default that means what saved models did without it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from labeldp_jax._exports import Deferred
from labeldp_jax.data.tables import cells, columns, ngrams
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.errors import DataError
from labeldp_jax.pretrained.items import Embedder

if TYPE_CHECKING:
    from scipy import sparse
else:
    sparse = Deferred("scipy.sparse")


MAX_CATEGORIES = 10_000_000
KEPT_CATEGORIES = 200
# A column with more is also kept sparse, and says how common a value is.
_MANY_VALUES = 50
# The share of rows from which one of very many values has a dense feature.
_COMMON = 1 / 500
_WORDS_OF_TEXT = 3
# Scripts without spaces. A word has about two characters, and in the first three each
# character has a meaning or a sound of its own.
_SYLLABIC = r"\p{Han}\p{Hiragana}\p{Katakana}"
_UNSPACED = rf"[{_SYLLABIC}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}]"
# So many numbers in a list, with spreads within this factor, are parts of one direction.
_EMBEDDING_WIDTH, _EMBEDDING_SPREADS = 16, 10
_DAY = 86_400
_HUGE = 1e37
_FAR = 2**10  # So many spreads from zero, float32 has 14 bits left for the spread.


@dataclasses.dataclass(frozen=True)
class Field:
    """How one column becomes features.

    Attributes:
      name: As `files.key` spells it.
      kind: A key of `KINDS`.
      style: The decimal mark or the date order that training saw.
      fill: What stands for a missing number, date or time: the median.
      flags_missing: Whether a further feature says that it was missing.
      categories: The values that have a feature each. Any other has none.
      rules: The edition of the rules by which its cells are read.
      unit: What may stand beside a number.
      centre: What is taken from a number before it is rounded to float32.
      ignores_zeros: Whether 2134 is the category 02134.
      arrays: What is too large for JSON: the hashes of ids, or of a text's n-grams. A field
        that has any also gives sparse features.
      in_percent: Whether training's numbers had a percent sign.
      has_zones: Whether training's times had a zone; None if it saw no time of day.
      dimensions: The width of an embedding, or the length of each list of numbers.
      is_embedding: Whether the numbers of a list share one scale.
      embedder: What makes the embedding. It is saved apart.
      vectors: The embeddings of the column that is being read; see `for_column`.
    """

    name: str
    kind: str
    style: str | None = None
    fill: float = 0.0
    flags_missing: bool = False
    categories: Sequence[str] = ()
    rules: int = columns.FIRST_RULES
    unit: str | None = None
    centre: float = 0.0
    ignores_zeros: bool = False
    in_percent: bool = False
    has_zones: bool | None = None
    arrays: Mapping[str, np.ndarray] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    dimensions: int = 0
    is_embedding: bool = False
    embedder: Embedder | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    vectors: np.ndarray | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        checks = {
            "name": isinstance(self.name, str),
            "kind": self.kind in KINDS,
            "style": self.style in (None, *columns.STYLES.get(self.kind, ())),
            "fill": math.isfinite(self.fill),
            "flags_missing": isinstance(self.flags_missing, bool),
            "categories": isinstance(self.categories, list | tuple)
            and all(isinstance(name, str) for name in self.categories),
            "rules": self.rules in range(columns.FIRST_RULES, columns.RULES + 1),
            "unit": isinstance(self.unit, str | None),
            "centre": math.isfinite(self.centre),
            "ignores_zeros": isinstance(self.ignores_zeros, bool),
            "in_percent": isinstance(self.in_percent, bool),
            "has_zones": isinstance(self.has_zones, bool | None),
            "dimensions": isinstance(self.dimensions, int),
            "is_embedding": isinstance(self.is_embedding, bool),
            "encoder": self.kind != "embedding" or self.embedder is not None,
        }
        if wrong := [name for name, is_right in checks.items() if not is_right]:
            raise ValueError(f"the column {self.name!r} has no valid {wrong[0]}")

    @property
    def width(self) -> int:
        """The number of dense features."""
        return KINDS[self.kind].width(self)

    def plain_feature(
        self, cell: object, places: Mapping[str, int]
    ) -> tuple[int, float] | None:
        """Returns the place and value of a cell's one feature, if it needs no parsing.

        Args:
          places: That of each of the `categories`.
        """
        if (
            self.kind == "number"
            and isinstance(cell, int | float)
            and not self.in_percent
        ):
            return (0, cell - self.centre) if abs(cell) <= _HUGE else None
        if self.kind == "category" and isinstance(cell, str) and not self.arrays:
            place = places.get(cell.strip().lower()) if cell.isascii() else None
            return None if place is None else (place, 1.0)
        return None

    def for_column(self, column: Column) -> Field:
        """Returns the field with the embeddings of a whole column, to be written in parts.

        Encoding part by part would show the rows' order to the encoder and its cache.
        """
        if self.embedder is None or self.kind != "embedding":
            return self
        return dataclasses.replace(self, vectors=self.embedder.vectors(column.texts()))

    def for_new_rows(self) -> Field:
        """Returns the field with each id counted once more, as a training row counts itself."""
        if not self.arrays or "counts" not in self.arrays:
            return self
        arrays = {**self.arrays, "counts": self.arrays["counts"] + 1}
        return dataclasses.replace(self, arrays=arrays)


class Fitted(NamedTuple):
    """What training made of a column. None of it depends on the order of the rows.

    Attributes:
      field: None if the column gives no feature.
      reading: How it was read, in a few words.
      concerns: What was lost, each with a count and a remedy.
      varies: Whether the features tell any two rows apart.
    """

    field: Field | None
    reading: str
    concerns: Sequence[str] = ()
    varies: bool = False


class Kind(Protocol):
    """The encoder of one kind of column, such as numbers or categories."""

    lost: str
    """Ends the warning about the unusable cells that `write` counts, with the remedy."""

    def fit(self, name: str, column: Column, usual: str | None) -> Fitted:
        """Returns how the column is read. `usual` is the style of the table's other columns."""

    def width(self, field: Field) -> int:
        """Returns the number of dense features."""

    def write(self, field: Field, column: Column, out: np.ndarray) -> int:
        """Fills `out`, which is [rows, width] of zeros. Returns the number of unusable cells."""


class SparseKind(Kind, Protocol):
    """A kind of column that can also give sparse features."""

    def sparse_width(self, arrays: ngrams.Arrays) -> int:
        """Returns the number of sparse features."""

    def summary_width(self, field: Field) -> int:
        """Returns how many of the first dense features only summarise the sparse ones."""

    def sparse_x(self, field: Field, column: Column) -> sparse.csr_array:
        """Returns float32[rows, sparse features]."""


def share(count: int, column: str, rows: int) -> str:
    """Returns words such as "3 of the 40 cells (7.5%) in the column 'age'"."""
    percent = np.format_float_positional(100 * count / rows, 3, False, False, "-")
    return f"{count:,} of the {rows:,} cells ({percent}%) in the column {column!r}"


def _median(values: np.ndarray) -> float:
    # 0.0 and -0.0 tie, so the rows' order would choose the sign. Adding 0.0 drops it.
    return float(np.quantile(values, 0.5, method="lower")) + 0.0


def _centre(values: np.ndarray, median: float) -> float:
    """Returns the median if the values lie so close to it that float32 would blur them."""
    if abs(median) > _HUGE:
        return 0.0
    gaps = np.abs(values[values != median] - median)
    return median if len(gaps) and abs(median) > _FAR * _median(gaps) else 0.0


class _Numbers:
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
        if (is_huge := np.abs(values) > _HUGE).any():
            raise DataError(
                f"Row {is_huge.argmax() + column.first_row} of the column "
                f"{column.name!r} is infinite or beyond 1e37. Correct or empty the cell."
            )
        features = self._features(field, values)
        out[:, : features.shape[1]] = features
        if field.flags_missing:
            out[:, -1] = is_missing
        return sum(column.words(self.kind, field.style).values())


class _Dates(_Numbers):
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


class _Vectors:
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


def _comparable(names: pa.Array, ignores_zeros: bool) -> pa.Array:
    """Returns category names in the spelling in which they are matched."""
    # A saved model may spell a long code as 1.2345678901e+10.
    names = cells.in_full(names)
    return cells.unpadded(names) if ignores_zeros else names


def hashed(texts: pa.Array) -> np.ndarray:
    """Returns one hash a text, uint64[texts]. Saved models rely on it, so it must never change."""
    spellings = texts.cast(pa.large_binary()).to_pylist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spellings), np.uint64, len(texts))


def _hashes(names: pa.Array, ignores_zeros: bool) -> np.ndarray:
    return hashed(_comparable(names, ignores_zeros))


def _commonest(names: pa.Array, counts: np.ndarray, min_count: float) -> dict[str, int]:
    """Returns the values that get a dense feature, with their counts. Ties go by name."""
    frequent = pa.table({"name": names, "count": counts}).filter(
        pc.field("count") >= min_count
    )
    ranked = frequent.sort_by([("count", "descending"), ("name", "ascending")])
    return dict(zip(*ranked[:KEPT_CATEGORIES].to_pydict().values(), strict=True))


class _Categories:
    """One-hot features of the common values. A column of many values is also kept sparse."""

    lost = (
        "hold a value that training never saw, or saw too rarely to give it a feature. "
        "Check that the column is spelt as it was in training."
    )

    def fit(self, name: str, column: Column, usual: str | None) -> Fitted:
        names, places = column.categories()
        if len(names) > MAX_CATEGORIES:
            raise DataError(
                f"The column {column.name!r} has {len(names):,} different texts, and the "
                f"limit is {MAX_CATEGORIES:,}. Leave it out with --ignore or --id."
            )
        counts = np.bincount(places)
        if counts.max() < 2:
            concern = (
                f"The column {column.name!r} is not used: its {len(column):,} cells are "
                "not numbers, dates or times, and no text occurs twice. Write them as "
                "one of those, or name the column under --text, --ignore or --id."
            )
            return Fitted(None, "not used: no text occurs twice", [concern])
        is_current = column.rules > columns.FIRST_RULES
        has_twins = len(pc.unique(cells.unpadded(names))) < len(names)
        min_count = (
            _COMMON * len(column) if is_current and len(names) > KEPT_CATEGORIES else 0
        )
        kept = _commonest(names, counts, max(min_count, 2))
        field = Field(
            name,
            "category",
            categories=sorted(kept),
            rules=column.rules,
            ignores_zeros=is_current and not has_twins,
        )
        if is_current and len(names) > _MANY_VALUES:
            ids, id_places = np.unique(
                _hashes(names, field.ignores_zeros), return_inverse=True
            )
            arrays = {
                "ids": ids,
                "counts": np.bincount(id_places, counts).astype(np.int32),
            }
            field = dataclasses.replace(field, arrays=arrays)
            return Fitted(
                field, f"category of {len(ids):,} values, kept sparse", (), True
            )
        filled = int(counts @ np.asarray(pc.not_equal(names, "")))
        concerns = []
        if lost := filled - sum(count for text, count in kept.items() if text):
            concerns.append(
                f"{share(lost, column.name, len(column))} are not used: only the "
                f"commonest values that occur twice become features, here {len(kept):,} "
                f"of {len(names):,}. Merge rare values if they matter."
            )
        reading = f"category, with features for {len(kept):,} of {len(names):,} values"
        return Fitted(field, reading if lost else "category", concerns, len(names) > 1)

    def width(self, field: Field) -> int:
        return len(field.categories) + bool(field.arrays)

    def summary_width(self, field: Field) -> int:
        return len(field.categories)

    def sparse_width(self, arrays: ngrams.Arrays) -> int:
        return len(arrays["ids"])

    def _find_ids(self, field: Field, column: Column) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows whose value training saw, and the sparse feature of each."""
        assert field.arrays is not None
        ids = field.arrays["ids"]
        names, places = column.categories()
        hashes = _hashes(names, field.ignores_zeros)
        id_places = np.searchsorted(ids, hashes).clip(max=len(ids) - 1)
        rows = np.flatnonzero((ids[id_places] == hashes)[places])
        return rows, id_places[places[rows]]

    def sparse_x(self, field: Field, column: Column) -> sparse.csr_array:
        assert field.arrays is not None
        rows, ids = self._find_ids(field, column)
        shape = len(column), self.sparse_width(field.arrays)
        return sparse.csr_array((np.ones(len(rows), np.float32), (rows, ids)), shape)

    def write(self, field: Field, column: Column, out: np.ndarray) -> int:
        names, places = column.categories()
        categories = pa.array(field.categories, names.type)
        alike = (
            _comparable(texts, field.ignores_zeros) for texts in (names, categories)
        )
        known = pc.coalesce(pc.index_in(names, categories), pc.index_in(*alike))
        places = known.fill_null(-1).to_numpy()[places]
        rows = np.flatnonzero(places >= 0)
        out[rows, places[rows]] = 1
        if field.arrays:
            # Rare values often behave alike. A new one counts as seen once.
            rows, ids = self._find_ids(field, column)
            out[rows, -1] = np.log(field.arrays["counts"][ids])
        return len(places) - len(rows)


class _Text:
    """Free text: sparse TF-IDF of its n-grams, and their strongest directions as dense features."""

    lost = "share no word or part of one with the texts of training."

    def _texts(self, column: Column) -> tuple[pa.Array, np.ndarray]:
        """Returns `Column.categories`, with each character of Chinese or Japanese as a word."""
        texts, places = column.categories()
        if column.rules > columns.SECOND_RULES:
            texts = pc.replace_substring_regex(texts, f"([{_SYLLABIC}])", r" \1 ")
        return texts, places

    def fit(self, name: str, column: Column, usual: str | None) -> Fitted:
        if (arrays := ngrams.fit(self._texts(column)[0])) is None:
            return KINDS["category"].fit(name, column, usual)
        field = Field(name, "text", rules=column.rules, arrays=arrays)
        return Fitted(
            field, f"text, as {ngrams.count_terms(arrays):,} n-grams", (), True
        )

    def width(self, field: Field) -> int:
        assert field.arrays is not None
        return field.arrays["axes"].shape[1]

    def summary_width(self, field: Field) -> int:
        return self.width(field)

    def sparse_width(self, arrays: ngrams.Arrays) -> int:
        return ngrams.count_terms(arrays)

    def sparse_x(self, field: Field, column: Column) -> sparse.csr_array:
        assert field.arrays is not None
        texts, places = self._texts(column)
        return ngrams.tf_idf(field.arrays, texts)[places]

    def write(self, field: Field, column: Column, out: np.ndarray) -> int:
        assert field.arrays is not None
        texts, places = self._texts(column)
        vectors = ngrams.embed(field.arrays, texts)
        out[:] = vectors[places]
        is_lost = ~vectors.any(1) & np.asarray(pc.not_equal(texts, ""))
        return int(is_lost[places].sum())


class Embedded:
    """Free text as the vector that an `Embedder` gives it. Only `fit` needs the embedder."""

    lost = "have no vector."

    def __init__(self, embedder: Embedder | None = None) -> None:
        self._embedder = embedder

    def fit(self, name: str, column: Column, usual: str | None) -> Fitted:
        assert self._embedder is not None
        width = self._embedder.vectors(["a text"]).shape[1]
        field = Field(
            name,
            "embedding",
            rules=column.rules,
            dimensions=width,
            embedder=self._embedder,
        )
        return Fitted(field, f"text, by {self._embedder.description}", (), True)

    def width(self, field: Field) -> int:
        return field.dimensions

    def write(self, field: Field, column: Column, out: np.ndarray) -> int:
        assert field.vectors is not None
        out[:] = field.vectors[column.first_row - 1 :][: len(column)]
        return 0


def kind_of(column: Column) -> str:
    """Returns a column's key in `KINDS`. Text has several words a cell, and few cells alike."""
    kind = column.kind()
    if kind != "category" or column.rules == columns.FIRST_RULES:
        return kind
    texts = column.categories()[0]
    is_varied = len(texts) > min(KEPT_CATEGORIES, len(column) / 2)
    words = 1 + pc.mean(pc.count_substring(texts, " ")).as_py()
    if is_varied and column.rules > columns.SECOND_RULES:
        words += pc.mean(pc.count_substring_regex(texts, _UNSPACED)).as_py() / 2
    return "text" if is_varied and words >= _WORDS_OF_TEXT else kind


SPARSE_KINDS: dict[str, SparseKind] = {"category": _Categories(), "text": _Text()}
KINDS: dict[str, Kind] = {
    "number": _Numbers("number"),
    "time": _Numbers("time"),
    "date": _Dates("date"),
    "vector": _Vectors(),
    "embedding": Embedded(),
    **SPARSE_KINDS,
}
