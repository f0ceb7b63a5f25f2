"""Reads sensitive texts: a line each, JSON Lines, or a column of a table."""

import codecs
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax.data import sources
from labeldp_jax.data.tables import files, labels, quotes, spans
from labeldp_jax.errors import DataError


class Records(NamedTuple):
    """The texts, and a number for each one's user if they have users."""

    texts: list[str]
    users: np.ndarray | None


def _lines(path: Path) -> list[str]:
    with files.reading(path), quotes.open_bytes(path) as file:
        content = file.read()
    # A guess at the encoding would let one record change how all the others read.
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode(
        "utf-16" if is_wide else "utf-8-sig",
        "replace" if is_wide else "surrogateescape",
    )
    if bad := re.search("[\0\udc80-\udcff]", text):
        raise DataError(
            f"Line {text.count(chr(10), 0, bad.start()) + 1} of {path} is not UTF-8. "
            "Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _json_table(path: Path, wanted: list[str]) -> pa.Table:
    rows = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            row = {
                files.key(k): v
                for k, v in ({wanted[0]: row} if isinstance(row, str) else row).items()
            }
            cells = [row[files.key(name)] for name in wanted]
        except (ValueError, AttributeError, KeyError):
            raise DataError(
                f"Line {number} of {path} is not a JSON object with {' and '.join(wanted)}."
            ) from None
        rows.append(
            [
                None if cell is None else str(cell).encode(errors="replace").decode()
                for cell in cells
            ]
        )
    return pa.table(
        [pa.array([row[i] for row in rows], pa.string()) for i in range(len(wanted))],
        wanted,
    )


def _text(cell: object) -> str:
    """Spells a cell alike whether or not a blank one has turned its column into floats."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).strip()


def read(source: Any, *, column: str | None = None, user: str | None = None) -> Records:
    """Reads a list of texts, a table, or a file. `column` is "text" by default."""
    is_file = isinstance(source, str | os.PathLike)
    name = Path(source).name.lower().removesuffix(".gz") if is_file else ""
    if name.endswith((".jsonl", ".ndjson", ".json")):
        table = _json_table(Path(source), [column or "text", *filter(None, [user])])
    elif sources.is_table(source) or name.endswith((".csv", ".tsv", ".parquet", ".pq")):
        table = files.read(source)
        files.check_certain(table)
        spans.check_any_column(table)
    elif column or user:
        raise DataError(
            "Plain lines have no columns. For a column or users, give a table or JSON Lines."
        )
    else:
        texts = _lines(Path(source)) if is_file else [*source]
        if not all(isinstance(text, str) for text in texts):
            raise DataError("Each record must be a text.")
        table = pa.table({"text": pa.array(texts, pa.string())})
    cells = table[files.find(table.column_names, column or "text")].to_pylist()
    texts = [_text(cell) for cell in cells]
    kept = [row for row, text in enumerate(texts) if text]
    if not kept:
        raise DataError("There are no records.")
    users = (
        None
        if user is None
        else labels.identifiers(table[files.find(table.column_names, user)], user)[kept]
    )
    return Records([texts[row] for row in kept], users)
