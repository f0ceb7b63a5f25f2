"""Private text records: a line each, JSON Lines, or a column of a table."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax.data import sources
from labeldp_jax.data.tables import decoding, files, labels, multiline, objects, sheets
from labeldp_jax.errors import DataError
from labeldp_jax.refusals import NOTHING, Allowed


class Records(NamedTuple):
    """The texts, and a number for each one's user if they have users."""

    texts: list[str]
    users: np.ndarray | None


def _lines(path: Path, encoding: str | None) -> list[str]:
    with files.reading(path):
        codec = decoding.codec_of(path, encoding, starts_private=True)
        return [*decoding.lines(path, codec)]


def _json_table(path: Path, wanted: list[str], encoding: str | None) -> pa.Table:
    """Returns the columns `wanted` as text. Each line may spell their names in its own way."""
    keys = [*map(files.key, wanted)]
    columns: list[list[str | None]] = [[] for _ in keys]
    with files.reading(path):
        codec = decoding.codec_of(path, encoding, starts_private=True)
        # Numbers go by value: two spellings of one id must not make two users.
        rows = objects.json_rows(path, codec, keep_spelling=False, string_key=wanted[0])
        for number, row in rows:
            cells = {files.key(name): cell for name, cell in row.items()}
            if not all(key in cells for key in keys):
                raise DataError(
                    f"Line {number} of {path} is not a JSON object with {' and '.join(wanted)}."
                )
            for column, key in zip(columns, keys, strict=True):
                column.append(objects.json_cell(cells[key]))
    return pa.table([pa.array(column, pa.string()) for column in columns], wanted)


def _is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    is_named_so = name.endswith((".csv", ".tsv")) or files.is_parquet(path)
    return is_named_so or sheets.is_workbook(path) or path.is_dir()


def read(
    source: Any,
    *,
    column: str | None = None,
    user: str | None = None,
    encoding: str | None = None,
    allowed: Allowed = NOTHING,
) -> Records:
    """Reads a list of texts, a table, or a file. `column` is "text" by default.

    Empty records are left out without a word, since their number is private.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and objects.is_json_lines(path):
        table = _json_table(path, [column or "text", *filter(None, [user])], encoding)
    elif _is_table(path) if path else sources.is_tabular(source):
        table = files.read(source, encoding=encoding)
        files.check_certain(table)
        files.check_visible(table, allowed)
        multiline.check_any_column(table)
    elif column or user:
        raise DataError(
            "Plain lines have no columns. For a column or users, give a table or JSON Lines."
        )
    else:
        texts = _lines(path, encoding) if path else [*source]
        if not all(isinstance(text, str) for text in texts):
            raise DataError("Each record must be a text.")
        # `objects.text` replaces lone surrogates: an error on one would reveal its record.
        table = pa.table({"text": pa.array(map(objects.text, texts), pa.string())})
    cells = table[files.find(table.column_names, column or "text")].to_pylist()
    texts = [(objects.text(cell) or "").strip() for cell in cells]
    kept = [row for row, text in enumerate(texts) if text]
    if not kept:
        raise DataError("There are no records.")
    users = None
    if user is not None:
        user_cells = table[files.find(table.column_names, user)]
        users = labels.identifiers(user_cells, user)[kept]
    return Records([texts[row] for row in kept], users)
