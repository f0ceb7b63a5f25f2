"""The encoders of columns of categories, ids and free text."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from labeldp_jax._exports import Deferred
from labeldp_jax.data.tables import cells, columns, ngrams
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.data.tables.fields import Field, Fitted, share
from labeldp_jax.errors import DataError
from labeldp_jax.pretrained.items import Embedder

if TYPE_CHECKING:
    from scipy import sparse
else:
    sparse = Deferred("scipy.sparse")


MAX_CATEGORIES = 10_000_000
_KEPT_CATEGORIES = 200
# A column with more is also kept sparse, and says how common a value is.
_MANY_VALUES = 50
# The share of rows from which one of very many values has a dense feature.
_COMMON = 1 / 500
_WORDS_OF_TEXT = 3
# Scripts without spaces. A word has about two characters, and in the first three each
# character has a meaning or a sound of its own.
_SYLLABIC = r"\p{Han}\p{Hiragana}\p{Katakana}"
_UNSPACED = rf"[{_SYLLABIC}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}]"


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
    return dict(zip(*ranked[:_KEPT_CATEGORIES].to_pydict().values(), strict=True))


class Categories:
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
            _COMMON * len(column) if is_current and len(names) > _KEPT_CATEGORIES else 0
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


class Text:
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
            return Categories().fit(name, column, usual)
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
    """Returns a column's kind. Text has several words a cell, and few cells alike."""
    kind = column.kind()
    if kind != "category" or column.rules == columns.FIRST_RULES:
        return kind
    texts = column.categories()[0]
    is_varied = len(texts) > min(_KEPT_CATEGORIES, len(column) / 2)
    words = 1 + pc.mean(pc.count_substring(texts, " ")).as_py()
    if is_varied and column.rules > columns.SECOND_RULES:
        words += pc.mean(pc.count_substring_regex(texts, _UNSPACED)).as_py() / 2
    return "text" if is_varied and words >= _WORDS_OF_TEXT else kind
