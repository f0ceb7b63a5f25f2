"""The total of a stack of ledgers, whose lanes all read the same data."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from labeldp_jax import errors
from labeldp_jax.accounting import records
from labeldp_jax.accounting.events import Event

Entries = tuple[tuple[Event, int], ...]

Kinds = tuple[tuple[str, Event | None], ...]
"""The digest of each kind of run in a stack, with the event that such a run pays."""


class Lane(NamedTuple):
    """One ledger of a stack: its record, and the entries in that."""

    record: records.Record
    entries: Entries

    @property
    def kind(self) -> tuple[str, Event | None]:
        """The digest of its run's settings and its run's event, or else its last event."""
        mark = self.record.mark or records.Mark()
        if mark.repeats and mark.entry < len(self.entries):
            return mark.kind, self.entries[mark.entry][0]
        return records.NONE, self.entries[-1][0] if self.entries else None

    @property
    def parent(self) -> str:
        """The identity of the record that holds all of its entries but its run's charge."""
        mark = self.record.mark
        if mark is None or mark.text != records.digest(self.record.text):
            return records.NONE
        return mark.parent


def distinct(stored: Sequence[records.Record]) -> list[records.Record]:
    """Returns the records without their copies. One that has no mark may be no copy."""
    marked = dict.fromkeys(record for record in stored if record.mark is not None)
    return [*marked, *(record for record in stored if record.mark is None)]


def total(lanes: Sequence[Lane]) -> Entries:
    """Returns the entries of all the distinct lanes together.

    What a lane had spent before its run counts once if that is another lane, or if
    other lanes began from it too. In any doubt a lane is charged in full.
    """
    charged = {lane.record.identity for lane in lanes}
    counts: collections.Counter[Event] = collections.Counter()
    for lane in lanes:
        entries, mark = lane.entries, lane.record.mark
        if mark and lane.parent != records.NONE and lane.parent in charged:
            entries = ((entries[mark.entry][0], mark.repeats),)
        charged.add(lane.parent)
        for event, count in entries:
            counts[event] += count
    return tuple(counts.items())


def check_kinds(kinds: Kinds) -> None:
    """Raises if lanes with different events have one digest, so traced code would mix them."""
    if len(dict(kinds)) < len(kinds):
        raise errors.SettingsError(
            "These lanes have different costs, and do not record which run made them, "
            "as in a checkpoint of an earlier version. Step them apart."
        )
