"""Nested cells: lists and records, whether a container types them or spells them as text.

Every function reads each cell by itself, so no row changes what another means.
"""

import ast
import contextlib
import json
import math
import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ENTRY = r"(np\.\w+\()?([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|null|none|\.\.\.)\)?"
_VECTOR = rf"^\s*\[[\[\s]*{_ENTRY}([\[\]\s,]+{_ENTRY})*[\]\s,]*\]\s*$"
_BATCH_ROWS = 2**12


def is_list(dtype: pa.DataType) -> bool:
    """Tells whether a type is any of Arrow's lists."""
    kinds = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    return isinstance(dtype, kinds) and not pa.types.is_map(dtype)


def unwrapped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a column of Arrow's tensors or JSON as the lists or the text that store it."""
    storage = getattr(column.type, "storage_type", pa.null())
    if not (is_list(storage) or storage in (pa.string(), pa.large_string())):
        return column
    return pa.chunked_array([chunk.storage for chunk in column.chunks], storage)


def batches(column: pa.ChunkedArray) -> Iterator[pa.Array]:
    """Yields a column in parts that are small enough to copy."""
    for chunk in column.chunks:
        for start in range(0, len(chunk), _BATCH_ROWS):
            yield chunk.slice(start, _BATCH_ROWS)


def as_json(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns nested cells as the text that the reader of JSON Lines gives for them."""

    def spelt(cell: object) -> str | None:
        if cell is None:
            return None
        return json.dumps(cell, ensure_ascii=False, sort_keys=True, default=str)

    parts = (batch.to_pylist(maps_as_pydicts="lossy") for batch in batches(column))
    texts = [pa.array(map(spelt, part), pa.large_string()) for part in parts]
    return pa.chunked_array(texts, pa.large_string())


def _parsed(text: str) -> object:
    """Returns the value that a text spells as JSON, or as pandas writes it to a CSV file."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with warnings.catch_warnings(action="ignore"):  # Python's would quote the cell.
        return ast.literal_eval(text)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _lines(value: object, name: str = "") -> Iterator[str]:
    """Yields a line for each value inside, after the name of its field."""
    if isinstance(value, dict):
        for key in sorted(value, key=str):
            yield from _lines(value[key], f"{key}: ")
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _lines(entry, name)
    elif isinstance(value, float) and value.is_integer():
        yield f"{name}{value:.0f}"
    elif isinstance(value, str | int | float) and not _is_missing(value):
        yield f"{name}{value}"
    elif not _is_missing(value):
        raise ValueError("no table holds such a value")


def in_words(text: str) -> str:
    """Returns a cell that spells a list or a record as plain lines, and any other as it is.

    The order of keys, escapes, and fields that are null then make no difference.
    """
    if text.lstrip().startswith(("[", "{")):
        failures = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with contextlib.suppress(*failures):
            lines = "\n".join(_lines(_parsed(text.strip())))
            return lines.encode(errors="replace").decode()
    return text


def all_in_words(texts: pa.Array) -> pa.Array:
    """Returns `in_words` of each cell."""
    is_nested = pc.match_substring_regex(texts, r"^\s*[\[{]").fill_null(False)
    if not is_nested.true_count:
        return texts
    words = map(in_words, texts.filter(is_nested).to_pylist())
    return pc.replace_with_mask(texts, is_nested, pa.array(words, texts.type))


def holds_numbers(dtype: pa.DataType) -> bool:
    """Tells whether a type is a plain list of numbers."""
    return is_list(dtype) and (
        pa.types.is_floating(dtype.value_type) or pa.types.is_integer(dtype.value_type)
    )


def is_vector(cells: pa.Array) -> np.ndarray:
    """Tells which cells are lists of numbers: typed, or spelt as by JSON, Python or NumPy."""
    if holds_numbers(cells.type):
        found = pc.greater(pc.list_value_length(cells), 0)
    else:
        found = pc.match_substring_regex(cells, _VECTOR, ignore_case=True)
    return np.asarray(found.fill_null(False))


def vectors(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the length of each cell that `is_vector`, and float32 of all their numbers.

    A missing number is NaN. Raises `pa.ArrowInvalid` if NumPy has left some out.
    """
    if holds_numbers(cells.type):
        numbers = pc.list_flatten(cells)
    else:
        text = pc.ascii_lower(cells)
        text = pc.replace_substring_regex(text, r"np\.\w+\(|[\[\],)]", " ")
        text = pc.replace_substring_regex(text, "null|none", "nan")
        cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
        numbers = pc.list_flatten(cells).cast(pa.float64())
    numbers = numbers.cast(pa.float32(), safe=False)
    lengths = pc.list_value_length(cells).to_numpy()
    return lengths, numbers.to_numpy(zero_copy_only=False)
