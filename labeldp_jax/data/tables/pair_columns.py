"""Pair columns: the two columns of a table that hold the items of a preference."""

import contextlib
import decimal
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from labeldp_jax.data.tables import (
    cells,
    files,
    fingerprints,
    frames,
    giveaways,
    objects,
)
from labeldp_jax.data.tables.labels import UNLABELLED
from labeldp_jax.errors import DataError
from labeldp_jax.refusals import Allowed

Names = tuple[str, str]

_SAMPLE_ROWS = 1000
_MIN_COPIES = 10  # With fewer, a match may be chance.
_MIN_LENGTH = 12  # A shorter text may occur in another by chance.
_LAYOUT_WORDS = {"chosen", "rejected"}
# A number of twelve digits or more, as pandas and spreadsheets write it once it is a float.
_ROUNDED = r"^\s*-?\d([.,]\d+)?[eE]\+?(1[1-9]|[2-9]\d)\s*$|^\s*-?\d{17,}[.,]0+\s*$"
_NUMBER_OR_BLANK = r"^\s*(-?\d+([.,]\d*)?([eE][+-]?\d+)?|nan|NaN)?\s*$"
_BATCH_ROWS = 2**12
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+|,0{1,2})")


def _text(cell: object) -> str:
    """Returns an item as text, without the ".0" that another row's fraction or gap can add."""
    if isinstance(cell, decimal.Decimal):
        return str(int(cell)) if cell == int(cell) else f"{cell:f}".rstrip("0")
    text = objects.text(cell) or ""
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def _texts(column: pa.ChunkedArray, *, as_written: bool = False) -> list[str]:
    """Returns each item as text by itself, since a column's type depends on the other items."""
    if as_written and cells.is_text(column):
        return column.fill_null("").to_pylist()
    spell = objects.as_json if pa.types.is_nested(column.type) else _text
    return [(cell is not None and spell(cell)) or "" for cell in column.to_pylist()]


def _hashes(texts: Sequence[str]) -> np.ndarray:
    """Returns one hash a text, uint64[texts], blind to outer spaces and a leading apostrophe.

    The apostrophe is what keeps a spreadsheet from running a cell.
    """
    cores = (text.lstrip("' \t\r\n").strip().encode() for text in texts)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, cores), np.uint64, len(texts))


def _pair(table: pa.Table, names: Names) -> list[pa.ChunkedArray]:
    return [table[files.find(table.column_names, name)] for name in names]


def _others(table: pa.Table, names: Names) -> pa.Table:
    """Returns the other columns by name, since the keys of JSON may come in any order."""
    spellings = {files.find(table.column_names, name) for name in names}
    places = sorted(range(table.num_columns), key=table.column_names.__getitem__)
    return table.select([p for p in places if table.column_names[p] not in spellings])


def _swapped(
    pair: Sequence[pa.ChunkedArray], where: np.ndarray
) -> list[pa.ChunkedArray]:
    """Returns the two columns with their items exchanged in the rows `where`."""
    sides: tuple[list[pa.Array], ...] = [], []
    # One array holds at most 2 GiB of text.
    for start in range(0, len(where), _BATCH_ROWS):
        part = slice(start, start + _BATCH_ROWS)
        both = pa.concat_arrays([c for column in pair for c in column[part].chunks])
        count = len(both) // 2
        for place, side in enumerate(sides):
            side.append(both.take(np.arange(count) + count * (where[part] ^ place)))
    return [pa.chunked_array(side, pair[0].type) for side in sides]


def _of_one_type(pair: list[pa.ChunkedArray], names: Names) -> list[pa.ChunkedArray]:
    """Returns both columns of lists or records in the type of all their items.

    One preference can decide whether the two types differ. So they are united only if that
    leaves the order of fields, and the width of offsets, as equal types would have them.
    """
    first, second = (column.type for column in pair)
    are_plain = all(
        dtype == frames.orderless(dtype) and "large_" not in str(dtype)
        for dtype in (first, second)
    )
    if first == second:
        # Equal types may name the entries of a list in different ways.
        dtype = frames.orderless(first) if are_plain else first
        return [pa.chunked_array(column.chunks, dtype) for column in pair]
    if are_plain:
        items = [cell for column in pair for cell in column.to_pylist()]
        with contextlib.suppress(pa.ArrowException, ValueError):
            both = pa.table([frames.settled(pa.array(items), items)], [""])[0]
            return [both[: len(pair[0])], both[len(pair[0]) :]]
    raise DataError(
        f"The columns {names[0]!r} and {names[1]!r} hold lists or records of different "
        "types. Give both one type, or save the table as JSON Lines."
    )


def in_one_type(table: pa.Table, names: Names) -> pa.Table:
    """Returns the table with one type for both columns of items, if they are nested."""
    pair = _pair(table, names)
    if not any(pa.types.is_nested(column.type) for column in pair):
        return table
    for name, column in zip(names, _of_one_type(pair, names), strict=True):
        spelling = files.find(table.column_names, name)
        table = table.set_column(table.column_names.index(spelling), spelling, column)
    return table


def _is_rounded(column: pa.ChunkedArray) -> bool:
    """Tells whether a whole number has lost digits, as a float or in the text of one."""
    if pa.types.is_floating(column.type):
        exact_below = 2.0 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1)
        return bool((np.abs(column.cast(pa.float64()).to_numpy()) >= exact_below).any())
    if not cells.is_text(column):
        return False
    return bool(pc.any(pc.match_substring_regex(column, _ROUNDED)).as_py())


def _check_unrounded(pair: Sequence[pa.ChunkedArray], names: Names) -> None:
    """Raises if one column's items may have been rounded, which would mark them for good."""
    widths = {
        column.type.bit_width for column in pair if pa.types.is_floating(column.type)
    }
    for name, column in zip(names, pair, strict=True):
        is_narrower = len(widths) > 1 and column.type.bit_width == min(widths)
        if is_narrower or _is_rounded(column):
            raise DataError(
                f"The items in the column {name!r} have been rounded, as happens to long ids "
                "once a blank makes them floats. That would tell which column each came from. "
                "Read and save both columns as text."
            )


def contents(table: pa.Table, names: Names) -> np.ndarray:
    """Returns the hashes by which the items of each row are ordered, uint64[rows, 2]."""
    return np.column_stack([_hashes(_texts(column)) for column in _pair(table, names)])


def may_be_numbers(table: pa.Table, names: Names) -> bool:
    """Tells whether a tool may have taken one of the columns for floats, and written 7 as 7.0.

    The answer does not depend on which item of a pair is in which column.
    """
    spellings = {files.find(table.column_names, name) for name in names}
    # Where a tool has typed whole columns, their types depend on the preferences.
    if spellings <= objects.string_columns(table.schema):
        return False
    has_number = np.zeros(len(table), bool)
    for column in _pair(table, names):
        if files.holds_text(column.type):
            text = column.cast(pa.large_string()).fill_null("")
            has_number |= pc.match_substring_regex(text, _NUMBER_OR_BLANK).to_numpy()
    return bool(has_number.all())


def check_spellings(table: pa.Table, names: Names, allowed: Allowed) -> None:
    """Raises if only one column writes whole numbers as 7.0, which would mark its items."""
    pair = [column for column in _pair(table, names) if cells.is_text(column)]
    pattern = f"^{_WHOLE_NUMBER.pattern}$"
    counts = [pc.sum(pc.match_substring_regex(c, pattern)).as_py() or 0 for c in pair]
    if len(counts) == 2 and max(counts) >= _MIN_COPIES * (1 + min(counts)):
        cause = "alone writes whole numbers as 7.0, which tells where an item came from"
        giveaways.refuse_column(
            names[np.argmax(counts)], cause, "", allowed, "Write both alike."
        )


def in_hash_order(
    hashes: np.ndarray, preferred: np.ndarray, is_swapped: np.ndarray
) -> np.ndarray:
    """Returns int[rows], the place of each preferred item once those `is_swapped` are exchanged.

    A tie, which is any label past 1, goes to a side by the items' hashes, uint64[rows, 2]. So
    does a pair of equal items, whose label no layout can carry.
    """
    first, second = hashes.T
    of_tie = fingerprints.mixed(first + second) % 2
    places = np.where(preferred > 1, of_tie.astype(int), preferred ^ is_swapped)
    return np.where(first == second, (first % 2).astype(int), places)


def ordered(
    table: pa.Table, names: Names, preferred: np.ndarray, label: str
) -> pa.Table:
    """Returns the other columns, the ordered items, and `label` with the preferred place."""
    pair = _pair(table, names)
    hashes = contents(table, names)
    is_swapped = hashes[:, 0] > hashes[:, 1]
    for row in np.flatnonzero(hashes[:, 0] == hashes[:, 1]):
        first, second = (
            _texts(column[row : row + 1], as_written=True) for column in pair
        )
        is_swapped[row] = first > second
    result = _others(table, names)
    for name, column in zip(names, _swapped(pair, is_swapped), strict=True):
        result = result.append_column(name, column)
    places = in_hash_order(hashes, preferred, is_swapped)
    is_empty = preferred == UNLABELLED
    return result.append_column(label, pa.array(places, pa.int8(), mask=is_empty))


def arranged(
    table: pa.Table,
    names: Names,
    preferred: np.ndarray,
    label: str,
    *,
    as_written: bool = False,
) -> pa.Table:
    """Returns the table `ordered`, with both columns of items in one type.

    Args:
      as_written: Whether the items keep a trailing ".0"; see `may_be_numbers`.
    """
    pair = _pair(in_one_type(table, names), names)
    _check_unrounded(pair, names)
    if not any(pa.types.is_nested(column.type) for column in pair):
        texts = (_texts(column, as_written=as_written) for column in pair)
        pair = [pa.chunked_array([items], pa.large_string()) for items in texts]
    others = _others(table, names)
    alike = pa.table([*others.columns, *pair], [*others.column_names, *names])
    result = ordered(alike, names, preferred, label)
    files.check_names(result.column_names)

    raw = objects.raw_columns(table.schema)
    are_raw = all(files.find(table.column_names, name) in raw for name in names)
    raw = [name for name in raw if name in others.column_names]
    result = result.replace_schema_metadata(files.notations(others.schema))
    return objects.with_raw_columns(result, raw + [*names] * are_raw)


def laid_out(table: pa.Table, names: Names, label: str) -> pa.Table:
    """Returns an `arranged` table's labelled rows, with each preferred item first."""
    table = table.filter(pc.is_valid(table[label]))
    is_second = table[label].to_numpy() == 1
    spellings = [files.find(table.column_names, name) for name in names]
    first, second = _swapped(_pair(table, names), is_second)
    table = table.drop_columns([*spellings, label])
    return table.append_column(spellings[0], first).append_column(spellings[1], second)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)
    else:
        yield str(value)


def _pieces(cell: str) -> list[str]:
    """Returns the texts inside a list or record, such as a conversation; or else the cell."""
    with contextlib.suppress(ValueError, RecursionError):
        if cell.startswith(("[", "{")):
            return [*_strings(json.loads(cell))]
    return [cell]


def _repeats(cell: str, item: str) -> bool:
    """Tells whether a cell equals an item, or holds all the texts of a long one."""
    whole, pieces = "\n".join(_pieces(cell)), _pieces(item)
    is_telling = sum(map(len, pieces)) >= _MIN_LENGTH
    return cell == item or (is_telling and all(piece in whole for piece in pieces))


def check_others(
    table: pa.Table,
    names: Names,
    label: str,
    *,
    is_layout: bool,
    remedy: str,
    allowed: Allowed,
) -> None:
    """Raises if another column of an arranged table seems to tell the preferred item.

    Args:
      is_layout: Whether the first of `names` held the preferred items.
    """
    sample = table.slice(0, _SAMPLE_ROWS)
    items = [*zip(*map(_texts, _pair(sample, names)), strict=True)]
    telling = _LAYOUT_WORDS | ({*map(files.key, names)} if is_layout else set())
    others = _others(sample.drop_columns(label), names)
    for name, column in zip(others.column_names, others.columns, strict=True):
        spaced = files.key(re.sub(r"\W|(?<=[a-z])(?=[A-Z])", " ", name))
        is_named = any(f" {word} " in f" {spaced} " for word in telling)
        is_named |= is_layout and files.key(name) in files.LABEL_NAMES
        copies = sum(
            _repeats(cell, first) != _repeats(cell, second)
            for cell, (first, second) in zip(_texts(column), items, strict=True)
        )
        if is_named or copies >= max(_MIN_COPIES, 0.9 * len(sample)):
            cause = (
                "by its name" if is_named else "since it repeats one item of each pair"
            )
            cause = f"may tell which item was preferred, {cause}"
            giveaways.refuse_column(name, cause, remedy, allowed)


def items(table: pa.Table, columns: Sequence[str], name: str) -> pa.Table:
    """Returns a row for each item of each row: its other cells, and the item under `name`."""
    spellings = [files.find(table.column_names, column) for column in columns]
    texts = np.array([_texts(table[column]) for column in spellings], object).T.ravel()
    rows = np.repeat(np.arange(len(table)), len(spellings))
    others = table.drop_columns(spellings)
    arrays = [frames.enlarged(column).take(rows) for column in others.columns]
    arrays.append(pa.array(texts, pa.large_string()))
    return pa.table(
        arrays, [*others.column_names, name], metadata=table.schema.metadata
    )
