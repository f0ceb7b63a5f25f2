"""Implements `randomize`, which copies a table with noisy labels in place of the true ones."""

import collections
import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import pyarrow as pa

from labeldp_jax import accounting, data, errors, randomness, storage
from labeldp_jax.app.handover import drawing, forms, rewriting, series
from labeldp_jax.app.handover import manifest as manifests
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.handover.release import Release, statement_path
from labeldp_jax.app.handover.survey import Survey, survey
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import caps, folders, history, ledger_file, statement
from labeldp_jax.app.run.folders import PathLike
from labeldp_jax.data import label_readers, sources
from labeldp_jax.data.tables import files, names, objects, writing
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts
from labeldp_jax.storage.drafts import drafted_with_sidecar

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")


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


def _warn_of_formulas(found: Survey) -> None:
    if found.formulas:
        warnings.warn(
            f"Cells that a spreadsheet would run, {sum(found.formulas.values()):,} in "
            f"{names.listed(sorted(found.formulas))}, go out with an apostrophe in front. "
            "To hand them over exactly, write Parquet.",
            errors.DataWarning,
            stacklevel=3,
        )


def _concerns(
    manifest: Manifest, book: ledger_file.LedgerFile | None
) -> tuple[str, ...]:
    """Returns the privacy warnings, none of which depends on a label."""
    concerns = book.exposures(manifest.label) if book else []
    if weakness := manifest.weakness:
        concerns.append(
            f"At epsilon {manifest.epsilon:g} the labels are practically unchanged: "
            f"{weakness}."
        )
    return tuple(concerns)


def _drained(held: collections.deque[pa.Table]) -> Iterator[pa.Table]:
    """Lets go of each batch as it is used."""
    while held:
        yield held.popleft()


def _write(
    batches: Iterator[pa.Table],
    shuffle_key: jax.Array | None,
    rewriter: rewriting.Rewriter,
    path: Path,
) -> None:
    """Writes the table and its manifest, or neither."""
    schema = rewriter.found.schema
    raw = {*objects.raw_columns(schema)} - {rewriter.found.label}
    arrange = functools.partial(rewriting.arranged, shuffle_key)
    with drafted_with_sidecar(path, manifests.path_for(path)) as (file, sidecar):
        writing.write(
            batches,
            file,
            path,
            files.delimiter(schema),
            iter if shuffle_key is None else arrange,
            raw if objects.is_json_lines(path) else None,
        )
        _check_out(path)
        sidecar.write(rewriter.manifest.to_bytes())


def randomize(
    table: Any,
    *,
    epsilon: float,
    classes: Classes | None = None,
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
    composition: str | None = None,
    noise_seed: int | None = None,
    encoding: str | None = None,
    allow: Sequence[str] = (),
    progress: bool = False,
) -> Release:
    """Replaces a table's labels by noisy ones, so that the table can be handed to a partner.

    The noisy labels have pure (delta = 0) label differential privacy. The other columns are not
    protected, and one that gives the labels away is refused.

    This machine remembers the release. The same table with the same settings gets the same noisy
    labels again. Any other export of these labels is refused, unless one ledger counts both.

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
      keep_order: Do not shuffle. It is refused if the order follows the labels.
      drop: Columns to leave out.
      allow_unlabelled: Let empty labels through as empty. Which rows those are is then public.
      id: The column that names each row. With a ledger, a row is randomized only once.
      group: The column that names each row's person, for a guarantee for each person.
      max_rows_per_group: The most labelled rows of one person; by default, 1. Further rows go out
        without a label.
      ledger: A file that adds up the privacy cost of all releases, and refuses to pass its budget.
      budget: The total epsilon, or `Budget`, of a new ledger.
      composition: How a new ledger adds its releases up; see `fit`.
      noise_seed: Fixes the noise, for research. The guarantee is then marked as not secret:
        whoever guesses the seed can remove the noise.
      encoding: The encoding of a text file, if it is not UTF-8 and has no byte order mark.
      allow: The names of refusals to overrule; see `fit`.
      progress: Whether to say on standard error what these labels have cost in all.
    """
    allowed = Allowed.of(allow)
    hosts.check_alone("randomize", allowed)
    cap = caps.check_cap(group, max_rows_per_group)
    drop = [drop] if isinstance(drop, str) else drop
    space = label_readers.chosen(
        classes=classes, range=range, pair=pair, chosen=chosen, rejected=rejected
    )
    if space is None:
        raise errors.SettingsError(
            "Say what the labels are, with --classes, --range, --pair, or --chosen and "
            "--rejected. That is public, so it is never read from them."
        )
    form = forms.of(space, label, drop)
    book = ledger_file.LedgerFile.at(ledger, budget, composition, allowed)
    key = randomness.noise_key(noise_seed)
    manifest = form.manifest(
        mechanism,
        errors.positive("epsilon", epsilon),
        secret_noise=randomness.is_secret(key),
        max_rows_per_group=cap,
        keeps_order=bool(keep_order),
    )
    randomizer = manifest.randomizer
    path = None if out is None else Path(out)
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

    rows = files.read(table, encoding=encoding)
    files.check_visible(rows, allowed)
    rows = form.read(rows, allowed, bool(keep_order))
    found = survey(
        rows,
        form.space,
        label=form.label,
        drop=drop,
        id=id,
        group=group,
        allow_unlabelled=allow_unlabelled,
    )
    manifest = dataclasses.replace(manifest, label=found.label)
    unprotected = [n for n in found.unprotected_names if n not in (manifest.pair or ())]
    files.check_names([*found.unprotected_names, *manifest.columns])
    is_text = path is not None and not (
        objects.is_json_lines(path) or files.is_parquet(path)
    )
    if is_text:
        writing.check_text(found.schema.empty_table().select(found.kept))
    form.check(rows, found, manifest, allowed)
    if found.groups is not None:
        caps.check_use(found.groups[found.true_labels >= 0], max_rows_per_group)

    about = {
        "command": "randomize",
        "mechanism": manifest.mechanism,
        **form.space.describe(),
        "cap": cap,
        "group": group and files.key(group),
        "label": files.key(found.label),
        "unprotected": sorted(filter(None, map(files.key, unprotected))),
    }
    known = None
    if id is not None and found.ids is not None:
        known = (
            f"{form.question(found)} by {files.key(id)}",
            series.Rows(
                found.ids,
                found.groups,
                form.contents(rows),
                files.without(rows, [id, found.label]),
                series.are_consecutive(rows[files.find(rows.column_names, id)]),
            ),
        )
    if book is not None:
        book.check_columns(unprotected, "--drop")
    concerns = _concerns(manifest, book)
    if is_text:
        _warn_of_formulas(found)
    for concern in concerns:
        warnings.warn(concern, errors.PrivacyWarning, stacklevel=2)

    with history.locked():
        past = history.History.of(rows, found.true_labels, form.space, found.label)
        export = drawing.Export(found, manifest, randomizer, about, book, known)
        drawn, entry, balance = drawing.draw(export, past, key, allowed)
    past.say_total(entry, ConsoleProgress(progress))

    def release_of(batch: pa.Table, start: int) -> series.Drawn:
        own = slice(start, start + len(batch))
        return series.Drawn(
            form.settled(batch, drawn.release[own]), drawn.has_label[own]
        )

    held = collections.deque(
        pa.Table.from_batches([batch]) for batch in rows.to_batches()
    )
    del rows, known, export  # So that the table is freed as its copy is made.
    rewriter = rewriting.Rewriter(manifest, found, release_of, is_text)
    batches = form.written(rewriter(_drained(held)))
    shuffle_key = None if keep_order else randomness.named_key(key, "shuffle")
    written = None
    if path is None:
        written = pa.concat_tables(rewriting.arranged(shuffle_key, batches))
    else:
        _write(batches, shuffle_key, rewriter, path)
    release = Release(
        rewriter.manifest,
        written,
        unprotected,
        drawn.reused,
        balance,
        sources.name_of(table),
        history.today(),
        allowed.names,
        concerns,
    )
    if path is not None:
        storage.write_bytes(statement_path(path), release.statement.encode())
    # If this fails, the next export of the table repeats this one, which is safe.
    with contextlib.suppress(errors.StorageError):
        past.record(dataclasses.replace(entry, is_finished=True))
    return release
