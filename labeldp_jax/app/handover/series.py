"""Permanent randomized response: the noisy labels that earlier exports gave to rows with an id.

A series is all the exports of one growing table. Each id is randomized once, so together they
cost what one does. That holds only while an id stays with its row, so the file beside the ledger
keeps fingerprints of the rows too.
"""

import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import errors, storage
from labeldp_jax.app.run.private_run import PaidRun, PrivateRun
from labeldp_jax.base import Arrays, Json
from labeldp_jax.data.tables import cells, fingerprints

Draw = Callable[[PaidRun, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Gets bool[rows] of the rows that may be labelled, and int[rows] of the labels that each one's
group has had already. It returns the places of the rows that it labelled, and their release."""

_UNKNOWN = 0  # In place of a fingerprint that was never taken.
# The share of numbered rows whose cells may change for the most part.
_MAX_CHANGED = 0.25


class NoisyLabels(NamedTuple):
    """The release of each row of a table.

    Attributes:
      release: [rows, ...], with zeros in the rows without a label.
      has_label: bool[rows].
      reused: How many rows had their label from an earlier export.
    """

    release: np.ndarray
    has_label: np.ndarray
    reused: int = 0

    @classmethod
    def at(cls, rows: np.ndarray, release: np.ndarray, count: int) -> "NoisyLabels":
        """Places the release of `rows` among `count` rows."""
        spread = np.zeros((count, *release.shape[1:]), release.dtype)
        spread[rows] = release
        has_label = np.zeros(count, bool)
        has_label[rows] = True
        return cls(spread, has_label)


class Series(NamedTuple):
    """A series, and the rows of its present export.

    Attributes:
      name: The name of its charge in the ledger.
      ids: uint64[rows] of hashes.
      groups: uint64[rows] of hashes, if there are groups.
      contents: Hashes of the items that each label refers to, if there are any.
      table: The table without its ids and its labels.
      are_numbered: Whether the ids are consecutive numbers, as row numbers are.
      are_known: Whether the history has seen some of these labels handed over.
    """

    name: str
    ids: np.ndarray
    groups: np.ndarray | None
    contents: np.ndarray | None
    table: pa.Table
    are_numbered: bool
    are_known: bool = False


def are_consecutive(ids: pa.ChunkedArray) -> bool:
    """Tells whether ids that all differ are numbers without a gap."""
    numbers = cells.numbers(cells.tidy(ids.combine_chunks()), ".")
    return bool(np.ptp(numbers) == len(numbers) - 1)


def _fingerprints(table: pa.Table, views: list[list[str]]) -> np.ndarray:
    """Returns uint64[rows, views] of hashes. A view is a list of columns."""
    is_present = np.array([fingerprints.has_view(table, view) for view in views], bool)
    hashes = np.full((len(table), len(views)), _UNKNOWN, np.uint64)
    hashes[:, is_present] = fingerprints.of_rows(
        table, [*itertools.compress(views, is_present)]
    ).T
    return hashes


def _have_stayed(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Tells which rows kept at least half their fingerprints. A row's cells may change a little."""
    is_known = (before != _UNKNOWN) & (now != _UNKNOWN)
    return 2 * ((before != now) & is_known).sum(1) <= is_known.sum(1)


def _have_moved(left: np.ndarray, arrived: np.ndarray) -> bool:
    """Tells whether the rows that have left their ids are those that turn up under others."""
    for view in range(left.shape[1]):
        known = [h[h != _UNKNOWN] for h in (left[:, view], arrived[:, view])]
        if fingerprints.overlap(*known) or (view == 0 and fingerprints.covered(*known)):
            return True
    return False


def _can_compare(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether some view is known for both, and tells most of the stored rows apart."""
    return any(
        (present != _UNKNOWN).any() and 2 * len(np.unique(stored)) > len(stored)
        for stored, present in zip(before.T, now.T, strict=True)
    )


def _doubt(
    series: Series,
    before: np.ndarray,
    now: np.ndarray,
    is_old: np.ndarray,
    places: np.ndarray,
) -> str | None:
    """Returns why the ids cannot be trusted to have stayed with their rows, if they cannot.

    Args:
      before: The stored fingerprints, of which `places` are those of the rows `now[is_old]`.
    """
    if not len(before):
        return None
    has_stayed = _have_stayed(before[places], now[is_old])
    left = np.delete(before, places[has_stayed], axis=0)
    arrived = np.delete(now, np.flatnonzero(is_old)[has_stayed], axis=0)
    if _have_moved(left, arrived):
        return "Rows that were released before have other ids now, as happens to row numbers."
    if series.are_numbered and np.sum(~has_stayed) > _MAX_CHANGED * len(has_stayed):
        return "The ids look like row numbers, and many of their rows are not what they were."
    if not is_old.any() and (series.are_known or not _can_compare(before, now)):
        return "No id is among those released before, and nothing shows that the rows are new."
    return None


def _read(path: Path, entry: Json) -> Arrays:
    """Returns the stored rows of the series with this ledger `entry`, sorted by id."""
    stored = {"ids": np.zeros(0, np.uint64), "groups": np.zeros(0, np.uint64)}
    if "rows" in entry and path.exists():
        stored = storage.read_arrays(path)
    if len(stored["ids"]) < entry.get("rows", 0):
        raise errors.StorageError(
            f"{path} is missing or older than its ledger, so rows would be "
            "released twice. Restore it."
        )
    return stored


def _match(stored_ids: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns bool[rows] of the ids that are stored, and their places in `stored_ids`."""
    if not len(stored_ids):
        return np.zeros(len(ids), bool), np.zeros(0, int)
    places = np.searchsorted(stored_ids, ids).clip(max=len(stored_ids) - 1)
    is_old = stored_ids[places] == ids
    return is_old, places[is_old]


def _check_unchanged(
    series: Series,
    owners: np.ndarray,
    stored: Arrays,
    is_old: np.ndarray,
    places: np.ndarray,
) -> None:
    """Raises if a row that was released has another group or other items now."""
    if (stored["groups"][places] != owners[is_old]).any():
        raise errors.DataError(
            "A row that was released has moved to another group, which would pass the cap."
        )
    if series.contents is None or "contents" not in stored:
        return
    if (stored["contents"][places] != series.contents[is_old]).any():
        raise errors.DataError(
            "The items of a pair that was released have changed, so its noisy preference "
            "no longer applies. Restore them, or leave that row out."
        )


def _append(path: Path, stored: Arrays, added: Arrays) -> int:
    """Writes the stored rows and the added ones, sorted by id. Returns their number."""
    joined = {
        name: np.concatenate([stored.get(name, new[:0]), new])
        for name, new in added.items()
    }
    order = np.argsort(joined["ids"])
    in_order = {name: array[order] for name, array in joined.items()}
    storage.write_arrays(path, in_order, private=True)
    return len(order)


def extend(run: PrivateRun, series: Series, export: str, draw: Draw) -> NoisyLabels:
    """Reuses what the ids have, draws for the rest, and stores that before it is used.

    Hold `run.locked`.

    Args:
      export: The name of this export, by which the history knows that the ledger has counted it.
    """
    ledger_file, name, ids = run.ledger_file, series.name, series.ids
    assert ledger_file is not None
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    path = ledger_file.path.with_name(f"{ledger_file.path.name}.{digest}.safetensors")
    entry = ledger_file.priced(name, run.guarantee, run.ledger_fields)["releases"][name]
    stored = _read(path, entry)
    is_old, places = _match(stored["ids"], ids)
    owners = np.zeros_like(ids) if series.groups is None else series.groups
    _check_unchanged(series, owners, stored, is_old, places)

    views = entry.get("views", fingerprints.views(series.table.column_names))
    hashes = _fingerprints(series.table, views)
    unknown = np.full((len(stored["ids"]), len(views)), _UNKNOWN, np.uint64)
    stored["fingerprints"] = stored.get("fingerprints", unknown).copy()
    if doubt := _doubt(series, stored["fingerprints"], hashes, is_old, places):
        ledger_file.allowed.refuse(
            "new-ids",
            f"{doubt} A row could be randomized again, or get another's label. Give ids that "
            "stay with their rows, and export new rows together with the earlier ones.",
        )
    stored["fingerprints"][places] = hashes[is_old]

    paid = run.pay_for_export(name)
    ledger_file.amend(name, views=views)
    groups = np.sort(stored["groups"])
    used = np.searchsorted(groups, owners, "right") - np.searchsorted(groups, owners)
    rows, release = draw(paid, ~is_old, used)
    added = {
        "ids": ids[rows],
        "groups": owners[rows],
        "fingerprints": hashes[rows],
        "release": release,
    }
    if series.contents is not None:
        added["contents"] = series.contents[rows]
    count = _append(path, stored, added)
    exports = sorted({*entry.get("exports", ()), export})
    ledger_file.amend(name, rows=count, exports=exports)

    reused = stored.get("release", release)[places]
    noisy = NoisyLabels.at(
        np.r_[np.flatnonzero(is_old), rows], np.concatenate([reused, release]), len(ids)
    )
    return noisy._replace(reused=len(places))
