"""Reads a whole table once before anything is released, so that bad input costs nothing."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import cells, files, labels, spans, writing
from labeldp_jax.errors import DataError
from labeldp_jax.labels import LabelSpace


class Survey(NamedTuple):
    """The table's own names for the columns asked about, and what the rows hold.

    Attributes:
      kept: The places of the columns that go out, the label's among them.
      formulas: How many cells a spreadsheet would run, in each such column that goes out.
      true_labels: With `ids` and `groups`, gathered only if one of those is asked for.
    """

    schema: pa.Schema
    label: str
    kept: list[int]
    formulas: dict[str, int]
    rows: int
    labelled: int
    true_labels: np.ndarray | None
    ids: np.ndarray | None
    groups: np.ndarray | None


def _counts_up(column: pa.ChunkedArray) -> bool:
    values = cells.numbers(cells.tidy(column[:1000].combine_chunks()), ".")
    return bool((np.diff(values) > 0).all())


def _could_count_up(column: pa.ChunkedArray) -> bool:
    """Tells whether the cells are whole numbers that count up in some order."""
    if len(pc.unique(column)) < len(column):
        return False
    values = np.sort(cells.numbers(cells.tidy(column.combine_chunks()), "."))
    return bool((np.diff(values) > 0).all() and (values == values.round()).all())


def counters(table: pa.Table, found: Survey, *, is_in_parts: bool) -> list[str]:
    """Returns the columns that go out and seem to number the rows.

    Args:
      is_in_parts: Whether the rows come from a folder. The labels may then have
        decided their order, so it is not looked at.
    """
    if len(table) < 20:
        return []
    is_counter = _could_count_up if is_in_parts else _counts_up
    kept = table.select(found.kept)
    return [
        name
        for name, column in zip(kept.column_names, kept.columns, strict=True)
        if name != found.label and files.holds_text(column.type) and is_counter(column)
    ]


def survey(
    batches: Iterable[pa.Table],
    space: LabelSpace,
    *,
    label: str | None,
    drop: Sequence[str],
    id: str | None,
    group: str | None,
    allow_unlabelled: bool,
) -> Survey:
    """Checks every label, id and group."""
    rows = labelled = 0
    formulas: collections.Counter[str] = collections.Counter()
    parts: dict[str, list[np.ndarray]] = {"labels": [], "id": [], "group": []}
    for batch in batches:
        if not rows:
            first, names = batch, batch.column_names
            label = space.find(batch, label)
            labels.check_header(label, space.spellings)
            keys = {
                role: files.find(names, name)
                for role, name in (("id", id), ("group", group))
                if name is not None
            }
            dropped = {files.key(files.find(names, name)) for name in drop}
            if label in keys.values() or files.key(label) in dropped:
                raise DataError(
                    f"The label {label.strip()!r} cannot be an id, a group or dropped."
                )
            kept = [p for p, name in enumerate(names) if files.key(name) not in dropped]
            others = [p for p in kept if names[p] != label]
        space.check_cells(batch, str(label))
        if keys or dropped:  # No cell may carry one of those into another row.
            spans.check_any_column(batch)
        found = space.encode_cells(
            batch, str(label), allow_empty=allow_unlabelled, first_row=rows + 1
        )
        labelled += int((found != labels.UNLABELLED).sum())
        for role, name in keys.items():
            parts[role].append(labels.identifiers(batch[name], name, rows + 1))
        if keys:
            parts["labels"].append(found)
        for place in others:
            if (is_formula := writing.is_formula(batch.column(place))) is not None:
                formulas[names[place]] += pc.sum(is_formula).as_py()
        rows += len(batch)

    true_labels, ids, groups = (
        np.concatenate(part) if part else None for part in parts.values()
    )
    if ids is not None:
        order = np.argsort(ids, kind="stable")
        if len(same := np.flatnonzero(np.diff(ids[order]) == 0)):
            raise DataError(
                f"Rows {order[same[0]] + 1} and {order[same[0] + 1] + 1} have the same {id}. An id "
                "names one row; for a person's several rows, use --group."
            )
    return Survey(
        first.schema,
        str(label),
        kept,
        formulas,
        rows,
        labelled,
        true_labels,
        ids,
        groups,
    )
