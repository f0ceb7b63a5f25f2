"""Local label DP for a table: `randomize` copies it with noisy labels for the true ones."""

import collections
import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax import accounting, data, errors, randomness, storage
from labeldp_jax.app.handover import drawing, forms, rewriting, series
from labeldp_jax.app.handover import manifest as manifests
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.handover.release import Release, statement_path
from labeldp_jax.app.handover.validation import ValidTable, validate
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import folders, history, people, private_run, statement
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.app.run.folders import PathLike
from labeldp_jax.app.run.ids import Ids, are_consecutive
from labeldp_jax.app.run.ledger_file import LedgerFile, balance, public_totals
from labeldp_jax.base import Json
from labeldp_jax.data import label_readers, sources
from labeldp_jax.data.tables import files, names, objects, writing
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts
from labeldp_jax.storage.drafts import drafted_with_sidecar

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")


def _check_out(out: Path) -> None:
    """Raises unless `out` names a new table in a folder that can be written to."""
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


def _is_delimited(out: Path | None) -> bool:
    """Tells whether the release goes to a CSV or TSV file, which a spreadsheet may open."""
    return out is not None and not (objects.is_json_lines(out) or files.is_parquet(out))


def _warn_of_formulas(table: pa.Table, valid: ValidTable) -> None:
    counts = {
        table.field(place).name: pc.sum(is_formula).as_py()
        for place in valid.unprotected
        if (is_formula := writing.is_formula(table.column(place))) is not None
    }
    if counts:
        warnings.warn(
            f"Cells that a spreadsheet would run, {sum(counts.values()):,} in "
            f"{names.listed(sorted(counts))}, go out with an apostrophe in front. "
            "To hand them over exactly, write Parquet.",
            errors.DataWarning,
            stacklevel=3,
        )


def _concerns(manifest: Manifest) -> list[str]:
    """Returns a warning if the noise hides next to nothing. It depends on no label."""
    if manifest.weakness is None:
        return []
    return [
        f"At epsilon {manifest.epsilon:g} the labels are practically unchanged: "
        f"{manifest.weakness}."
    ]


def _ledger_details(
    manifest: Manifest,
    space: label_readers.LabelReader,
    group: str | None,
    unprotected: Sequence[str],
) -> Json:
    """Returns what a ledger keeps of an export. A repeat of it must have the same."""
    return {
        "mechanism": manifest.mechanism,
        **space.describe(),
        "cap": manifest.max_rows_per_group,
        "group": group and files.key(group),
        "label": files.key(manifest.label),
        "unprotected": sorted(filter(None, map(files.key, unprotected))),
    }


def _series(
    table: pa.Table, valid: ValidTable, form: forms.InColumn, id: str | None
) -> series.Series | None:
    """Returns the series that an export with ids belongs to."""
    if id is None or valid.ids is None:
        return None
    ids = Ids(
        files.key(id),
        valid.ids,
        valid.groups,
        files.without(table, [id, valid.label]),
        are_consecutive(table[files.find(table.column_names, id)]),
    )
    name = f"{form.secret_name(valid)} by {files.key(id)}"
    return series.Series(name, ids, form.contents(table))


def _drained(held: collections.deque[pa.Table]) -> Iterator[pa.Table]:
    """Yields the batches, and lets go of each as it is used."""
    while held:
        yield held.popleft()


def _write(
    batches: Iterator[pa.Table],
    shuffle_key: jax.Array | None,
    rewriter: rewriting.Rewriter,
    path: Path,
) -> None:
    """Writes the table and its manifest, or neither."""
    schema = rewriter.table.schema
    raw = {*objects.raw_columns(schema)} - {rewriter.table.label}
    arrange = functools.partial(rewriting.shuffled, shuffle_key, rewriter.batch_rows)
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
    table: object,
    label: str | None = None,
    *,
    epsilon: float,
    classes: Classes | None = None,
    range: tuple[float, float] | None = None,
    pair: Sequence[str] | None = None,
    chosen: str | None = None,
    rejected: str | None = None,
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
    decimal: str | None = None,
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
      label: The column of the labels, unless one is named label, target, class or y.
      epsilon: The privacy budget that the release spends.
      classes: The public class set.
      range: In place of `classes`, the public bounds of labels that are numbers. Labels are
        clipped to them, and go out as unbiased numbers, which may lie far outside.
      pair: In place of `classes`, two columns, of which the label names the preferred one. They
        go out as the columns chosen and rejected, with some pairs swapped.
      chosen: With `rejected`, in place of `pair` and a label: the column of preferred items.
      rejected: The column of the other items; see `chosen`.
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
      decimal: The decimal mark, "." or ",", of labels that can be read with either.
      allow: The names of refusals to overrule; see `fit`.
      progress: Whether to say on standard error what these labels have cost in all.
    """
    allowed = Allowed.of(allow)
    hosts.check_alone("randomize", allowed)
    cap = people.check_cap(group, max_rows_per_group)
    if not isinstance(label, str | None):
        raise errors.SettingsError(
            "randomize takes the name of the labels' column. Put the labels in the table."
        )
    drop = [drop] if isinstance(drop, str) else drop
    space = label_readers.from_options(
        classes=classes, range=range, pair=pair, chosen=chosen, rejected=rejected
    )
    if space is None:
        raise errors.SettingsError(
            "Say what the labels are, with --classes, --range, --pair, or --chosen and "
            "--rejected. That is public, so it is never read from them."
        )
    form = forms.of(space, label, drop)
    ledger_file = LedgerFile.at(ledger, budget, composition, allowed)
    noise_key = randomness.noise_key(noise_seed)
    epsilon = errors.positive("epsilon", epsilon)
    manifest = dataclasses.replace(
        form.manifest(mechanism, epsilon, randomness.is_secret(noise_key)),
        max_rows_per_group=cap,
        keeps_order=bool(keep_order),
    )
    # This refuses an unknown mechanism before a long file is read.
    _ = manifest.randomizer
    path = None if out is None else Path(out)
    if id is not None and ledger_file is None:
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

    rows = files.read(table, encoding=encoding, decimal=decimal)
    files.check_visible(rows, allowed)
    rows = form.read(rows, allowed, bool(keep_order))
    valid = validate(
        rows,
        form.space,
        label=form.label,
        drop=drop,
        id=id,
        group=group,
        allow_unlabelled=allow_unlabelled,
    )
    manifest = dataclasses.replace(manifest, label=valid.label)
    unprotected = [n for n in valid.unprotected_names if n not in (manifest.pair or ())]
    files.check_names([*valid.unprotected_names, *manifest.columns])
    is_delimited = _is_delimited(path)
    if path is None or files.is_parquet(path):
        outgoing = writing.for_parquet(rows, valid.unprotected, form.twins)
    else:
        outgoing = writing.for_text(rows, valid.unprotected)
    form.check(rows, valid, manifest, allowed)
    if valid.groups is not None:
        labelled_groups = valid.groups[valid.true_labels >= 0]
        people.check_default_cap(labelled_groups, max_rows_per_group)

    in_series = _series(rows, valid, form, id)
    with history.locked():
        run = private_run.PrivateRun(
            command="randomize",
            planned=PlannedGuarantee(manifest.guarantee, rows_per_person=cap),
            noise_key=noise_key,
            history=history.History.of(
                rows, valid.true_labels, form.space, valid.label
            ),
            ledger_file=ledger_file,
            details=_ledger_details(manifest, form.space, group, unprotected),
            ids=in_series.ids if in_series else None,
        )
        concerns = run.check(unprotected, "--drop", may_be_paid=True)
        concerns += _concerns(manifest)
        if is_delimited:
            _warn_of_formulas(rows, valid)
        private_run.warn(concerns)
        export = drawing.Export(valid, manifest, run, in_series)
        noisy, entry = drawing.draw(export, allowed)
        spent = balance(public_totals(ledger_file.stored())) if ledger_file else None
    run.history.say_total(entry, ConsoleProgress(progress))

    held = collections.deque(
        pa.Table.from_batches([batch]) for batch in outgoing.to_batches()
    )
    valid = valid._replace(schema=outgoing.schema)
    size = writing.batch_rows(outgoing.select(valid.unprotected))
    del rows, outgoing, export  # So that the table is freed as its copy is made.
    rewriter = rewriting.Rewriter(
        manifest, valid, noisy, form.settled, is_delimited, size
    )
    batches = form.written(rewriter(_drained(held)), size)
    shuffle_key = None if keep_order else randomness.named_key(noise_key, "shuffle")
    in_memory = None
    if path is None:
        in_memory = pa.concat_tables(rewriting.shuffled(shuffle_key, size, batches))
    else:
        _write(batches, shuffle_key, rewriter, path)
    release = Release(
        manifest=rewriter.manifest,
        table=in_memory,
        unprotected=unprotected,
        reused=noisy.reused,
        balance=spent,
        source=sources.name_of(table),
        date=history.today(),
        allowed=allowed.names,
        warnings=tuple(concerns),
    )
    if path is not None:
        storage.write_bytes(statement_path(path), release.statement.encode())
    # If this fails, the next export of the table repeats this one, which is safe.
    with contextlib.suppress(errors.StorageError):
        run.history.record(dataclasses.replace(entry, is_finished=True))
    return release
