"""Keeps, beside the ledger, the noisy labels that earlier exports gave to rows with an id.

Each id is randomized once, so all the exports together cost what one does.
"""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax import errors, storage
from labeldp_jax.handover.manifest import Manifest
from labeldp_jax.runs import ledger_file

Draw = Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray]]
"""Maps the rows that may be labelled, and the rows that each one's group has used, to the
rows that it labelled and their release."""


class Drawn(NamedTuple):
    """The release of each row, which rows have one, and how many had it before."""

    release: np.ndarray
    has_label: np.ndarray
    reused: int = 0


class Rows(NamedTuple):
    """Hashes of each row's id, of any group, and of any items that its label refers to."""

    ids: np.ndarray
    groups: np.ndarray | None
    contents: np.ndarray | None


def spread(rows: np.ndarray, release: np.ndarray, count: int) -> Drawn:
    """Places the release of `rows` among `count` rows."""
    drawn = Drawn(
        np.zeros((count, *release.shape[1:]), release.dtype), np.zeros(count, bool)
    )
    drawn.release[rows], drawn.has_label[rows] = release, True
    return drawn


def extend(
    ledger: ledger_file.LedgerFile,
    name: str,
    about: dict[str, Any],
    manifest: Manifest,
    known: Rows,
    draw: Draw,
) -> tuple[Drawn, str]:
    """Reuses what the ids have, draws for the rest, and stores that before it is used."""
    path = ledger.path.with_name(
        f"{ledger.path.name}.{hashlib.sha256(name.encode()).hexdigest()[:8]}.safetensors"
    )
    ids, groups, contents = known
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
        ledger.write(book)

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
        if len(before["ids"]) and not is_old.any():
            warnings.warn(
                "No id is among those released before, so every row counts as new. If the ids "
                "have changed, this spends epsilon again and the ledger cannot see it.",
                errors.PrivacyWarning,
                stacklevel=3,
            )
        taken = np.sort(before["groups"])
        rows, release = draw(
            ~is_old,
            np.searchsorted(taken, owners, "right") - np.searchsorted(taken, owners),
        )
        added = {"ids": ids[rows], "groups": owners[rows], "release": release}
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
        ledger.write(book)

    drawn = spread(
        np.r_[np.flatnonzero(is_old), rows],
        np.concatenate([joined["release"][places], release]),
        len(ids),
    )
    return drawn._replace(reused=len(places)), ledger_file.balance(book)
