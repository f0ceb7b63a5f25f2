"""The table of predictions: its columns, and which files it may replace."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from labeldp_jax import storage
from labeldp_jax._exports import Deferred
from labeldp_jax.data.images import Images
from labeldp_jax.data.tables import files, objects, parquet, sheets, writing
from labeldp_jax.errors import DataError, DataWarning, StorageError
from labeldp_jax.labels.class_values import match_labels

if TYPE_CHECKING:
    from labeldp_jax import randomness
else:
    randomness = Deferred("labeldp_jax.randomness")


def _is_ours(path: Path, has_classes: bool) -> bool:
    """Tells whether a file is empty or holds earlier predictions.

    Their header has `prediction`, two or more of any `p_CLASS`, and at most one id.
    """
    if path.stat().st_size == 0:
        return True
    with contextlib.closing(files.batches(path)) as batches:  # type: ignore[type-var]
        first, *others = next(batches).column_names
    classes = others[: max(2, len(others) - 1)]
    are_classes = len(classes) > 1 and all(name.startswith("p_") for name in classes)
    return first == "prediction" and (
        are_classes or (not has_classes and len(others) < 2)
    )


def check_path(path: Path, inputs: Iterable[object], classes: np.ndarray) -> None:
    """Raises if `path` is of another format, an input, or any file but earlier predictions."""
    if objects.is_json_lines(path) or sheets.is_workbook(path):
        raise StorageError(f"End the name {path.name} in .csv, .tsv or .parquet.")
    storage.check_replaceable(path, inputs, lambda p: _is_ours(p, len(classes) > 0))


def _names(classes: np.ndarray) -> list[str]:
    return ["prediction", *(f"p_{value}" for value in classes)]


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Spells numbers with all their digits, and keeps a spreadsheet from running text."""
    text = column.cast(pa.string())
    if not pa.types.is_floating(column.type):
        return writing.inert_column(text)
    cells = (f"{Decimal(c):f}" if c and "e" in c else c for c in text.to_pylist())
    return pa.chunked_array([pa.array(cells, pa.string())])


def ids(x: object, id: str | None, classes: np.ndarray, path: Path) -> pa.Table | None:
    """Returns the column that names the rows of `x`, as it came."""
    if id is None:
        return None
    if isinstance(x, pa.Table):
        column = x[files.find(x.column_names, id)]
    elif id == "file" and isinstance(x, Images):
        column = pa.chunked_array([[*map(str, x.names)]])
    else:
        raise DataError(
            f"These data have no column {id!r}; a folder of images has 'file'."
        )
    if files.key(id) in map(files.key, _names(classes)):
        raise DataError(
            f"The predictions have a column {id!r} of their own. Rename the id's column."
        )
    if not (files.is_parquet(path) or files.holds_text(column.type)):
        raise DataError(
            f"The id {id!r} holds {column.type}, which has no form as text. Choose "
            "another id, or write a .parquet file."
        )
    return pa.table({id: column})


def _is_in_label_order(
    x: object, classes: np.ndarray, is_label: Callable[[str], bool]
) -> bool:
    """Tells whether the rows were read from a folder for each label, one after another."""
    if isinstance(x, Images):
        folders = {name.parts[0] for name in x.names if len(name.parts) > 1}
        return len(classes) > 0 and bool((match_labels([*folders], classes) >= 0).any())
    return isinstance(x, pa.Table) and any(map(is_label, parquet.partitions(x.schema)))


def in_safe_order(
    x: object, id: str | None, classes: np.ndarray, is_label: Callable[[str], bool]
) -> object:
    """Returns the rows, shuffled in secret if their order is that of their labels.

    Args:
      is_label: Tells, from its name, whether a column may hold the labels.
    """
    # The paths of images name their folders anyway.
    has_paths = isinstance(x, Images) and id is not None
    if has_paths or not _is_in_label_order(x, classes, is_label):
        return x
    if id is None:
        warnings.warn(
            "The rows lie in a folder for each label, so the predictions are shuffled. To match "
            "them with the rows, give --id.",
            DataWarning,
            stacklevel=3,
        )
    assert isinstance(x, Images | pa.Table)
    order = randomness.permutation(randomness.secret_key(), len(x))
    if isinstance(x, Images):
        return dataclasses.replace(x, paths=tuple(x.paths[row] for row in order))
    return x.take(order)


def write(
    path: Path, classes: np.ndarray, predicted: np.ndarray, ids: pa.Table | None
) -> None:
    """Writes one row for each row of probabilities; or without classes, for each number."""
    if len(classes):
        likeliest = pa.chunked_array([classes.tolist()]).take(predicted.argmax(-1))
        columns = [likeliest, *predicted.T.astype(np.float32)]
    else:
        columns = [pa.chunked_array([predicted])]
    names = _names(classes)
    if ids is not None:
        columns.append(ids.column(0))
        names += ids.column_names
    if not files.is_parquet(path):
        for place in [0] if ids is None else [0, -1]:
            columns[place] = _as_text(columns[place])
        names = [writing.inert(name) for name in names]
    with storage.drafted(path) as file:
        writing.write(writing.evenly([pa.table(columns, names)]), file, path)
