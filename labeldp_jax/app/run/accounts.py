"""Individual accounting: a ledger charges each row or person for the releases that they were in.

The guarantee is that of whoever has paid most. Which rows a release has is public, so the sum
holds for each of them even if later releases are chosen after seeing earlier ones (Feldman and
Zrnic, 2021). A release whose rows are not known for sure counts for everyone.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from labeldp_jax import storage
from labeldp_jax.app.run.ids import Ids, match
from labeldp_jax.base import Arrays, Json

OF_PEOPLE = ("user-labels", "user")
"""The units of a ledger that charges persons."""


def path_of(ledger: Path, name: str) -> Path:
    """Returns where the rows of the release `name` are kept."""
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return ledger.with_name(f"{ledger.name}.ids") / f"{digest}.safetensors"


def stored(ledger: Path, releases: Mapping[str, Json]) -> dict[str, Arrays]:
    """Returns the rows of each release that has them, sorted by id.

    A file that is missing, or older than the ledger, leaves its release to count for everyone.
    """
    found = {}
    for name, entry in releases.items():
        if "ids" in entry and (path := path_of(ledger, name)).exists():
            rows = storage.read_arrays(path)
            if len(rows["ids"]) >= max(entry["ids"]["rows"], entry.get("rows", 0)):
                found[name] = rows
    return found


def with_fingerprints(releases: Mapping[str, Json]) -> list[str]:
    """Returns the releases, in order, in which fingerprints had a say in who pays."""
    return [name for name, entry in releases.items() if entry.get("has_fingerprints")]


def _are_trusted(ids: Ids, entry: Json, rows: Arrays) -> bool:
    """Tells whether a row that is in both `ids` and an earlier release is known to be."""
    if entry["ids"]["column"] != ids.column:
        return True  # Releases by different columns are added up anyway.
    ids = ids.among or ids
    is_old, places = match(rows["ids"], ids.hashes)
    has_groups = "groups" in rows and ids.groups is not None
    if has_groups and (rows["groups"][places] != ids.owners[is_old]).any():
        return False
    # Whoever holds only ids and labels has nothing else to know a row by.
    return ids.table is None or not ids.doubt(
        rows["ids"], rows["fingerprints"], entry["ids"]["views"]
    )


def enter(contents: Json, rows_of: dict[str, Arrays], name: str, ids: Ids) -> None:
    """Adds `ids` to the release `name`, in its entry and in `rows_of`; or makes it everyone's."""
    releases = contents["releases"]
    entry = releases[name]
    is_trusted = all(
        _are_trusted(ids, releases[n], rows) for n, rows in rows_of.items()
    )
    # An answer's persons would be compared with rows that fingerprints kept or dropped.
    if ids.table is None and ids.groups is not None and with_fingerprints(releases):
        is_trusted = False
    about = entry.pop("ids", None) or {"column": ids.column, "views": ids.views}
    before = rows_of.pop(name, None)
    has_lost_rows = "rows" in about and before is None
    if not is_trusted or has_lost_rows or about["column"] != ids.column:
        return
    if contents["protects"] in OF_PEOPLE and not entry.get("group"):
        return  # Groups without a name may be numbered anew for each release.
    rows = {"ids": ids.hashes, "fingerprints": ids.fingerprints(about["views"])}
    optional = {"groups": ids.groups, "epsilons": ids.epsilons}
    rows |= {field: array for field, array in optional.items() if array is not None}
    if before is not None:
        rows = {field: np.concatenate([before[field], rows[field]]) for field in before}
    firsts = np.unique(rows["ids"], return_index=True)[1]
    rows_of[name] = {field: array[firsts] for field, array in rows.items()}
    entry["ids"] = about | {"rows": len(firsts)}


def _costs(
    entry: Json, rows: Arrays, is_by_person: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted accounts that paid for a release, and the epsilon of each."""
    accounts, places = rows["ids"], None
    if is_by_person:
        accounts, places = np.unique(rows["groups"], return_inverse=True)
    if "epsilons" not in rows:
        return accounts, np.broadcast_to(entry["epsilon"], len(accounts))
    epsilons = rows["epsilons"]
    return accounts, epsilons if places is None else np.bincount(places, epsilons)


def _dearest(
    entries: list[Json], costs: list[tuple[np.ndarray, np.ndarray]]
) -> list[Json]:
    """Returns the releases of the accounts with the most epsilon, delta and Gaussian cost."""
    everyone = np.unique(np.concatenate([accounts for accounts, _ in costs]))
    dearest = []
    for field, power in (("epsilon", 1), ("delta", 1), ("mu", 2)):
        totals = np.zeros(len(everyone))
        for entry, (accounts, epsilons) in zip(entries, costs, strict=True):
            if cost := entry.get(field):
                paid = epsilons if field == "epsilon" else cost**power
                totals[np.searchsorted(everyone, accounts)] += paid
        if totals.any():
            dearest.append(everyone[totals.argmax()])
    theirs = []
    for entry, (accounts, epsilons) in zip(entries, costs, strict=True):
        if len(places := match(accounts, np.array(dearest, np.uint64))[1]):
            theirs.append(entry | {"epsilon": float(epsilons[places].max())})
    return theirs


def of_the_dearest(contents: Json, rows_of: Mapping[str, Arrays]) -> list[Json]:
    """Returns entries of a ledger whose total is at least what any one row or person has paid."""
    is_by_person = contents["protects"] in OF_PEOPLE
    counted = []
    by_column: dict[tuple[str, str | None], list[str]] = {}
    for name, entry in contents["releases"].items():
        if name not in rows_of:
            counted.append(entry)
        else:
            columns = entry["ids"]["column"], entry["group"] if is_by_person else None
            by_column.setdefault(columns, []).append(name)
    for names in by_column.values():
        entries = [contents["releases"][name] for name in names]
        costs = [
            _costs(entry, rows_of[name], is_by_person)
            for name, entry in zip(names, entries, strict=True)
        ]
        counted += _dearest(entries, costs)
    return counted
