"""Bottom-k samples of row hashes, by which the history recognises labels that it has seen.

A sample keeps the smallest hashes, so two overlapping tables keep the same shared rows. The
last byte of each hash stands for the row's label. A view is the list of columns that are hashed.
"""

import json
import zlib
from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa

from labeldp_jax import array_ops
from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.data.label_readers import (
    LabelReader,
    NumberReader,
    PairReader,
)
from labeldp_jax.data.tables import files, fingerprints, pair_columns

_MAX_HASHES = 4096
_FIRST_LABELS = 64, 256, 1024
# In bytes of compressed labels. Fewer may be a pattern, such as a sorted file.
_MIN_ENTROPY = 24


def _label_bytes(labels: np.ndarray, space: LabelReader | None) -> np.ndarray:
    """Returns uint8[rows] of the labels' values, whatever the order of classes or the range."""
    if labels.ndim > 1:
        hashes = row_hashes(labels)
    elif isinstance(space, NumberReader):
        hashes = fingerprints.of_cells(pa.chunked_array([space.unscaled(labels)]))
    elif space is not None and space.spellings is not None:
        hashes = fingerprints.of_cells(pa.chunked_array([space.spellings]))[labels]
    else:
        hashes = labels.astype(np.uint64)
    return fingerprints.mixed(hashes).astype(np.uint8)


def _prefix_digests(labels: np.ndarray) -> list[str]:
    """Returns digests of the first labels, which no change to the features or spellings affects."""
    digests = []
    for count in sorted({min(count, len(labels)) for count in _FIRST_LABELS}):
        _, firsts, places = np.unique(
            labels[:count], return_index=True, return_inverse=True
        )
        codes = np.argsort(np.argsort(firsts))[places].astype(np.uint8)
        is_pattern = (
            len(zlib.compress(codes.tobytes())) < _MIN_ENTROPY + len(firsts) * 2
        )
        if not is_pattern:
            digests.append(array_ops.digest(codes))
    return digests


def _as_table(features: object, rows: int, space: LabelReader | None) -> pa.Table:
    """Returns a table whose cells tell the rows apart. An array's rows become one column."""
    if not isinstance(features, pa.Table):
        if (
            isinstance(features, np.ndarray | array_ops.Rows)
            and not features.dtype.hasobject
        ):
            return pa.table({"row": row_hashes(cast(np.ndarray, features)) >> 16})
        return pa.table({"": pa.nulls(rows)})
    if isinstance(space, PairReader) and (pair := space.pairing.columns):
        items = pair_columns.contents(features, pair) >> 16
        others = features.drop_columns(
            [files.find(features.column_names, n) for n in pair]
        )
        return others.append_column("items", pa.array(items[:, 0] ^ items[:, 1]))
    return features


def _agree(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether the rows that two lists of hashes share have the same labels in both."""
    _, first, second = np.intersect1d(before >> 8, now >> 8, return_indices=True)
    first, second = before[first] & 0xFF, now[second] & 0xFF
    shares = [
        np.bincount(labels.astype(int), minlength=256) / len(labels)
        for labels in (first, second)
    ]
    return bool(np.mean(first != second) <= (1 - shares[0] @ shares[1]) / 3)


class LabelledRows:
    """The hashes of the labelled rows, under each view.

    Attributes:
      digest: Identifies exactly these rows and labels, in this order.
    """

    def __init__(
        self,
        features: object,
        labels: np.ndarray,
        space: LabelReader | None,
        label: str | None,
    ) -> None:
        self._table = table = _as_table(features, len(labels), space)
        self._has_label = labels >= 0 if labels.ndim == 1 else slice(None)
        self._label_bytes = _label_bytes(labels[self._has_label], space)
        self._hashes: dict[fingerprints.View, np.ndarray] = {}
        names = sorted(
            name for name in map(files.key, table.column_names) if name != label
        )
        self._views = fingerprints.views(names) or [()]
        self._add(self._views)
        whole = self._hashes[self._views[0]]
        self._header = {
            "views": self._views,
            "rows": array_ops.digest(whole >> 8),
            "beginnings": _prefix_digests(self._label_bytes),
        }
        self.digest = array_ops.digest(whole, labels)[:32]

    def _add(self, views: Sequence[fingerprints.View]) -> None:
        """Computes the hashes under those views that are new, and whose columns are there."""
        new = [
            v
            for v in views
            if v not in self._hashes and fingerprints.has_view(self._table, v)
        ]
        for view, hashes in zip(
            new, fingerprints.of_rows(self._table, new), strict=True
        ):
            hashes &= ~np.uint64(0xFF)
            self._hashes[view] = hashes[self._has_label] | self._label_bytes

    def sample(self) -> dict[str, np.ndarray]:
        """Returns the arrays that are stored to recognise these rows."""
        sample: dict[str, np.ndarray] = {}
        for place, view in enumerate(self._views):
            distinct, counts = np.unique(self._hashes[view], return_counts=True)
            sample[f"marks/{place}"] = distinct[:_MAX_HASHES].copy()
            sample[f"counts/{place}"] = counts[:_MAX_HASHES].copy()
        return sample | {
            "about": np.frombuffer(json.dumps(self._header).encode(), np.uint8)
        }

    def compared(self, sample: dict[str, np.ndarray]) -> tuple[bool, bool]:
        """Tells whether a stored sample is of some of these rows, and whether of these labels."""
        header = json.loads(sample["about"].tobytes())
        if {*header["beginnings"]} & {*self._header["beginnings"]}:
            return True, True
        views = [*map(tuple, header["views"])]
        self._add(views)
        for place, view in enumerate(views):
            if view not in self._hashes:
                continue
            before, now = sample[f"marks/{place}"], self._hashes[view]
            if len(before) == _MAX_HASHES:
                now = now[now <= before[-1]]
            before = before.repeat(sample[f"counts/{place}"])
            is_whole = place == 0
            # Unrelated tables may share a part, such as ids from 1 up, but not with its labels.
            if fingerprints.overlap(before >> 8, now >> 8):
                if (agree := _agree(before, now)) or is_whole:
                    return True, agree
            elif is_whole and (
                fingerprints.covered(before, now) or fingerprints.is_part(before, now)
            ):
                return True, True
        return header["rows"] == self._header["rows"], False
