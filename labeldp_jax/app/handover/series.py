"""Permanent randomized response: the noisy labels that earlier exports gave to rows with an id.

A series is all the exports of one growing table. Each id is randomized once, so together they
cost what one does. That holds only while an id stays with its row, so the file beside the ledger
keeps fingerprints of the rows too.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labeldp_jax import errors, storage
from labeldp_jax.app.run.ids import UNKNOWN, Ids, match
from labeldp_jax.app.run.private_run import PaidRun, PrivateRun
from labeldp_jax.base import Arrays, Json

Draw = Callable[[PaidRun, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Gets bool[rows] of the rows that may be labelled, and int[rows] of the labels that each one's
group has had already. It returns the places of the rows that it labelled, and their release."""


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
      ids: Those of the rows.
      contents: Hashes of the items that each label refers to, if there are any.
      are_known: Whether the history has seen some of these labels handed over.
    """

    name: str
    ids: Ids
    contents: np.ndarray | None
    are_known: bool = False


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
    ledger_file, name, ids = run.ledger_file, series.name, series.ids.hashes
    assert ledger_file is not None
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    path = ledger_file.path.with_name(f"{ledger_file.path.name}.{digest}.safetensors")
    entry = ledger_file.priced(name, run.guarantee, run.ledger_fields, run.ids)[
        "releases"
    ][name]
    stored = _read(path, entry)
    is_old, places = match(stored["ids"], ids)
    owners = series.ids.owners
    _check_unchanged(series, owners, stored, is_old, places)

    views = entry.get("views", series.ids.views)
    hashes = series.ids.fingerprints(views)
    unknown = np.full((len(stored["ids"]), len(views)), UNKNOWN, np.uint64)
    stored["fingerprints"] = stored.get("fingerprints", unknown).copy()
    before = stored["ids"], stored["fingerprints"]
    if doubt := series.ids.doubt(*before, views, are_known=series.are_known):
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
