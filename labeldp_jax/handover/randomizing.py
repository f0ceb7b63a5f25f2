"""`randomize`: a table goes in, and the same table with noisy labels comes out."""

import collections
import dataclasses
import functools
import os
import secrets
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import accounting, data, errors, mechanisms, randomness, storage
from labeldp_jax.data.tables import files, labels, names, parquet, writing
from labeldp_jax.data.tables.request import Request
from labeldp_jax.handover import manifest as manifests
from labeldp_jax.handover import rewriting, series
from labeldp_jax.handover.manifest import Manifest
from labeldp_jax.handover.survey import Survey, counters, survey
from labeldp_jax.runs import caps, folders, ledger_file, statement
from labeldp_jax.runs.folders import PathLike
from labeldp_jax.runtime import hosts
from labeldp_jax.storage.drafts import drafted_with_sidecar

_PRACTICALLY_NONE = 0.01


class Release(NamedTuple):
    """What `randomize` returns.

    Attributes:
      manifest: Hand it over with the table.
      table: The Arrow table, unless it was written to `out`.
      unprotected: The columns that go out as they are.
      reused: The rows that kept the noisy label of an earlier export.
      balance: What the ledger has spent, in words.
    """

    manifest: Manifest
    table: pa.Table | None
    unprotected: list[str]
    reused: int
    balance: str | None

    @property
    def guarantee(self) -> accounting.Guarantee:
        return self.manifest.guarantee

    @property
    def statement(self) -> str:
        """A page in Markdown, for whoever must approve the release."""
        columns = statement.listed(self.unprotected)
        gaps = [f"These columns, which go out as they are: {columns}."] * bool(columns)
        if self.manifest.keeps_order:
            gaps.append(
                "The order of the rows, which was kept. If they were sorted by label, it "
                "gives the labels away."
            )
        return statement.page(
            f"a table of {self.manifest.rows:,} randomized labels from the column "
            f"{statement.listed([self.manifest.label])}, its manifest, and all that anyone "
            f"computes from them. About {self.manifest.expected_changed:.0%} of the labels "
            "were changed at random",
            self.guarantee,
            trusted="Whoever randomized the labels saw the true ones. Whoever receives the "
            "table need not be trusted with the labels, but sees all its other columns.",
            unprotected=gaps,
            balance=self.balance,
        )


def statement_path(out: PathLike) -> Path:
    """Returns where the statement of a released table lies."""
    return Path(f"{out}.{folders.STATEMENT}")


def _check_out(out: Path) -> None:
    if os.path.lexists(out):
        # Never suggest handing it over: it may be the input, or other true labels.
        raise errors.StorageError(
            f"{out} exists, and was left as it is. Choose another name; each new "
            "release spends epsilon again."
        )
    if not out.name.lower().removesuffix(".gz").endswith(
        (".csv", ".tsv", ".txt")
    ) and not files.is_parquet(out):
        raise errors.StorageError(
            f"End the name {out.name} in .csv, .tsv, .csv.gz or .parquet."
        )
    folders.check_writable(out.parent)


def _is_manifest(path: Path) -> bool:
    try:
        Manifest.read(path)
    except errors.StorageError:
        return False
    return True


def _check_apart(out: Path, table: object, ledger: PathLike | None) -> None:
    """Raises if the release or its manifest would land on an input or a stranger's file."""
    storage.check_replaceable(out, [table, ledger], lambda _: False)
    storage.check_replaceable(manifests.path_for(out), [table, ledger], _is_manifest)
    storage.check_replaceable(
        statement_path(out), [table, ledger], statement.is_statement
    )
    is_path = isinstance(table, str | os.PathLike)
    if is_path and Path(str(table)).resolve() in out.resolve().parents:
        raise errors.StorageError(
            f"{out} lies in the folder of the true labels, and would be read as one of "
            "its parts. Write it elsewhere."
        )


def _is_folder(table: Any) -> bool:
    return isinstance(table, str | os.PathLike) and Path(table).is_dir()


def _check_order(table: Any, label: str) -> None:
    """Raises if the order of the rows is known to be that of their labels."""
    if not _is_folder(table):
        return
    if files.key(label) in map(files.key, parquet.partition_columns(Path(table))):
        raise errors.DataError(
            f"{table} is partitioned by {label!r}, so the order of its rows gives the "
            "labels away. Leave out --keep-order."
        )


def _warn_of_formulas(found: Survey) -> None:
    if found.formulas:
        warnings.warn(
            f"Cells that a spreadsheet would run, {sum(found.formulas.values()):,} in "
            f"{names.listed(sorted(found.formulas))}, go out with an apostrophe in front. "
            "To hand them over exactly, write Parquet.",
            errors.DataWarning,
            stacklevel=3,
        )


def _warn(manifest: Manifest, numbering: Sequence[str]) -> None:
    concerns = []
    if manifest.expected_changed < _PRACTICALLY_NONE:
        concerns.append(
            f"At epsilon {manifest.epsilon:g} the labels are practically unchanged: "
            f"{manifest.expected_changed:.2%} are expected to differ."
        )
    if numbering:
        concerns.append(
            f"The column {numbering[0].strip()!r} counts up, so it undoes the shuffle. "
            "If the rows were numbered after sorting by label, drop it with --drop."
        )
    for concern in concerns:
        warnings.warn(concern, errors.PrivacyWarning, stacklevel=3)


def randomize(
    table: Any,
    *,
    classes: data.Classes,
    epsilon: float,
    label: str | None = None,
    mechanism: str = "rr",
    out: PathLike | None = None,
    keep_order: bool = False,
    drop: Sequence[str] = (),
    allow_unlabelled: bool = False,
    id: str | None = None,
    group: str | None = None,
    max_rows_per_group: int | None = None,
    ledger: PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    noise_seed: int | None = None,
    encoding: str | None = None,
) -> Release:
    """Replaces a table's labels by a pure-DP release that can be handed to a partner.

    >>> table = pa.table({"age": [31, 58, 47], "ill": ["no", "yes", "no"]})
    >>> release = randomize(table, label="ill", classes=["no", "yes"], epsilon=1)
    >>> release.table.column_names, round(release.manifest.expected_changed, 3)
    (['age', 'ill'], 0.269)

    Args:
      table: A table's file or folder; a pandas, polars or Arrow table; or dicts.
      classes: The public class set.
      epsilon: What the release spends.
      label: The column of the labels, unless one is named label, target, class or y.
      mechanism: "rr", "subset" or "laplace".
      out: A new file to write, with its manifest and its statement beside it.
      keep_order: Do not shuffle. Only for rows whose order says nothing of the labels.
      drop: Columns to leave out.
      allow_unlabelled: Let empty labels through as empty. Which they are is then public.
      id: The column that names each row. With a ledger, a row is randomized only once.
      group: The column that names each row's person, for a guarantee for each person.
      max_rows_per_group: A person's further rows go out without a label. By default, 1.
      ledger: A file that adds up all releases, and refuses to pass its budget.
      budget: The total of a new ledger.
      noise_seed: Fixes the noise, for research. The guarantee is then not secret.
      encoding: That of a text file, if it is not UTF-8 and has no byte order mark.
    """
    hosts.check_alone("randomize")
    values, cap = (
        data.class_values(classes),
        caps.check_cap(group, max_rows_per_group),
    )
    book, key = (
        ledger_file.LedgerFile.at(ledger, budget),
        randomness.noise_key(noise_seed),
    )
    manifest = Manifest(
        mechanism,
        errors.positive("epsilon", epsilon),
        tuple(values.tolist()),
        "",
        randomness.is_secret(key),
        cap,
        keeps_order=bool(keep_order),
    )
    randomizer, path = manifest.randomizer, None if out is None else Path(out)
    if id is not None and book is None:
        raise errors.SettingsError(
            "Rows keep their noisy label through a ledger. Give --ledger with --id."
        )
    if mechanism != "rr" and len(values) > files.MAX_COLUMNS // 2:
        raise errors.SettingsError(
            f"{mechanism} writes a column a class; use rr for so many classes."
        )
    if path is not None:
        _check_out(path)
        _check_apart(path, table, ledger)
    if not data.is_tabular(table):
        raise errors.DataError(
            "randomize takes a table. For arrays, use a mechanism's own randomize."
        )
    drop = [drop] if isinstance(drop, str) else drop
    request = Request(encoding)
    held = None if keep_order else collections.deque(files.batches(table, request))
    found = survey(
        held or files.batches(table, request),
        values,
        label=label,
        drop=drop,
        id=id,
        group=group,
        allow_unlabelled=allow_unlabelled,
    )
    if keep_order:
        _check_order(table, found.label)
    files.warn(request, found.label, drop)
    manifest = dataclasses.replace(manifest, label=found.label)
    unprotected = rewriting.unprotected(found)
    files.check_names([*unprotected, *manifest.columns])
    is_text = path is not None and not files.is_parquet(path)
    if is_text:
        writing.check_text(found.schema.empty_table().select(found.kept))
        _warn_of_formulas(found)
    name = (
        secrets.token_hex(8)
        if id is None
        else f"{files.key(found.label)} by {files.key(id)}"
    )
    about = {
        "command": "randomize",
        "mechanism": mechanism,
        "classes": [*manifest.classes],
        "cap": cap,
        "group": group and files.key(group),
    }
    if book is not None:
        book.priced(name, manifest.guarantee, about)
    numbering = []
    if held:
        is_in_parts = _is_folder(table)
        numbering = counters(pa.concat_tables(held), found, is_in_parts=is_in_parts)
    _warn(manifest, numbering)

    def draw(is_open: Any, used: Any) -> tuple[np.ndarray, np.ndarray]:
        true_labels: Any = found.true_labels
        rows = np.flatnonzero(is_open & (true_labels != labels.UNLABELLED))
        if found.groups is not None:
            room = np.broadcast_to(cap - used, len(true_labels))[rows]
            rows = rows[
                caps.capped(randomness.named_key(key, "cap"), found.groups[rows], room)
            ]
        return rows, mechanisms.randomize_rows(
            randomizer, randomness.named_key(key, "release"), true_labels[rows]
        )

    drawn, balance = None, None
    if book is not None and found.ids is not None:
        drawn, balance = series.extend(
            book, name, about, manifest, found.ids, found.groups, draw
        )
    elif book is not None:
        balance = ledger_file.balance(book.charge(name, manifest.guarantee, about))
    if drawn is None and found.groups is not None:
        drawn = series.spread(*draw(True, 0), found.rows)

    def release_of(batch: pa.Table, start: int) -> series.Drawn:
        if drawn is not None:
            rows = slice(start, start + len(batch))
            return series.Drawn(drawn.release[rows], drawn.has_label[rows])
        true_labels = labels.positions(
            batch[found.label], values, allow_empty=allow_unlabelled
        )
        batch_key = randomness.named_key(key, f"rows from {start}")
        return series.Drawn(
            mechanisms.randomize_rows(randomizer, batch_key, true_labels.clip(0)),
            true_labels >= 0,
        )

    rewriter = rewriting.Rewriter(manifest, found, release_of, is_text)
    batches = rewriter(
        (held.popleft() for _ in range(len(held)))
        if held
        else files.batches(table, request)
    )
    shuffle_key = None if keep_order else randomness.named_key(key, "shuffle")
    arrange = functools.partial(rewriting.arranged, shuffle_key)
    if path is not None:
        with drafted_with_sidecar(path, manifests.path_for(path)) as (file, sidecar):
            delimiter = files.delimiter(found.schema)
            writing.write(
                batches, file, path, delimiter, iter if keep_order else arrange
            )
            _check_out(path)
            sidecar.write(rewriter.manifest.to_bytes())
    written = pa.concat_tables(arrange(batches)) if path is None else None
    reused = drawn.reused if drawn else 0
    release = Release(rewriter.manifest, written, unprotected, reused, balance)
    if path is not None:
        storage.write_bytes(statement_path(path), release.statement.encode())
    return release
