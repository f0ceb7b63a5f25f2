"""The label reader: the one path by which a command takes labels from a user's data.

`fit`, `evaluate`, `randomize` and the estimators all call `read`, so a check that stands here
guards them all.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike
from scipy import sparse

from labeldp_jax import array_ops, data
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.data.label_readers import LabelReader, PairReader
from labeldp_jax.data.tables import cells, files, labels, multiline
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.refusals import NOTHING, Allowed

_Array = TypeVar("_Array", np.ndarray, sparse.csr_array)

Votes = ArrayLike | os.PathLike[str]
"""[rows, classes] of teachers' votes, or their .npy file."""


class Labelled(NamedTuple):
    """The labels of a split, and which of its rows have one.

    Attributes:
      y: [labelled rows, ...] of encoded labels, or of a release.
      has_label: bool[rows]; None if every row has one.
      column: The name of the labels' column, if they were in a table.
      groups: uint64[rows] of each row's person, if there are groups.
    """

    y: np.ndarray
    has_label: np.ndarray | None = None
    column: str | None = None
    groups: np.ndarray | None = None

    @property
    def num_rows(self) -> int:
        """The number of rows, with or without a label."""
        return len(self.y if self.has_label is None else self.has_label)

    def of(self, array: np.ndarray) -> np.ndarray:
        """Returns the rows of `array` that have a label."""
        if self.has_label is None or self.has_label.all():
            return array
        return array_ops.take(array, np.flatnonzero(self.has_label))

    def of_all(self) -> np.ndarray:
        """Returns [rows] of labels, with `UNLABELLED` for the rows without."""
        if self.has_label is None:
            return self.y
        spread = np.full(self.num_rows, labels.UNLABELLED, self.y.dtype)
        spread[self.has_label] = self.y
        return spread

    def of_table(self, x: object) -> pa.Table | None:
        """Returns the rows of a table that have a label; None for other features."""
        if not isinstance(x, pa.Table):
            return None
        if self.has_label is None or self.has_label.all():
            return x
        return x.filter(self.has_label)

    def of_optional(self, array: _Array | None) -> _Array | None:
        """Returns the rows of an array that have a label, or None for None."""
        return None if array is None else self.of(array)

    def of_features(self, x: np.ndarray, part: str = "") -> np.ndarray:
        """Returns the rows of `x` that have a label. Raises if none has, or the counts differ."""
        x = self.of(x)
        if len(x) != len(self.y):
            raise DataError(
                f"Got {len(x)} rows of {part}features and {len(self.y)} labels; each row needs one."
            )
        if not len(x):
            raise DataError(f"No {part}row has a label.")
        return x

    def of_groups(self) -> np.ndarray | None:
        """Returns uint64[labelled rows] of their people, if there are groups."""
        return self.of_optional(self.groups)

    def unbiased(self, manifest: Manifest, space: LabelReader) -> "Labelled":
        """Returns a release as the estimates that `space.score_release` takes."""
        return self._replace(y=manifest.unbiased(self.y, space))


def column_or_labels(y: ArrayLike | None) -> tuple[str | None, ArrayLike | None]:
    """Splits a user's `y` into the name of a column and the labels. At most one is there."""
    return (y, None) if isinstance(y, str) else (None, y)


def with_labels(split: data.Split, y: ArrayLike | None) -> data.Split:
    """Returns the split with any labels that came apart from it. `read` converts them."""
    return split if y is None else split._replace(y=cast(np.ndarray, y))


def name_of_series(y: object) -> str | None:
    """Returns the name of labels that are a pandas or polars Series."""
    name = getattr(y, "name", None)
    return name if isinstance(name, str) and name else None


def check_sides(
    split: data.Split,
    column: str | None,
    space: LabelReader,
    unread: Sequence[str],
    allowed: Allowed,
    remedy: str = "",
) -> None:
    """For a table of pairs as it came: raises if another column tells which side won.

    Args:
      unread: The columns that no model reads.
      remedy: The flag that leaves a column out, if there is one.
    """
    if not (isinstance(space, PairReader) and isinstance(split.x, pa.Table)):
        return
    pairing = space.pairing
    if split.y is None and pairing.columns and pairing.spellings is not None:
        # The check takes the labels' column out by itself.
        label = files.find_label(split.x.column_names, column)
        unread = [name for name in unread if files.key(name) != files.key(label)]
    space.check_side(split, column, unread, allowed, remedy=remedy)


def arranged(
    split: data.Split,
    column: str | None,
    space: LabelReader,
    manifest: Manifest | None = None,
) -> tuple[data.Split, str | None]:
    """Returns the rows in a layout that tells no label, and the column of their labels.

    Only pairs are changed: their two items are put in a canonical order.
    """
    is_table = isinstance(split.x, pa.Table)
    if is_table and manifest is not None:
        # A cell of a randomized table has no true label to swallow.
        split = split._replace(x=multiline.unchecked(split.x))
    return space.arranged(split, column)


def read(
    split: data.Split,
    column: str | None,
    space: LabelReader,
    *,
    manifest: Manifest | None = None,
    group: object = None,
    row_bound: Sequence[str] = (),
    allow_unlabelled: bool = False,
    allowed: Allowed = NOTHING,
    decimal: str | None = None,
    part: str = "",
) -> Labelled:
    """Reads, checks and encodes the labels and the groups of an `arranged` split.

    Args:
      column: The column of the labels. By default they are the split's own, or in the one
        column with a usual name for them.
      manifest: If the labels are randomized already, what describes and verifies them.
      group: Each row's person, or the name of that column.
      row_bound: Further columns, such as ids, whose cells must not stray into another row.
      decimal: The decimal mark of labels that come apart from a table, as text.
      part: Begins the words for these data in a message, as "test " does.
    """
    if manifest is not None:
        return _read_release(split, column, manifest, allowed)
    if split.y is not None:
        if column is not None:
            raise DataError("Only a table has a column of labels.")
        labelled = Labelled(space.encode(split.y, name=f"{part}label", decimal=decimal))
    elif isinstance(split.x, pa.Table):
        column = space.find(split.x, column)
        space.check_cells(split.x, column)
    else:
        raise DataError(
            f"The {part}data have no labels. Give them as y, or in a table. In an .npz, name "
            "them y; put images in a folder a class."
        )
    bound = [*row_bound, group] if isinstance(group, str) else row_bound
    if bound:
        _check_row_bound(split.x, bound, column)
    if column is not None:
        labelled = _read_column(split.x, column, space, allow_unlabelled)
    if group is None:
        return labelled
    return labelled._replace(groups=_groups_of(split.x, group, labelled.num_rows))


def read_votes(
    votes: Votes, x: object, column: str | None, space: LabelReader
) -> Labelled:
    """Returns [rows, classes] of teachers' votes. The labels in any `column` are not read."""
    if column and isinstance(x, pa.Table):
        column = files.find(x.column_names, column)
    counts = data.read_votes(votes)
    if counts.shape[1] != space.outputs:
        raise DataError(f"The votes need a column for each of {space.outputs} classes.")
    return Labelled(counts, column=column)


def blank(split: data.Split, column: str | None, group: object) -> Labelled:
    """Returns blank labels for rows whose own another party holds. Only test rows have `column`."""
    if split.y is not None or columns_named(split.x, [column] if column else []):
        raise DataError(
            "With --exchange the labels are the other party's, so leave them out of the data."
        )
    rows = len(split.x)
    groups = None if group is None else _groups_of(split.x, group, rows)
    return Labelled(np.zeros(rows, np.int32), groups=groups)


def _check_row_bound(table: pa.Table, names: Sequence[str], label: str | None) -> None:
    """Raises if one of these columns is the label's, or a cut cell may hold another row's."""
    keys = {files.key(files.find(table.column_names, name)) for name in names}
    if label is not None and files.key(label) in keys:
        raise DataError(
            f"The label {label.strip()!r} cannot be an id, a group or dropped."
        )
    multiline.check_any_column(table)


def _read_column(
    table: pa.Table, column: str, space: LabelReader, allow_unlabelled: bool
) -> Labelled:
    encoded = space.encode_cells(table, column, allow_empty=allow_unlabelled)
    has_label = encoded != labels.UNLABELLED
    if has_label.all():
        return Labelled(encoded, None, column)
    return Labelled(encoded[has_label], has_label, column)


def _groups_of(x: pa.Table, group: object, num_rows: int) -> np.ndarray:
    """Returns uint64[rows] of hashes of each row's person."""
    if isinstance(group, str):
        name = files.find(x.column_names, group)
        return labels.identifiers(x[name], name)
    people = np.asarray(group)
    if people.shape != (num_rows,):
        raise DataError(
            "group must be the name of a column, or hold a value for each row."
        )
    return labels.identifiers(pa.chunked_array([people]), "group")


def _read_release(
    split: data.Split, column: str | None, manifest: Manifest, allowed: Allowed
) -> Labelled:
    if column is not None and files.key(column) != files.key(manifest.label):
        raise DataError(
            f"The manifest is for the column {manifest.label!r}, not {column!r}."
        )
    table = split.x if split.y is None else with_release(split.x, split.y, manifest)
    if not isinstance(table, pa.Table):
        raise DataError("Only a table has a column of labels, or a manifest.")
    return Labelled(*manifest.decode(table, allowed), manifest.label)


def with_release(x: object, y: ArrayLike, manifest: Manifest) -> pa.Table:
    """Returns the released labels `y` as a table, with any columns of `x` to verify them by."""
    if not manifest.is_one_column:
        raise SettingsError(
            f"A release by {manifest.mechanism} has a column for each class, and no single "
            "label. Give its whole table, or ask for a release by rr."
        )
    column = files.read({manifest.label: np.asarray(y).ravel()})
    if not data.is_table(x):
        return column
    table = files.read(x)
    if len(table) != len(column):
        raise DataError("Each row of features needs one label.")
    same = columns_named(table, [manifest.label])
    return table.drop_columns(same).append_column(manifest.label, column[0])


def columns_named(x: object, wanted: Sequence[str]) -> list[str]:
    """Returns a table's own names for those of the `wanted` columns that it has."""
    keys = {*map(files.key, wanted)}
    return [name for name in getattr(x, "column_names", ()) if files.key(name) in keys]


def check_ids(table: pa.Table, id: str, allowed: Allowed) -> None:
    """Raises if an id has several rows, which the guarantee would not protect together."""
    ids = cells.tidy(table[files.find(table.column_names, id)].combine_chunks())
    codes = pc.dictionary_encode(ids).indices.fill_null(-1).to_numpy()
    rows = np.flatnonzero(codes >= 0)
    if repeat := labels.repeated_id(codes[rows], id, rows):
        allowed.refuse("repeated-ids", repeat)
