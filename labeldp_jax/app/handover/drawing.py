"""Memoized randomization: a table gets new noisy labels, or those that it was given before.

Two tables of the same labels with independent noise can be averaged. So a second one is drawn
only under a ledger that has counted the first.
"""

import dataclasses
import json
import warnings
from typing import NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, mechanisms, randomness
from labeldp_jax.app.handover import series
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.handover.series import NoisyLabels, Series
from labeldp_jax.app.handover.validation import ValidTable
from labeldp_jax.app.run import history, ledger_file, people
from labeldp_jax.app.run.labels import Records
from labeldp_jax.app.run.private_run import PaidRun, PrivateRun
from labeldp_jax.base import Arrays
from labeldp_jax.data.tables import files, giveaways, labels
from labeldp_jax.private_labels import Events
from labeldp_jax.refusals import Allowed

_RELEASE = "release"


class Export(NamedTuple):
    """A validated table, and how it is to be randomized and charged.

    Attributes:
      series: With ids, the exports that keep each row's noisy label.
    """

    table: ValidTable
    manifest: Manifest
    run: PrivateRun
    series: Series | None

    def charges(self) -> dict[str, list[str]]:
        """Returns the name of each charge in any ledger, with the exports that it paid for."""
        return self.run.ledger_file.exports() if self.run.ledger_file else {}

    def counted(self) -> set[str]:
        """Returns the names of the exports that the ledger has paid for."""
        return set().union(*self.charges().values())

    def in_series(self) -> set[str]:
        """Returns the names of the earlier exports in this one's series."""
        return {*self.charges().get(self.series.name, ())} if self.series else set()

    @property
    def noise(self) -> str:
        """The settings that decide what a noisy label means, as JSON."""
        settings = self.run.ledger_fields | {"epsilon": self.manifest.epsilon}
        del settings["unprotected"]
        return json.dumps(settings, sort_keys=True)


def _check_earlier_secrets(export: Export, allowed: Allowed) -> None:
    """Raises if a column that was protected in these rows would now go out as it is."""
    entries = [match.entry for match in export.run.history.earlier]
    dates = {e.label: e.date for e in entries if e.guarantee.secret_noise}
    for name in export.table.unprotected_names:
        if date := dates.get(files.key(name)):
            cause = (
                f"was the secret of a release on {date}, and would now go out as it is"
            )
            giveaways.refuse_column(name, cause, "--drop", allowed)


def _warn_if_exposed(past: history.History) -> None:
    """Warns as a ledger would. The history reads true labels, so no statement repeats it."""
    for entry, *_ in past.earlier:
        if past.label in entry.unprotected and entry.guarantee.secret_noise:
            warning = ledger_file.EXPOSED.format(entry.date)
            warnings.warn(warning, errors.PrivacyWarning, stacklevel=4)
            return


def _earlier_exports(past: history.History) -> list[history.Earlier]:
    """Returns the exports of these labels whose guarantee a further one would weaken."""
    return [
        match
        for match in past.earlier
        if match.is_same_secret
        and match.entry.noise
        and match.entry.guarantee.secret_noise
    ]


def _to_repeat(export: Export, allowed: Allowed) -> history.Entry | None:
    """Returns the earlier export whose noisy labels this one must have, if there is one."""
    if not export.manifest.secret_noise or "second-release" in allowed:
        return None
    earlier = _earlier_exports(export.run.history)
    same = [
        match.entry
        for match in earlier
        if match.is_same_table and match.entry.noise == export.noise
    ]
    in_series = export.in_series()
    if in_series:  # Its rows have labels already, so it cannot take another export's.
        same = [entry for entry in same if entry.name in in_series]
    counted = export.counted()
    uncounted = [match.entry for match in earlier if match.entry.name not in counted]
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


def _new_entry(export: Export, allowed: Allowed) -> history.Entry:
    """Describes an export with new noise. If that is for new rows alone, it costs no more."""
    run, in_series = export.run, export.in_series()
    charges = [e.charge or e.name for e in run.history.entries if e.name in in_series]
    is_checked = "second-release" not in allowed and "new-ids" not in allowed
    return history.Entry(
        history.new_name(),
        run.command,
        run.guarantee,
        run.history.label,
        charge=charges[0] if charges and is_checked else None,
        noise=export.noise,
    )


def _within_cap(export: Export, is_wanted: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Returns the places of the wanted rows for which their group has room."""
    rows, groups = np.flatnonzero(is_wanted), export.table.groups
    if groups is None:
        return rows
    room = (export.manifest.max_rows_per_group or 1) - used[rows]
    key = randomness.named_key(export.run.noise_key, "cap")
    return rows[people.within_cap(key, groups[rows], room)]


def _draw_new(export: Export, paid: PaidRun, rows: np.ndarray) -> np.ndarray:
    """Returns [len(rows), ...] of noisy labels, with new noise."""
    randomizer = export.manifest.randomizer
    private_labels = paid.labels(Records(export.table.true_labels), [_RELEASE])
    # An export pays for its whole table, since a series may have no new row to name.
    records = private_labels.open(Events.of(randomizer))

    def randomize(key: jax.Array) -> np.ndarray:
        return mechanisms.randomize_rows(randomizer, key, records.labels(rows))

    return records.draw(_RELEASE, mechanisms.describe(randomizer), randomize)


def _noisy_labels(export: Export, name: str, before: Arrays | None) -> NoisyLabels:
    """Charges the export `name`, and labels its rows.

    Args:
      before: The noisy labels to repeat, if this table was given some.
    """
    run, count = export.run, len(export.table.true_labels)

    def label_rows(
        paid: PaidRun, is_open: np.ndarray, used: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if before is not None:
            rows = _within_cap(export, is_open & before["has_label"], used)
            return rows, before["release"][rows]
        has_label = export.table.true_labels != labels.UNLABELLED
        rows = _within_cap(export, is_open & has_label, used)
        return rows, _draw_new(export, paid, rows)

    if export.series is not None:
        are_known = bool(_earlier_exports(run.history))
        rows = export.series._replace(are_known=are_known)
        return series.extend(run, rows, name, label_rows)
    if before is not None and name in export.counted():
        return NoisyLabels(before["release"], before["has_label"])
    paid = run.pay_for_export(name)
    rows_and_release = label_rows(paid, np.ones(count, bool), np.zeros(count, int))
    return NoisyLabels.at(*rows_and_release, count)


def draw(export: Export, allowed: Allowed) -> tuple[NoisyLabels, history.Entry]:
    """Returns the noisy labels, and their entry in the history.

    They are charged and recorded before they are returned. Hold `history.locked` from the
    making of the run's history until then.
    """
    run, past = export.run, export.run.history
    _check_earlier_secrets(export, allowed)
    if run.ledger_file is None:
        _warn_if_exposed(past)
    repeated = _to_repeat(export, allowed)
    entry = repeated or _new_entry(export, allowed)
    before = past.release(repeated) if repeated else None
    with run.locked():
        noisy = _noisy_labels(export, entry.name, before)

    unprotected = sorted({*entry.unprotected, *run.details["unprotected"]})
    entry = dataclasses.replace(entry, unprotected=unprotected, is_finished=False)
    release = {"release": noisy.release, "has_label": noisy.has_label}
    is_repeatable = entry.guarantee.secret_noise and not repeated
    past.record(entry, release if is_repeatable else None)
    if repeated:
        noisy = noisy._replace(reused=int(noisy.has_label.sum()))
    return noisy, entry
