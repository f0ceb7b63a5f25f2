"""The release history: a private record of which labels have been released on this machine.

A ledger counts only what it is told of. The history needs no flag: it recognises labels by a
bottom-k sample of row hashes. It holds hashes of true labels, so only its owner can read it, and
nothing that is published depends on it, but for whether a table repeats its noisy labels.
"""

import contextlib
import dataclasses
import datetime
import math
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from labeldp_jax import accounting, errors, storage
from labeldp_jax.app.run.row_samples import LabelledRows
from labeldp_jax.base import Progress
from labeldp_jax.data.label_readers import LabelReader
from labeldp_jax.data.tables import files

_SAMPLE = "sample.safetensors"


def folder() -> Path:
    """Returns where the history is kept."""
    state = os.environ.get("LABELDP_STATE")
    root = Path(state) if state else platformdirs.user_state_path("labeldp_jax")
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
      unprotected: For `randomize`, the columns that went out as they were.
      noise: For `randomize`, the settings that a repeat must have.
      is_finished: For `randomize`, whether the table was written.
    """

    name: str
    command: str
    guarantee: accounting.Guarantee
    label: str | None = None
    charge: str | None = None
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
        space: LabelReader | None,
        label: str | None = None,
        *,
        looks_back: bool = True,
    ) -> "History":
        """Looks up the earlier releases of these labels.

        Args:
          features: All of a table's columns, with any of the labels; or an array. Of
            anything else, only the labels can be recognised.
          labels: The encoded label of each row, below 0 for none.
          label: The column of the labels.
          looks_back: Whether to find the earlier releases, and not only prepare to record one.
        """
        label = label and files.key(label)
        rows = LabelledRows(features, labels, space, label)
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
        return [match.entry for match in self.earlier if match.is_same_secret]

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
        """Returns the noisy labels that were recorded with an entry on this same table."""
        return storage.read_arrays(
            folder() / self._digest / f"{entry.name}.safetensors"
        )

    def say_total(self, entry: Entry, progress: Progress) -> None:
        """Says what the earlier releases and this one have spent together."""
        releases = {e.charge or e.name: e.guarantee for e in [*self.entries, entry]}
        progress.say(
            f"spent on these data, on this machine: {_total(releases.values())}"
        )


def new_name() -> str:
    """Returns a name for a release."""
    return secrets.token_hex(8)


def _entries(place: Path) -> Iterator[Entry]:
    """Yields the entries in the folder of one table."""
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


def _private(path: Path) -> Path:
    """Makes the folder `path` for its owner alone, and returns it."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise errors.StorageError(
            f"Cannot keep the history of releases in {path}: {error.strerror}. Set "
            "LABELDP_STATE to a folder that lasts."
        ) from error
    return path


def locked() -> contextlib.AbstractContextManager[None]:
    """Keeps another export from looking back before this one is recorded."""
    return storage.locked(_private(folder()) / "lock", private=True)


def _total(guarantees: Iterable[accounting.Guarantee]) -> str:
    """Returns their sum in words. Unlike in a ledger, their units and relations may differ."""
    guarantees = [*guarantees]
    count = f"{len(guarantees):,} release{'s' * (len(guarantees) > 1)}"
    if lacking := sum(g.epsilon is None or not g.secret_noise for g in guarantees):
        count += (
            f", {lacking:,} of them with no guarantee or with noise that is not secret"
        )
    priced = [g for g in guarantees if g.epsilon is not None]
    if not priced:
        return count
    units = {(g.protects, g.neighbours) for g in priced}
    unit, neighbours = units.pop() if len(units) == 1 else ("label", "replace-one")
    epsilons, deltas = [], []
    for guarantee in priced:
        epsilon, delta = guarantee.epsilon or 0.0, guarantee.delta or 0.0
        if guarantee.neighbours != neighbours:
            # A replacement is a removal and an addition.
            epsilon, delta = 2 * epsilon, (1 + math.exp(min(epsilon, 100))) * delta
        epsilons.append(epsilon)
        deltas.append(delta)
    epsilon = round(math.fsum(epsilons), 14)
    delta = round(math.fsum(deltas), 14)
    at = f" at delta {accounting.rounded_up(min(delta, 1))}" if delta else ""
    return f"epsilon {accounting.rounded_up(epsilon)}{at} for each {unit}, in {count}"
