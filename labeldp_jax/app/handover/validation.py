"""Validation of a whole table before anything is released, so that bad input costs nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import data
from labeldp_jax.app import label_reading
from labeldp_jax.data.label_readers import LabelReader
from labeldp_jax.data.tables import files, labels
from labeldp_jax.errors import DataError


class ValidTable(NamedTuple):
    """The columns of a table that passed validation, and its labels, ids and groups.

    Attributes:
      label: The table's own name for the column of the labels.
      kept: The places of the columns that go out, the label's among them.
      true_labels: [rows] of encoded labels, with `UNLABELLED` for none.
      ids: uint64[rows] of hashes, if there are ids.
      groups: uint64[rows] of hashes, if there are groups.
    """

    schema: pa.Schema
    label: str
    kept: list[int]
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


def validate(
    table: pa.Table,
    space: LabelReader,
    *,
    label: str | None,
    drop: Sequence[str],
    id: str | None,
    group: str | None,
    allow_unlabelled: bool,
) -> ValidTable:
    """Reads and checks every label, id and group."""
    names = table.column_names
    # The header goes out, so not even a name that the user meant may be a class.
    labels.check_header(space.find(table, label), space.spellings)
    labelled = label_reading.read(
        data.Split(table, None),
        label,
        space,
        group=group,
        row_bound=drop if id is None else [id, *drop],
        allow_unlabelled=allow_unlabelled,
    )
    assert labelled.column is not None
    ids = None
    if id is not None:
        id = files.find(names, id)
        ids = labels.identifiers(table[id], id)
        if repeat := labels.repeated_id(ids, id):
            raise DataError(repeat)
    dropped = {files.key(files.find(names, name)) for name in drop}
    kept = [place for place, name in enumerate(names) if files.key(name) not in dropped]
    return ValidTable(
        table.schema, labelled.column, kept, labelled.of_all(), ids, labelled.groups
    )
