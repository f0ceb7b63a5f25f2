"""Keeps, beside the ledger, the noisy labels that earlier exports gave to rows with an id.

Each id is randomized once, so all the exports together cost what one does. That holds only
while an id stays with its row, so fingerprints of the rows are kept too.
"""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import errors, storage
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.run import ledger_file
from labeldp_jax.data.tables import cells, fingerprints

Draw = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps the rows that may be labelled, and the rows that each one's group has used, to the
rows that it labelled and their release."""

_UNKNOWN = 0  # In place of a fingerprint that was never taken.
_MAX_CHANGED = (
    0.25  # The share of numbered rows whose cells may change for the most part.
)


class Drawn(NamedTuple):
    """The release of each row, which rows have one, and how many had it before."""

    release: np.ndarray
    has_label: np.ndarray
    reused: int = 0


class Rows(NamedTuple):
    """Hashes of each row's id, of any group, and of any items that its label refers to.

    Attributes:
      table: The table without its ids and its labels.
      are_numbered: Whether the ids are consecutive numbers, as row numbers are.
      are_known: Whether the history has seen some of these labels handed over.
    """

    ids: np.ndarray
    groups: np.ndarray | None
    contents: np.ndarray | None
    table: pa.Table
    are_numbered: bool
    are_known: bool = False


def spread(rows: np.ndarray, release: np.ndarray, count: int) -> Drawn:
    """Places the release of `rows` among `count` rows."""
    drawn = Drawn(
        np.zeros((count, *release.shape[1:]), release.dtype), np.zeros(count, bool)
    )
    drawn.release[rows], drawn.has_label[rows] = release, True
    return drawn


def _fingerprints(table: pa.Table, views: list[list[str]]) -> np.ndarray:
    """Returns uint64[rows, views]."""
    is_present = np.array([fingerprints.has_view(table, view) for view in views], bool)
    found = np.full((len(table), len(views)), _UNKNOWN, np.uint64)
    found[:, is_present] = fingerprints.of_rows(
        table, [*itertools.compress(views, is_present)]
    ).T
    return found


def are_consecutive(ids: pa.ChunkedArray) -> bool:
    """Tells whether ids that all differ are numbers without a gap."""
    numbers = cells.numbers(cells.tidy(ids.combine_chunks()), ".")
    return bool(np.ptp(numbers) == len(numbers) - 1)


def _have_stayed(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Tells which rows kept at least half their fingerprints. A row's cells may change a little."""
    is_known = (before != _UNKNOWN) & (now != _UNKNOWN)
    return 2 * ((before != now) & is_known).sum(1) <= is_known.sum(1)


def _have_moved(left: np.ndarray, arrived: np.ndarray) -> bool:
    """Tells whether the rows that have left their ids are those that turn up under others."""
    for view in range(left.shape[1]):
        lists = [own[own != _UNKNOWN] for own in (left[:, view], arrived[:, view])]
        if fingerprints.overlap(*lists) or (view == 0 and fingerprints.covered(*lists)):
            return True
    return False


def _can_compare(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether some view is known for both, and tells most of the stored rows apart."""
    return any(
        (theirs != _UNKNOWN).any() and 2 * len(np.unique(ours)) > len(ours)
        for ours, theirs in zip(before.T, now.T, strict=True)
    )


def _doubt(
    rows: Rows,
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
    if rows.are_numbered and np.sum(~has_stayed) > _MAX_CHANGED * len(has_stayed):
        return "The ids look like row numbers, and many of their rows are not what they were."
    if not is_old.any() and (rows.are_known or not _can_compare(before, now)):
        return "No id is among those released before, and nothing shows that the rows are new."
    return None


def extend(
    ledger: ledger_file.LedgerFile,
    name: str,
    export: str,
    about: dict[str, Any],
    manifest: Manifest,
    known: Rows,
    draw: Draw,
) -> Drawn:
    """Reuses what the ids have, draws for the rest, and stores that before it is used.

    Args:
      name: That of the series.
      export: The name of this export, by which the history knows that the ledger has counted it.
    """
    path = ledger.path.with_name(
        f"{ledger.path.name}.{hashlib.sha256(name.encode()).hexdigest()[:8]}.safetensors"
    )
    ids, groups, contents, table, *_ = known
    owners = np.zeros_like(ids) if groups is None else groups
    with ledger.locked():
        book = ledger.priced(name, manifest.guarantee, about)
        entry = book["releases"][name]
        stored = (
            storage.read_arrays(path) if "rows" in entry and path.exists() else None
        )
        if (0 if stored is None else len(stored["ids"])) < entry.get("rows", 0):
            raise errors.StorageError(
                f"{path} is missing or older than its ledger, so rows would be "
                "released twice. Restore it."
            )

        before = stored or {"ids": ids[:0], "groups": ids[:0]}
        places = np.searchsorted(before["ids"], ids).clip(max=len(before["ids"]) - 1)
        is_old = (
            before["ids"][places] == ids
            if len(before["ids"])
            else np.zeros(len(ids), bool)
        )
        places = places[is_old]
        if (before["groups"][places] != owners[is_old]).any():
            raise errors.DataError(
                "A row that was released has moved to another group, which would pass the cap."
            )
        was = before["contents"][places] if "contents" in before else None
        if contents is not None and was is not None and (was != contents[is_old]).any():
            raise errors.DataError(
                "The items of a pair that was released have changed, so its noisy preference "
                "no longer applies. Restore them, or leave that row out."
            )
        views = entry.setdefault("views", fingerprints.views(table.column_names))
        hashes = _fingerprints(table, views)
        blank = np.full((len(before["ids"]), len(views)), _UNKNOWN, np.uint64)
        before["fingerprints"] = before.get("fingerprints", blank).copy()
        if doubt := _doubt(known, before["fingerprints"], hashes, is_old, places):
            ledger.allowed.refuse(
                "new-ids",
                f"{doubt} A row could be randomized again, or get another's label. Give ids that "
                "stay with their rows, and export new rows together with the earlier ones.",
            )
        before["fingerprints"][places] = hashes[is_old]
        ledger.write(book)

        taken = np.sort(before["groups"])
        rows, release = draw(
            ~is_old,
            np.searchsorted(taken, owners, "right") - np.searchsorted(taken, owners),
        )
        added = {
            "ids": ids[rows],
            "groups": owners[rows],
            "fingerprints": hashes[rows],
            "release": release,
        }
        if contents is not None:
            added["contents"] = contents[rows]
        joined = {
            key: np.concatenate([before.get(key, new[:0]), new])
            for key, new in added.items()
        }
        order = np.argsort(joined["ids"])
        storage.write_arrays(
            path, {key: array[order] for key, array in joined.items()}, private=True
        )
        entry["rows"] = len(order)
        entry["exports"] = sorted({*entry.get("exports", ()), export})
        ledger.write(book)

    drawn = spread(
        np.r_[np.flatnonzero(is_old), rows],
        np.concatenate([joined["release"][places], release]),
        len(ids),
    )
    return drawn._replace(reused=len(places))
