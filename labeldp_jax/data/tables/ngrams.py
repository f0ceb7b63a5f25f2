"""TF-IDF of word and character n-grams, and latent semantic analysis of it.

An n-gram is known by its hash, so a saved model holds none of the text itself. Saved models
rely on how it is computed, so that must never change.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax._exports import Deferred

if TYPE_CHECKING:
    from scipy import sparse
else:
    sparse = Deferred("scipy.sparse")


_BUCKETS = 2**22
_MAX_TERMS = 150_000  # Of each of the two kinds.
_MAX_FITTED_TEXTS = 50_000
_MAX_CHARACTERS = 30_000_000  # In a column; a longer one gets no character n-grams.
_CHARACTERS_PER_BATCH = 4_000_000
_EMBEDDED_TERMS = 12_000
_EMBEDDED_TEXTS = 20_000
_AXES = 100
_LENGTH = 3.0  # Of a row, against 1 for an id: a text says more.

Arrays = Mapping[str, np.ndarray]


def _hashed(texts: Sequence[str], **kind: object) -> sparse.csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        n_features=_BUCKETS, alternate_sign=False, norm=None, dtype=np.float32, **kind
    )
    return sparse.csr_array(vectorizer.transform([*texts, ""]))[:-1]


def _words(texts: pa.Array) -> sparse.csr_array:
    """Counts words and pairs of words."""
    return _hashed(texts.to_pylist(), ngram_range=(1, 2), token_pattern=r"\w+")


def _characters(texts: pa.Array) -> sparse.csr_array:
    """Counts runs of 2 to 4 characters within words, hashing each distinct word once."""
    lists = pc.utf8_split_whitespace(texts)
    words = pc.dictionary_encode(pc.list_flatten(lists))
    places = pc.list_parent_indices(lists).to_numpy(), words.indices.to_numpy()
    shape = len(texts), len(words.dictionary)
    uses = sparse.csr_array((np.ones(len(words), np.float32), places), shape)
    distinct = words.dictionary.to_pylist()
    runs = _hashed(distinct, analyzer="char_wb", ngram_range=(2, 4))
    # A product takes time for each of its columns, so it gets only the buckets in use.
    buckets, columns = np.unique(runs.indices, return_inverse=True)
    shape = len(distinct), len(buckets)
    counts = uses @ sparse.csr_array((runs.data, columns, runs.indptr), shape)
    spread = counts.data, buckets[counts.indices], counts.indptr
    return sparse.csr_array(spread, (len(texts), _BUCKETS))


_COUNTERS = {"words": _words, "characters": _characters}


def _batches(texts: pa.Array) -> Iterator[pa.Array]:
    batch = np.cumsum(pc.utf8_length(texts).to_numpy() + 1) // _CHARACTERS_PER_BATCH
    starts = np.unique(batch, return_index=True)[1]
    for start, end in zip(starts, [*starts[1:], len(texts)], strict=True):
        yield texts[start:end]


def _commonest(frequencies: np.ndarray, count: int) -> np.ndarray:
    """Returns the sorted indices of the `count` largest frequencies."""
    return np.sort(np.argsort(-frequencies, stable=True)[:count])


def _weighted(
    counts: sparse.csr_array, buckets: np.ndarray, idf: np.ndarray
) -> sparse.csr_array:
    """Returns the counts in `buckets` as sublinear TF-IDF, in rows of length 1."""
    known = counts[:, buckets].sorted_indices()
    known.data = (1 + np.log(known.data)) * idf[known.indices]
    lengths = np.sqrt(known.power(2).sum(1))
    known.data /= np.repeat(lengths, np.diff(known.indptr))
    return known


def count_terms(arrays: Arrays) -> int:
    """Returns the number of terms, which are the n-grams that have a feature."""
    return sum(len(arrays[kind]) for kind in _COUNTERS)


def tf_idf(arrays: Arrays, texts: pa.Array) -> sparse.csr_array:
    """Returns the TF-IDF matrix, float32[texts, terms]. Each row depends on its own text alone."""
    kinds = [kind for kind in _COUNTERS if len(arrays[kind])]
    rows = [
        sparse.hstack(
            [
                _weighted(_COUNTERS[k](batch), arrays[k], arrays[f"{k}-idf"])
                for k in kinds
            ],
            format="csr",
        )
        for batch in _batches(texts)
    ]
    return sparse.vstack(rows, format="csr") * np.float32(_LENGTH / len(kinds) ** 0.5)


def embed(arrays: Arrays, texts: pa.Array) -> np.ndarray:
    """Returns float32[texts, axes] by latent semantic analysis, in rows of length 1 or 0."""
    axes = arrays["axes"].astype(np.float32)
    parts = [
        tf_idf(arrays, batch)[:, arrays["embedded"]] @ axes for batch in _batches(texts)
    ]
    vectors = np.concatenate(parts)
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def _spaced(texts: pa.Array, count: int) -> pa.Array:
    """Returns at most `count` of the texts, evenly spaced."""
    return texts.take(
        np.linspace(0, len(texts) - 1, min(len(texts), count)).astype(int)
    )


def fit(distinct: pa.Array) -> dict[str, np.ndarray] | None:
    """Returns the vocabulary, IDF and axes of texts in any order; None if none share an n-gram."""
    from sklearn.utils.extmath import randomized_svd

    is_short = pc.sum(pc.utf8_length(distinct)).as_py() <= _MAX_CHARACTERS
    texts = _spaced(distinct.sort(), _MAX_FITTED_TEXTS)
    arrays = {}
    for kind, count in _COUNTERS.items():
        frequencies = np.zeros(_BUCKETS, np.int32)
        for batch in _batches(texts) if kind == "words" or is_short else ():
            frequencies += np.bincount(count(batch).indices, minlength=_BUCKETS)
        shared = np.flatnonzero(frequencies > 1)
        buckets = shared[_commonest(frequencies[shared], _MAX_TERMS)]
        arrays[kind] = buckets.astype(np.int32)
        idf = 1 + np.log((1 + len(texts)) / (1 + frequencies[buckets]))
        arrays[f"{kind}-idf"] = idf.astype(np.float32)
    if not count_terms(arrays):
        return None
    matrix = tf_idf(arrays, _spaced(texts, _EMBEDDED_TEXTS))
    embedded = _commonest(matrix.power(2).sum(0), _EMBEDDED_TERMS)
    axes = randomized_svd(matrix[:, embedded], _AXES, n_iter=2, random_state=0)[2]
    return arrays | {
        "embedded": embedded.astype(np.int32),
        "axes": np.ascontiguousarray(axes.T, np.float16),
    }
