"""Remembers, privately, which labels have been released on this machine.

A ledger counts only what it is told of. The history needs no flag: it recognises labels by a
bottom-k sample of row hashes. It holds hashes of true labels, so only its owner can read it, and
nothing that is published depends on it, but for whether a table repeats its noisy labels.
"""

import contextlib
import dataclasses
import datetime
import json
import math
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import filelock
import numpy as np
import platformdirs
import pyarrow as pa

from labeldp_jax import accounting, errors, storage, training
from labeldp_jax.data.order import row_hashes
from labeldp_jax.data.tables import files, fingerprints, sides
from labeldp_jax.labels import LabelSpace, NumberSpace, PairSpace

_SAMPLE = "sample.safetensors"
_MAX_MARKS = 4096
_FIRST_LABELS = 64, 256, 1024
_MIN_ENTROPY = (
    24  # Bytes of compressed labels. Fewer may be a pattern, such as a sorted file.
)


def folder() -> Path:
    """Returns where the history is kept."""
    chosen = os.environ.get("LABELDP_STATE")
    root = Path(chosen) if chosen else platformdirs.user_state_path("labeldp_jax")
    return root / "history"


def today() -> str:
    """Returns the date in UTC, as in 2026-12-31."""
    return datetime.datetime.now(datetime.UTC).date().isoformat()


@dataclasses.dataclass(frozen=True)
class Entry:
    """One release, or one more export of it.

    Attributes:
      name: Tells the release from others. Exports that repeat its noisy labels share it.
      label: The column of the labels, if they had one.
      charge: The name of an earlier export, if this one only added rows to its series.
      series: For `randomize --id`, the name under which a ledger keeps the rows' labels.
      unprotected: For `randomize`, the columns that went out as they were.
      noise: For `randomize`, the settings that a repeat must have.
      is_finished: For `randomize`, whether the table was written.
    """

    name: str
    command: str
    guarantee: accounting.Guarantee
    label: str | None = None
    charge: str | None = None
    series: str | None = None
    unprotected: Sequence[str] = ()
    noise: str | None = None
    is_finished: bool = True
    date: str = dataclasses.field(default_factory=today)


class Earlier(NamedTuple):
    """An entry on some of the same rows.

    Attributes:
      is_same_secret: Whether it released these labels, and not another column's.
      is_same_table: Whether it had exactly these rows and labels, in this order.
    """

    entry: Entry
    is_same_secret: bool
    is_same_table: bool


def _label_bytes(labels: np.ndarray, space: LabelSpace | None) -> np.ndarray:
    """Returns a byte for each label's value, whatever the order of the classes or the range."""
    if labels.ndim > 1:
        hashes = row_hashes(labels)
    elif isinstance(space, NumberSpace):
        hashes = fingerprints.of_cells(pa.chunked_array([space.unscaled(labels)]))
    elif space is not None and space.spellings is not None:
        hashes = fingerprints.of_cells(pa.chunked_array([space.spellings]))[labels]
    else:
        hashes = labels.astype(np.uint64)
    return fingerprints.mixed(hashes).astype(np.uint8)


def _beginnings(labels: np.ndarray) -> list[str]:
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
            digests.append(storage.digest(codes))
    return digests


def _as_table(features: object, rows: int, space: LabelSpace | None) -> pa.Table:
    """Returns a table whose cells tell the rows apart. An array's rows become one column."""
    if not isinstance(features, pa.Table):
        if (
            isinstance(features, np.ndarray | storage.Rows)
            and not features.dtype.hasobject
        ):
            return pa.table({"row": row_hashes(cast(np.ndarray, features)) >> 16})
        return pa.table({"": pa.nulls(rows)})
    if isinstance(space, PairSpace) and (pair := space.pairing.columns):
        items = sides.contents(features, pair) >> 16
        others = features.drop_columns(
            [files.find(features.column_names, n) for n in pair]
        )
        return others.append_column("items", pa.array(items[:, 0] ^ items[:, 1]))
    return features


def _agree(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether the rows that two lists of marks share have the same labels in both."""
    _, first, second = np.intersect1d(before >> 8, now >> 8, return_indices=True)
    first, second = before[first] & 0xFF, now[second] & 0xFF
    shares = [
        np.bincount(own.astype(int), minlength=256) / len(own)
        for own in (first, second)
    ]
    return bool(np.mean(first != second) <= (1 - shares[0] @ shares[1]) / 3)


class _Rows:
    """The labelled rows, each as its hash under a view, with its label in the last byte."""

    def __init__(
        self,
        table: pa.Table,
        labels: np.ndarray,
        space: LabelSpace | None,
        label: str | None,
    ) -> None:
        self._table = table
        self._has_label = labels >= 0 if labels.ndim == 1 else slice(None)
        self._outcomes = _label_bytes(labels[self._has_label], space)
        self._marks: dict[fingerprints.View, np.ndarray] = {}
        names = sorted(
            name for name in map(files.key, table.column_names) if name != label
        )
        self._views = fingerprints.views(names) or [()]
        self._add(self._views)
        whole = self._marks[self._views[0]]
        self._about = {
            "views": self._views,
            "rows": storage.digest(whole >> 8),
            "beginnings": _beginnings(self._outcomes),
        }
        self.digest = storage.digest(whole, labels)[:32]

    def _add(self, views: Sequence[fingerprints.View]) -> None:
        """Computes the marks under those views that are new, and whose columns are there."""
        new = [
            v
            for v in views
            if v not in self._marks and fingerprints.has_view(self._table, v)
        ]
        for view, hashes in zip(
            new, fingerprints.of_rows(self._table, new), strict=True
        ):
            hashes &= ~np.uint64(0xFF)
            self._marks[view] = hashes[self._has_label] | self._outcomes

    def sample(self) -> dict[str, np.ndarray]:
        """Returns what is stored to recognise them."""
        sample: dict[str, np.ndarray] = {}
        for place, view in enumerate(self._views):
            distinct, counts = np.unique(self._marks[view], return_counts=True)
            sample[f"marks/{place}"] = distinct[:_MAX_MARKS].copy()
            sample[f"counts/{place}"] = counts[:_MAX_MARKS].copy()
        return sample | {
            "about": np.frombuffer(json.dumps(self._about).encode(), np.uint8)
        }

    def compared(self, sample: dict[str, np.ndarray]) -> tuple[bool, bool]:
        """Tells whether a stored sample is of some of these rows, and whether of these labels."""
        about = json.loads(sample["about"].tobytes())
        if {*about["beginnings"]} & {*self._about["beginnings"]}:
            return True, True
        views = [*map(tuple, about["views"])]
        self._add(views)
        for place, view in enumerate(views):
            if view not in self._marks:
                continue
            before, now = sample[f"marks/{place}"], self._marks[view]
            if len(before) == _MAX_MARKS:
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
        return about["rows"] == self._about["rows"], False


@dataclasses.dataclass(frozen=True)
class History:
    """What this machine has released of some labels, and the place to record more."""

    label: str | None
    earlier: tuple[Earlier, ...]
    _digest: str
    _sample: dict[str, np.ndarray]

    @classmethod
    def of(
        cls,
        features: object,
        labels: np.ndarray,
        space: LabelSpace | None,
        label: str | None = None,
        *,
        looks_back: bool = True,
    ) -> "History":
        """Recognises the labels.

        Args:
          features: All of a table's columns, with any of the labels; or an array. Of
            anything else, only the labels can be recognised.
          labels: The encoded label of each row, below 0 for none.
          label: The column of the labels.
          looks_back: Whether to find the earlier releases, and not only prepare to record one.
        """
        label = label and files.key(label)
        rows = _Rows(_as_table(features, len(labels), space), labels, space, label)
        earlier = []
        for path in sorted(folder().glob(f"*/{_SAMPLE}")) if looks_back else ():
            is_same_table = path.parent.name == rows.digest
            has_rows, has_labels = rows.compared(storage.read_arrays(path))
            for entry in _entries(path.parent) if has_rows else ():
                is_named = label is not None and entry.label == label
                is_same = has_labels or is_named or is_same_table
                earlier.append(Earlier(entry, is_same, is_same_table))
        return cls(label, tuple(earlier), rows.digest, rows.sample())

    @property
    def entries(self) -> list[Entry]:
        """The earlier entries on these labels."""
        return [one.entry for one in self.earlier if one.is_same_secret]

    def record(
        self, entry: Entry, release: dict[str, np.ndarray] | None = None
    ) -> None:
        """Adds or replaces an entry, with the noisy labels that a later export may repeat."""
        place = _private(folder()) / self._digest
        if not (place / _SAMPLE).exists():
            storage.write_arrays(place / _SAMPLE, self._sample, private=True)
        if release is not None:
            storage.write_arrays(
                place / f"{entry.name}.safetensors", release, private=True
            )
        path = place / f"{entry.name}.json"
        storage.write_json(path, "history", dataclasses.asdict(entry), private=True)

    def release(self, entry: Entry) -> dict[str, np.ndarray]:
        """Returns what was recorded with an entry on this same table."""
        return storage.read_arrays(
            folder() / self._digest / f"{entry.name}.safetensors"
        )

    def say_total(self, entry: Entry, progress: training.Progress) -> None:
        """Says what the earlier releases and this one have spent together."""
        releases = {
            one.charge or one.name: one.guarantee for one in [*self.entries, entry]
        }
        progress.say(
            f"spent on these data, on this machine: {_total(releases.values())}"
        )


def new_name() -> str:
    """Returns a name for a release."""
    return secrets.token_hex(8)


def _entries(place: Path) -> Iterator[Entry]:
    for path in sorted(place.glob("*.json")):
        stored = storage.read_json(path, "history")
        try:
            fields = {
                field.name: stored[field.name] for field in dataclasses.fields(Entry)
            }
            guarantee = accounting.Guarantee(**fields.pop("guarantee"))
        except (KeyError, TypeError) as error:
            raise errors.StorageError(f"{path} is damaged. Remove it.") from error
        yield Entry(**fields, guarantee=guarantee)


def _unusable(error: OSError) -> errors.StorageError:
    return errors.StorageError(
        f"Cannot keep the history of releases in {folder()}: {error.strerror}. Set "
        "LABELDP_STATE to a folder that lasts."
    )


def _private(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(error) from error
    return path


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Keeps another export from looking back before this one is recorded."""
    lock = filelock.FileLock(_private(folder()) / "lock", mode=0o600)
    try:
        lock.acquire()
    except OSError as error:
        raise _unusable(error) from error
    try:
        yield
    finally:
        lock.release()


def _total(guarantees: Iterable[accounting.Guarantee]) -> str:
    guarantees = [*guarantees]
    count = f"{len(guarantees):,} release{'s' * (len(guarantees) > 1)}"
    if lacking := sum(
        one.epsilon is None or not one.secret_noise for one in guarantees
    ):
        count += (
            f", {lacking:,} of them with no guarantee or with noise that is not secret"
        )
    priced = [one for one in guarantees if one.epsilon is not None]
    if not priced:
        return count
    units = {(one.protects, one.neighbours) for one in priced}
    unit, neighbours = units.pop() if len(units) == 1 else ("label", "replace-one")
    ledger = []
    for one in priced:
        epsilon, delta = one.epsilon or 0.0, one.delta or 0.0
        if one.neighbours != neighbours:  # A replacement is a removal and an addition.
            epsilon, delta = 2 * epsilon, (1 + math.exp(min(epsilon, 100))) * delta
        ledger.append((epsilon, delta))
    epsilon, delta = (
        round(math.fsum(terms), 14) for terms in zip(*ledger, strict=True)
    )
    at = f" at delta {accounting.rounded_up(min(delta, 1))}" if delta else ""
    return f"epsilon {accounting.rounded_up(epsilon)}{at} for each {unit}, in {count}"
