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
from labeldp_jax.data.tables import fingerprints
from labeldp_jax.handover.manifest import Manifest
from labeldp_jax.runs import ledger_file

Draw = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps the rows that may be labelled, and the rows that each one's group has used, to the
rows that it labelled and their release."""

_UNKNOWN = 0  # In place of a fingerprint that was never taken.


class Drawn(NamedTuple):
    """The release of each row, which rows have one, and how many had it before."""

    release: np.ndarray
    has_label: np.ndarray
    reused: int = 0


class Rows(NamedTuple):
    """Hashes of each row's id, of any group, and of any items that its label refers to.

    Attributes:
      cells: The table without its ids and its labels.
    """

    ids: np.ndarray
    groups: np.ndarray | None
    contents: np.ndarray | None
    cells: pa.Table


def spread(rows: np.ndarray, release: np.ndarray, count: int) -> Drawn:
    """Places the release of `rows` among `count` rows."""
    drawn = Drawn(
        np.zeros((count, *release.shape[1:]), release.dtype), np.zeros(count, bool)
    )
    drawn.release[rows], drawn.has_label[rows] = release, True
    return drawn


def _fingerprints(cells: pa.Table, views: list[list[str]]) -> np.ndarray:
    """Returns uint64[rows, views]."""
    is_present = np.array([fingerprints.has_view(cells, view) for view in views], bool)
    found = np.full((len(cells), len(views)), _UNKNOWN, np.uint64)
    found[:, is_present] = fingerprints.of_rows(
        cells, [*itertools.compress(views, is_present)]
    ).T
    return found


def _have_moved(
    before: np.ndarray, now: np.ndarray, is_old: np.ndarray, places: np.ndarray
) -> bool:
    """Tells whether rows that have left their ids turn up under others.

    Args:
      before: The stored fingerprints, of which `places` are those of the rows `now[is_old]`.
    """
    is_known = (before[places] != _UNKNOWN) & (now[is_old] != _UNKNOWN)
    differences = ((before[places] != now[is_old]) & is_known).sum(1)
    has_stayed = 2 * differences <= is_known.sum(
        1
    )  # A row's cells may change a little.
    left = np.delete(before, places[has_stayed], axis=0)
    arrived = np.delete(now, np.flatnonzero(is_old)[has_stayed], axis=0)
    for view in range(now.shape[1]):
        lists = [own[own != _UNKNOWN] for own in (left[:, view], arrived[:, view])]
        if fingerprints.overlap(*lists) or (view == 0 and fingerprints.covered(*lists)):
            return True
    return False


def _check_ids(
    ledger: ledger_file.LedgerFile,
    before: np.ndarray,
    now: np.ndarray,
    is_old: np.ndarray,
    places: np.ndarray,
) -> None:
    can_compare = ((before != _UNKNOWN).any(0) & (now != _UNKNOWN).any(0)).any()
    if _have_moved(before, now, is_old, places):
        ledger.allowed.refuse(
            "new-ids",
            "Rows that were released before have other ids now, as happens to row numbers. They "
            "would be randomized again, or get another row's label. Give ids that stay with "
            "their rows.",
        )
    elif len(before) and not is_old.any() and not can_compare:
        ledger.allowed.refuse(
            "new-ids",
            "No id is among those released before, and nothing shows that the rows are new. "
            "Export them together with the earlier rows, under the earlier ids.",
        )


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
    ids, groups, contents, cells = known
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
        views = entry.setdefault("views", fingerprints.views(cells.column_names))
        hashes = _fingerprints(cells, views)
        blank = np.full((len(before["ids"]), len(views)), _UNKNOWN, np.uint64)
        before["fingerprints"] = before.get("fingerprints", blank).copy()
        _check_ids(ledger, before["fingerprints"], hashes, is_old, places)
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
