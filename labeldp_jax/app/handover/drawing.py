"""Draws the noisy labels of a table, or repeats those that it was given before.

Two tables of the same labels with independent noise can be averaged. So a second one is drawn
only under a ledger that has counted the first.
"""

import dataclasses
import json
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, mechanisms, randomness
from labeldp_jax.app.handover import series
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.handover.survey import Survey
from labeldp_jax.app.run import caps, history, ledger_file
from labeldp_jax.data.tables import files, giveaways, labels
from labeldp_jax.refusals import Allowed


class Export(NamedTuple):
    """A checked table, and how it is to be randomized.

    Attributes:
      about: The details for a ledger.
      series: With ids, the name under which the ledger keeps their labels, and their rows.
    """

    found: Survey
    manifest: Manifest
    randomizer: mechanisms.Randomizer | mechanisms.NumberRandomizer
    about: dict[str, Any]
    book: ledger_file.LedgerFile | None
    series: tuple[str, series.Rows] | None

    def counted(self) -> set[str]:
        """Returns the names of the exports that the ledger has paid for."""
        return set().union(*self.book.exports().values()) if self.book else set()

    def in_series(self) -> set[str]:
        """Returns those of them whose labels this export's series keeps."""
        if self.book is None or self.series is None:
            return set()
        return {*self.book.exports().get(self.series[0], ())}

    @property
    def noise(self) -> str:
        """The settings that decide what a noisy label means."""
        settings = {
            name: value for name, value in self.about.items() if name != "unprotected"
        }
        return json.dumps(settings | {"epsilon": self.manifest.epsilon}, sort_keys=True)


def _check_earlier_secrets(
    past: history.History, found: Survey, allowed: Allowed
) -> None:
    """Raises if a column that was protected in these rows would now go out as it is."""
    entries = [one.entry for one in past.earlier if one.entry.guarantee.secret_noise]
    dates = {entry.label: entry.date for entry in entries}
    for name in found.unprotected_names:
        if date := dates.get(files.key(name)):
            cause = (
                f"was the secret of a release on {date}, and would now go out as it is"
            )
            giveaways.refuse_column(name, cause, "--drop", allowed)


def _warn_if_exposed(past: history.History) -> None:
    """Warns as a ledger would. The history reads true labels, so no statement repeats it."""
    for one in past.earlier:
        if past.label in one.entry.unprotected and one.entry.guarantee.secret_noise:
            warning = ledger_file.EXPOSED.format(one.entry.date)
            warnings.warn(warning, errors.PrivacyWarning, stacklevel=4)
            return


def _tables(past: history.History) -> list[history.Earlier]:
    """Returns the exports of these labels whose guarantee a further one would weaken."""
    return [
        one
        for one in past.earlier
        if one.is_same_secret and one.entry.noise and one.entry.guarantee.secret_noise
    ]


def _to_repeat(
    export: Export, past: history.History, allowed: Allowed
) -> history.Entry | None:
    """Returns the earlier export whose noisy labels this one must have, if there is one."""
    if not export.manifest.secret_noise or "second-release" in allowed:
        return None
    tables = _tables(past)
    same = [
        one.entry
        for one in tables
        if one.is_same_table and one.entry.noise == export.noise
    ]
    in_series = export.in_series()
    if in_series:  # Its rows have labels already, so it cannot take another export's.
        same = [entry for entry in same if entry.name in in_series]
    counted = export.counted()
    uncounted = [one.entry for one in tables if one.entry.name not in counted]
    # A ledger pays for a new draw, unless the last one was lost.
    for entry in sorted(same, key=lambda entry: entry.is_finished):
        if in_series or uncounted or not entry.is_finished:
            return entry
    if uncounted:
        first = min(uncounted, key=lambda entry: entry.date)
        allowed.refuse(
            "second-release",
            f"Some of these labels were handed over on {first.date}, at epsilon "
            f"{first.guarantee.epsilon:g}, and new noise would spend epsilon again. Repeat that "
            "table and its settings to get the same noisy labels, or export only the new rows. "
            "A table that grows needs --id and one --ledger from its first export.",
            errors.BudgetExceededError,
        )
    return None


def _new_entry(
    export: Export, past: history.History, allowed: Allowed
) -> history.Entry:
    """Describes an export with new noise. If that is for new rows alone, it costs no more."""
    in_series = export.in_series()
    earlier = [
        entry.charge or entry.name for entry in past.entries if entry.name in in_series
    ]
    is_checked = "second-release" not in allowed and "new-ids" not in allowed
    charge = earlier[0] if earlier and is_checked else None
    guarantee = export.manifest.guarantee
    return history.Entry(
        history.new_name(),
        "randomize",
        guarantee,
        past.label,
        charge,
        noise=export.noise,
    )


def _randomized(
    export: Export, key: jax.Array, before: dict[str, np.ndarray] | None
) -> series.Draw:
    """Returns what labels the rows: with new noise, or as an export of this table did `before`."""
    found, manifest = export.found, export.manifest

    def draw(is_open: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        has_label = found.true_labels != labels.UNLABELLED
        rows = np.flatnonzero(
            is_open & (has_label if before is None else before["has_label"])
        )
        if found.groups is not None:
            room = (manifest.max_rows_per_group or 1) - used[rows]
            rows = rows[
                caps.capped(randomness.named_key(key, "cap"), found.groups[rows], room)
            ]
        if before is not None:
            return rows, before["release"][rows]
        release_key = randomness.named_key(key, "release")
        return rows, mechanisms.randomize_rows(
            export.randomizer, release_key, found.true_labels[rows]
        )

    return draw


def draw(
    export: Export, past: history.History, key: jax.Array, allowed: Allowed
) -> tuple[series.Drawn, history.Entry, str | None]:
    """Returns the noisy labels, their entry in the history, and any ledger's balance.

    They are charged and recorded before they are returned. Hold `history.locked` from the
    making of `past` until then.
    """
    book = export.book
    _check_earlier_secrets(past, export.found, allowed)
    if book is None:
        _warn_if_exposed(past)
    repeated = _to_repeat(export, past, allowed)
    entry = repeated or _new_entry(export, past, allowed)
    randomized = _randomized(export, key, past.release(repeated) if repeated else None)
    if book is not None and export.series is not None:
        name, rows = export.series
        rows = rows._replace(are_known=bool(_tables(past)))
        drawn = series.extend(
            book, name, entry.name, export.about, export.manifest, rows, randomized
        )
    else:
        if book is not None and entry.name not in export.counted():
            book.charge(entry.name, entry.guarantee, export.about)
        count = len(export.found.true_labels)
        drawn = series.spread(
            *randomized(np.ones(count, bool), np.zeros(count, int)), count
        )

    unprotected = sorted({*entry.unprotected, *export.about["unprotected"]})
    entry = dataclasses.replace(entry, unprotected=unprotected, is_finished=False)
    release = {"release": drawn.release, "has_label": drawn.has_label}
    past.record(
        entry, release if entry.guarantee.secret_noise and not repeated else None
    )
    if repeated:
        drawn = drawn._replace(reused=int(drawn.has_label.sum()))
    return drawn, entry, ledger_file.balance(book.stored()) if book else None
