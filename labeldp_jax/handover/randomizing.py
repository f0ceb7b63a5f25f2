"""Implements `randomize`, which copies a table with noisy labels in place of the true ones."""

import collections
import dataclasses
import functools
import os
import secrets
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import accounting, data, errors, mechanisms, randomness, storage
from labeldp_jax import labels as spaces
from labeldp_jax.data.tables import files, labels, names, objects, parquet, writing
from labeldp_jax.data.tables.request import Request
from labeldp_jax.handover import forms, rewriting, series
from labeldp_jax.handover import manifest as manifests
from labeldp_jax.handover.manifest import Manifest
from labeldp_jax.handover.survey import Survey, counters, survey
from labeldp_jax.runs import caps, folders, ledger_file, statement
from labeldp_jax.runs.folders import PathLike
from labeldp_jax.runtime import hosts
from labeldp_jax.storage.drafts import drafted_with_sidecar

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")


class Release(NamedTuple):
    """Holds what `randomize` made: a table with noisy labels, and the manifest that describes it.

    Attributes:
      manifest: How the labels were randomized. Hand it over with the table.
      table: The Arrow table, or None if it was written to `out`.
      unprotected: The names of the columns that go out as they are.
      reused: The number of rows that kept the noisy label of an earlier export.
      balance: What the ledger has spent, in words; None without a ledger.
    """

    manifest: Manifest
    table: pa.Table | None
    unprotected: list[str]
    reused: int
    balance: str | None

    @property
    def guarantee(self) -> accounting.Guarantee:
        """The privacy guarantee of the released labels."""
        return self.manifest.guarantee

    @property
    def statement(self) -> str:
        """The privacy statement: a Markdown page for whoever must approve the release."""
        columns = statement.listed(self.unprotected)
        gaps = [f"These columns, which go out as they are: {columns}."] * bool(columns)
        if self.manifest.keeps_order:
            gaps.append(
                "The order of the rows, which was kept. If they were sorted by label, it "
                "gives the labels away."
            )
        manifest = self.manifest
        what = f"labels from the column {statement.listed([manifest.label])}"
        if manifest.pair:
            what = f"preferences, in the order of {statement.listed(manifest.pair)}"
            gaps.insert(0, statement.PAIRS)
        return statement.page(
            f"a table of {manifest.rows:,} randomized {what}, its manifest, and all that "
            f"anyone computes from them. {manifest.effect}",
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
    is_text = out.name.lower().removesuffix(".gz").endswith(_TEXT_SUFFIXES)
    if not (is_text or files.is_parquet(out)):
        raise errors.StorageError(
            f"End the name {out.name} in .csv, .tsv, .csv.gz, .jsonl or .parquet."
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
    if weakness := manifest.weakness:
        concerns.append(
            f"At epsilon {manifest.epsilon:g} the labels are practically unchanged: "
            f"{weakness}."
        )
    if numbering:
        concerns.append(
            f"The column {numbering[0].strip()!r} counts up, so it undoes the shuffle. "
            "If the rows were numbered after sorting by label, drop it with --drop."
        )
    for concern in concerns:
        warnings.warn(concern, errors.PrivacyWarning, stacklevel=3)


def _drained(held: collections.deque[pa.Table]) -> Iterator[pa.Table]:
    """Lets go of each batch as it is used."""
    while held:
        yield held.popleft()


def randomize(
    table: Any,
    *,
    epsilon: float,
    classes: data.Classes | None = None,
    range: tuple[float, float] | None = None,
    pair: Sequence[str] | None = None,
    chosen: str | None = None,
    rejected: str | None = None,
    label: str | None = None,
    mechanism: str | None = None,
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
    """Replaces a table's labels by noisy ones, so that the table can be handed to a partner.

    The noisy labels have pure (delta = 0) label differential privacy. The other columns are not
    protected.

    >>> table = pa.table({"age": [31, 58, 47], "ill": ["no", "yes", "no"]})
    >>> release = randomize(table, label="ill", classes=["no", "yes"], epsilon=1)
    >>> release.table.column_names, round(release.manifest.expected_changed, 3)
    (['age', 'ill'], 0.269)

    Args:
      table: A table's file or folder; a pandas, polars or Arrow table; or dicts.
      epsilon: The privacy budget that the release spends.
      classes: The public class set.
      range: In place of `classes`, the public bounds of labels that are numbers. Labels are
        clipped to them, and go out as unbiased numbers, which may lie far outside.
      pair: In place of `classes`, two columns, of which the label names the preferred one. They
        go out as the columns chosen and rejected, with some pairs swapped.
      chosen: With `rejected`, in place of `pair` and a label: the column of preferred items.
      rejected: The column of the other items; see `chosen`.
      label: The column of the labels, unless one is named label, target, class or y.
      mechanism: "rr" (randomized response, the default), "subset" or "laplace". For numbers,
        "unbiased" (default) or "laplace".
      out: A new file to write, with its manifest and its privacy statement beside it.
      keep_order: Do not shuffle. Only for rows whose order says nothing of the labels.
      drop: Columns to leave out.
      allow_unlabelled: Let empty labels through as empty. Which rows those are is then public.
      id: The column that names each row. With a ledger, a row is randomized only once.
      group: The column that names each row's person, for a guarantee for each person.
      max_rows_per_group: The most labelled rows of one person; by default, 1. Further rows go out
        without a label.
      ledger: A file that adds up the privacy cost of all releases, and refuses to pass its budget.
      budget: The total epsilon, or `Budget`, of a new ledger.
      noise_seed: Fixes the noise, for research. The guarantee is then marked as not secret:
        whoever guesses the seed can remove the noise.
      encoding: The encoding of a text file, if it is not UTF-8 and has no byte order mark.
    """
    hosts.check_alone("randomize")
    cap = caps.check_cap(group, max_rows_per_group)
    drop = [drop] if isinstance(drop, str) else drop
    space = spaces.chosen(
        classes=classes, range=range, pair=pair, chosen=chosen, rejected=rejected
    )
    if space is None:
        raise errors.SettingsError(
            "Say what the labels are, with --classes, --range, --pair, or --chosen and "
            "--rejected. That is public, so it is never read from them."
        )
    form = forms.of(space, label, drop)
    book, key = (
        ledger_file.LedgerFile.at(ledger, budget),
        randomness.noise_key(noise_seed),
    )
    manifest = form.manifest(
        mechanism,
        errors.positive("epsilon", epsilon),
        secret_noise=randomness.is_secret(key),
        max_rows_per_group=cap,
        keeps_order=bool(keep_order),
    )
    randomizer, path = manifest.randomizer, None if out is None else Path(out)
    if id is not None and book is None:
        raise errors.SettingsError(
            "Rows keep their noisy label through a ledger. Give --ledger with --id."
        )
    if not manifest.is_one_column and len(manifest.classes) > files.MAX_COLUMNS // 2:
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
    request = Request(encoding)

    def read() -> Iterator[pa.Table]:
        return form.read(files.batches(table, request))

    held = None if keep_order else collections.deque(read())
    found = survey(
        held or read(),
        form.space,
        label=form.label,
        drop=drop,
        id=id,
        group=group,
        allow_unlabelled=allow_unlabelled,
    )
    form.check(found)
    for secret in (found.label, *form.secret) if keep_order else ():
        _check_order(table, secret)
    files.warn(request, found.label, [*drop, *form.secret])
    manifest = dataclasses.replace(manifest, label=found.label)
    unprotected = rewriting.unprotected(found)
    files.check_names([*unprotected, *manifest.columns])
    is_json = path is not None and objects.is_json_lines(path)
    is_text = path is not None and not (is_json or files.is_parquet(path))
    if is_text:
        writing.check_text(found.schema.empty_table().select(found.kept))
        _warn_of_formulas(found)
    name = (
        secrets.token_hex(8)
        if id is None
        else f"{form.question(found)} by {files.key(id)}"
    )
    about = {
        "command": "randomize",
        "mechanism": manifest.mechanism,
        **form.space.describe(),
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
        rows = series.Rows(found.ids, found.groups, form.contents(held or read()))
        drawn, balance = series.extend(book, name, about, manifest, rows, draw)
    elif book is not None:
        balance = ledger_file.balance(book.charge(name, manifest.guarantee, about))
    if drawn is None and found.groups is not None:
        drawn = series.spread(*draw(True, 0), found.rows)

    def drawn_for(batch: pa.Table, start: int) -> series.Drawn:
        if drawn is not None:
            rows = slice(start, start + len(batch))
            return series.Drawn(drawn.release[rows], drawn.has_label[rows])
        true_labels = form.space.encode_cells(
            batch, found.label, allow_empty=allow_unlabelled
        )
        batch_key = randomness.named_key(key, f"rows from {start}")
        return series.Drawn(
            mechanisms.randomize_rows(randomizer, batch_key, true_labels.clip(0)),
            true_labels >= 0,
        )

    def release_of(batch: pa.Table, start: int) -> series.Drawn:
        own = drawn_for(batch, start)
        return own._replace(release=form.settled(batch, own.release))

    rewriter = rewriting.Rewriter(manifest, found, release_of, is_text)
    batches = form.written(rewriter(_drained(held) if held else read()))
    shuffle_key = None if keep_order else randomness.named_key(key, "shuffle")
    arrange = functools.partial(rewriting.arranged, shuffle_key)
    if path is not None:
        with drafted_with_sidecar(path, manifests.path_for(path)) as (file, sidecar):
            delimiter = files.delimiter(found.schema)
            raw = {*objects.raw_columns(found.schema)} - {found.label}
            writing.write(
                batches,
                file,
                path,
                delimiter,
                iter if keep_order else arrange,
                raw if is_json else None,
            )
            _check_out(path)
            sidecar.write(rewriter.manifest.to_bytes())
    written = pa.concat_tables(arrange(batches)) if path is None else None
    reused = drawn.reused if drawn else 0
    unprotected = [name for name in unprotected if name not in (manifest.pair or ())]
    release = Release(rewriter.manifest, written, unprotected, reused, balance)
    if path is not None:
        storage.write_bytes(statement_path(path), release.statement.encode())
    return release
