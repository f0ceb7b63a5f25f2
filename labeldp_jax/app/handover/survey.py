"""Checks a whole table before anything is released, so that bad input costs nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.label_readers import LabelReader
from labeldp_jax.data.tables import files, labels, multiline, writing
from labeldp_jax.errors import DataError


class Survey(NamedTuple):
    """The table's own names for the columns asked about, and what the rows hold.

    Attributes:
      kept: The places of the columns that go out, the label's among them.
      formulas: How many cells a spreadsheet would run, in each such column that goes out.
      true_labels: Each row's encoded label, or `UNLABELLED`.
    """

    schema: pa.Schema
    label: str
    kept: list[int]
    formulas: dict[str, int]
    true_labels: np.ndarray
    ids: np.ndarray | None
    groups: np.ndarray | None

    @property
    def unprotected(self) -> list[int]:
        """The places of the columns that go out as they are."""
        names = self.schema.names
        return [place for place in self.kept if names[place] != self.label]

    @property
    def unprotected_names(self) -> list[str]:
        """The names of the columns that go out as they are."""
        return [self.schema.field(place).name for place in self.unprotected]


def survey(
    table: pa.Table,
    space: LabelReader,
    *,
    label: str | None,
    drop: Sequence[str],
    id: str | None,
    group: str | None,
    allow_unlabelled: bool,
) -> Survey:
    """Checks every label, id and group."""
    names = table.column_names
    label = space.find(table, label)
    labels.check_header(label, space.spellings)
    id, group = (
        None if name is None else files.find(names, name) for name in (id, group)
    )
    dropped = {files.key(files.find(names, name)) for name in drop}
    if label in (id, group) or files.key(label) in dropped:
        raise DataError(
            f"The label {label.strip()!r} cannot be an id, a group or dropped."
        )
    space.check_cells(table, label)
    if dropped or (id, group) != (
        None,
        None,
    ):  # No cell may carry those into another row.
        multiline.check_any_column(table)
    true_labels = space.encode_cells(table, label, allow_empty=allow_unlabelled)
    ids, groups = (
        None if name is None else labels.identifiers(table[name], name)
        for name in (id, group)
    )
    if ids is not None and (repeat := labels.repeated_id(ids, str(id))):
        raise DataError(repeat)

    kept = [place for place, name in enumerate(names) if files.key(name) not in dropped]
    formulas = {
        names[place]: pc.sum(is_formula).as_py()
        for place in kept
        if names[place] != label
        and (is_formula := writing.is_formula(table.column(place))) is not None
    }
    return Survey(table.schema, label, kept, formulas, true_labels, ids, groups)
