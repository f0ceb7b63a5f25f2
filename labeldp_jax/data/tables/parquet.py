"""Parquet: one file, or a folder of parts with any Hive partitions such as year=2024/.

`pyarrow.dataset` would take the first part's schema for all, read the partition 007 as 7, and
hold several times as much in memory.
"""

import json
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from labeldp_jax.data.tables import frames, names
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPLIT = re.compile(
    r"(?:^|/)(train|test|validation|valid|val|dev)(?![a-z])[^=/]*(?:/|$)"
)
FOLDER_MARKER = "_$folder$"
"""Ends the name of an empty file that Hadoop leaves beside each folder."""


def is_parquet(path: Path) -> bool:
    """Tells whether the file's suffix is Parquet's."""
    return path.suffix.lower() in (".parquet", ".pq")


def _is_data(name: str) -> bool:
    """Tells a file or folder from what writers keep beside it, such as _SUCCESS."""
    if name.endswith(FOLDER_MARKER):
        return False
    return "=" in name or not name.startswith((".", "_"))


def _contents(folder: Path) -> tuple[list[Path], int]:
    """Returns the parts by sorted path, and the number of other files."""
    paths: list[Path] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_is_data, folders)
        paths += (Path(parent, name) for name in files if _is_data(name))
    parts = sorted(filter(is_parquet, paths))
    return parts, len(paths) - len(parts)


def is_folder(folder: Path) -> bool:
    """Tells a folder of parts from one of images, which may have a table of metadata."""
    parts, others = _contents(folder)
    return bool(parts) and (len(parts) >= others or is_parquet(folder))


def _split_of(folder: Path, part: Path) -> str | None:
    named = _SPLIT.search(part.relative_to(folder).as_posix().lower())
    return named[1] if named else None


def splits(folder: Path) -> list[str]:
    """Returns the splits that the parts' paths name, as train-00000.parquet and test/ do.

    There are none unless the parts differ in that. They are in the order of their use: for
    training, then for testing.
    """
    found = {_split_of(folder, part) for part in _contents(folder)[0]}
    if len(found) < 2:
        return []
    if None in found or "train" not in found:
        raise DataError(
            f"Some parts in {folder} are named as a split, such as test, but the others are "
            "not all named train. Give a folder for each split."
        )
    return sorted(
        map(str, found), key=lambda name: (name != "train", name != "test", name)
    )


def _partition(folder: Path, part: Path) -> dict[str, str | None]:
    """Returns the cells that a part's path holds. They stay text: 007 is not 7."""
    pairs = (name.partition("=") for name in part.parent.relative_to(folder).parts)
    unquote = urllib.parse.unquote
    return {
        unquote(name): None if value == _NULL_PARTITION else unquote(value)
        for name, equals, value in pairs
        if equals
    }


def partitions(schema: pa.Schema) -> list[str]:
    """Returns the columns by which the rows of a folder were ordered."""
    return json.loads((schema.metadata or {}).get(b"partitions", "[]"))


def file_batches(path: Path) -> Iterator[pa.Table]:
    """Yields the rows of one file."""
    from pyarrow import parquet

    with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        names.check_names(file.schema_arrow.names)
        for batch in file.iter_batches(min(2**17, 2**23 // max(len(file.schema), 1))):
            yield frames.plain(pa.Table.from_batches([batch]))


def _schema(folder: Path, parts: list[Path]) -> pa.Schema:
    """Returns the columns of all the parts, in a form that their order does not change."""
    from pyarrow import parquet

    schemas = []
    for part in parts:
        stored = frames.plain(parquet.read_schema(part).empty_table()).schema
        added = [n for n in _partition(folder, part) if n not in stored.names]
        schemas.append(pa.schema([*stored, *((name, pa.string()) for name in added)]))
    try:
        united = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"The parts in {folder} disagree ({error}). Give each column one type."
        ) from None
    header = names.united(schema.names for schema in schemas)
    names.check_names(header)
    types = (frames.orderless(united.field(name).type) for name in header)
    in_paths = sorted({name for part in parts for name in _partition(folder, part)})
    metadata = {"partitions": json.dumps(in_paths)} if in_paths else None
    return pa.schema(zip(header, types, strict=True), metadata)


def folder_batches(folder: Path, request: Request) -> Iterator[pa.Table]:
    """Yields the rows of every part. A column that a part lacks is missing there."""
    parts, others = _contents(folder)
    if not parts:
        raise DataError(f"{folder} holds no Parquet file. Give a table.")
    if (folder / "_delta_log").exists():
        raise DataError(
            f"{folder} is a Delta table, whose parts may repeat rows. Export it to Parquet."
        )
    # The note gives no count: with one in each partition, it would tell how many classes occur.
    if others:
        request.notes.append(
            f"{folder} has other files than Parquet parts, which were left out. "
            "End a part's name in .parquet."
        )
    if request.split is not None:
        parts = [part for part in parts if _split_of(folder, part) == request.split]
    elif named := splits(folder):
        raise DataError(
            f"{folder} holds the splits {names.listed(named)}. Give the parts of one."
        )
    schema = _schema(folder, parts)
    for part in parts:
        cells = _partition(folder, part)
        for batch in file_batches(part):
            stored = dict(zip(batch.column_names, batch.columns, strict=True))
            columns = [
                stored[field.name].cast(field.type)
                if field.name in stored
                else pa.repeat(
                    pa.scalar(cells.get(field.name)).cast(field.type), len(batch)
                )
                for field in schema
            ]
            yield pa.table(columns, schema=schema)
