"""Label and id columns: those of a table that are not features."""

import contextlib
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from labeldp_jax import errors
from labeldp_jax.data.tables import cells, files, multiline, names
from labeldp_jax.errors import DataError
from labeldp_jax.labels.class_values import Classes, match_labels, unknown_label

_MIN_SUMMANDS = 5  # Fewer labels may add up to another by chance.
UNLABELLED = -1
_FAR_OUTSIDE = 10  # A label this many times the range is not meant.
_FLOAT_OR_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}([eE][+-]?\d+)?\s*$"


def check_header(label: str, classes: Classes | None) -> None:
    """Raises if the label's header reads as a label: a class, or without `classes` a number."""
    if classes is None:
        is_label = not np.isnan(cells.numbers(cells.tidy(pa.array([label])), ".")[0])
    else:
        is_label = match_labels([label], classes)[0] >= 0
    if is_label:
        raise DataError(
            f"The header {label!r} is a {'number' if classes is None else 'class'}, so it "
            "may be a row. Give the table a header, with another name for that column."
        )


def find(table: pa.Table, wanted: str | None, classes: Classes | None) -> str:
    """Returns the name of the label's column. Were it another, the labels would be a feature."""
    titles = (table.schema.metadata or {}).get(b"titles")
    has_titles = bool(int(titles or 0))
    if wanted is None and has_titles:
        raise DataError(
            "Lines above the header were left out, so the column of the labels is not "
            "guessed. Name it, as in --label diagnosis, or remove those lines."
        )
    label = names.find_label(table.column_names, wanted)
    # Whoever names the column y means the header, even with the classes n and y.
    is_meant = names.key(wanted or "") in names.LABEL_NAMES and not has_titles
    if titles is not None and not is_meant:
        check_header(label, classes)
    return label


def check_classes_apart(table: pa.Table, label: str, classes: Classes) -> None:
    """Raises if a cell that was cut short holds another row's class."""
    multiline.check_labels(
        table, label, lambda texts: match_labels(texts.to_pylist(), classes) >= 0
    )


def positions(
    column: pa.ChunkedArray, classes: Classes, *, allow_empty: bool, first_row: int = 1
) -> np.ndarray:
    """Returns each label's position in `classes`, int[rows], or `UNLABELLED`."""
    try:
        coded = pc.dictionary_encode(
            column.cast(pa.string()).fill_null("")
        ).unify_dictionaries()
    except pa.ArrowException:
        raise DataError(f"Labels must be numbers or text, not {column.type}.") from None
    texts = coded.chunk(0).dictionary.to_pylist()
    indices = np.concatenate([chunk.indices.to_numpy() for chunk in coded.chunks])
    class_places = match_labels(texts, classes)
    blanks = ("", "nan") if pa.types.is_floating(column.type) else ("",)
    is_empty = np.array([text.strip() in blanks for text in texts])
    if (is_wrong := ((class_places < 0) & ~(is_empty & allow_empty))[indices]).any():
        row = int(is_wrong.argmax())
        if is_empty[indices[row]]:
            raise DataError(
                f"The label in row {row + first_row} is empty. Fill it in, or give "
                "--allow-unlabelled to treat such rows as unlabelled."
            )
        raise unknown_label(texts[indices[row]], f"row {row + first_row}", classes)
    return class_places[indices]


def _float_identifiers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Writes each whole number as an integer column would. Arrow would write 1e+10."""
    column = pc.if_else(pc.is_nan(column), None, column)
    is_whole = pc.and_(pc.equal(pc.floor(column), column), ~cells.is_rounded(column))
    digits = column.cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(is_whole, digits, column.cast(pa.string()))


def identifiers(column: pa.ChunkedArray, name: str, first_row: int = 1) -> np.ndarray:
    """Returns one hash an id, uint64[rows]. "007", " 7" and 7.0 hash alike.

    Taking one id for two would release a label twice, so matching leans to the same.
    """
    if pa.types.is_floating(column.type):
        column = _float_identifiers(column)
    if not files.holds_text(column.type):
        raise DataError(
            f"The column {name.strip()!r} holds {column.type}. Convert it to text."
        )
    text = pc.utf8_normalize(column.cast(pa.string()).fill_null(""), "NFKC")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    is_rounded = pc.match_substring_regex(text, r"^-?\d([.,]\d+)?e\+\d+$")
    if (row := pc.index(is_rounded, True).as_py()) >= 0:
        raise DataError(
            f"Row {row + first_row} of {name.strip()!r} is rounded, as {text[row]}. "
            "Export it as text."
        )
    if (row := pc.index(text, "").as_py()) >= 0:
        raise DataError(
            f"Row {row + first_row} of the column {name.strip()!r} is empty. Fill it in."
        )
    text = pc.replace_substring_regex(text, r"^0*(\d+)([.,]0*)?$", r"\1")
    text = text.cast(pa.binary())
    spellings = (cell for chunk in text.chunks for cell in chunk.to_pylist())
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spellings), np.uint64, len(text))


def repeated_id(
    ids: np.ndarray, name: str, rows: np.ndarray | None = None
) -> str | None:
    """Returns a message on two rows with one id, if there are any. `rows` are their places."""
    order = np.argsort(ids, kind="stable")
    if not len(same := np.flatnonzero(np.diff(ids[order]) == 0)):
        return None
    first, second = (order if rows is None else rows[order])[same[0] : same[0] + 2] + 1
    return (
        f"Rows {first} and {second} have the same {errors.printable(name.strip())}. An id names "
        "one row; for a person's several rows, use --group."
    )


def _without_currency(text: pa.Array) -> tuple[pa.Array, list[str]]:
    """Returns the cells without codes such as EUR, and those codes. Any other unit stays."""
    amounts, units = cells.split_units(text)
    is_code = pc.is_in(units, pa.array(cells.CURRENCIES.split("|")))
    codes = sorted(pc.unique(units.filter(is_code)).to_pylist())
    return pc.if_else(is_code, amounts, text), codes


def _readings(
    written: pa.Array, notation: cells.Notation, bound: float, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's number, and whether it must be refused for having two.

    No cell changes the number that another gets. At most, it gets that one refused.
    """
    if notation.delimiter == "," and notation.decimal != ",":
        with contextlib.suppress(pa.ArrowInvalid):
            plain = written.cast(pa.float64()).to_numpy(zero_copy_only=False)
            return plain, np.zeros(len(plain), bool)
    notation.check(notation.decimal, name)
    text, codes = _without_currency(written)
    if len(codes) > 1:
        raise DataError(
            f"The {name}s are in {names.listed(codes)}. Convert them to one."
        )
    with_point, with_comma = (cells.numbers(text, mark) for mark in ".,")
    usual = notation.decimal or ("," if notation.delimiter == ";" else ".")
    first, second = (
        (with_point, with_comma) if usual == "." else (with_comma, with_point)
    )
    has_two = (first != second) & ~np.isnan(first + second)
    values = np.where(np.isnan(first), second, first)
    is_float = has_two & notation.is_float(text)
    is_dollars = (
        has_two & cells.matches(written, "[$£].*,|,.*[$£]") & (not notation.decimal)
    )
    values = np.where(is_float | is_dollars, with_point, values)
    is_open = has_two & ~is_float & ~is_dollars & (not notation.decimal)
    if (np.isnan(first) & ~np.isnan(second)).any():
        return values, is_open
    if (np.isnan(second) & ~np.isnan(first)).any():
        is_unlikely = np.abs(first) > np.maximum(_FAR_OUTSIDE * bound, np.abs(second))
        return values, is_open & is_unlikely
    # No cell shows a mark. The usual one is trusted where it parts decimals and not thousands,
    # if the delimiter vouches for it or the range rules the other reading out.
    is_vouched = np.full(len(text), notation.delimiter in ",;")
    if usual == ".":
        is_vouched &= ~cells.matches(written, cells.MONEY)
    is_vouched |= np.abs(second) > _FAR_OUTSIDE * bound
    return values, is_open & ~(is_vouched & (np.abs(first) < np.abs(second)))


def _from_text(
    text: pa.Array, notation: cells.Notation, bound: float, name: str, first_row: int
) -> np.ndarray:
    """Returns the number in each `tidy` cell, or NaN. A percent is a fraction."""
    values, has_two = _readings(text, notation, bound, name)
    if has_two.any():
        raise DataError(
            f"The {name} in row {has_two.argmax() + first_row} can be read as two numbers, as "
            "1.234 and 1,234 can. Name the decimal mark, with --decimal . or --decimal ,"
        )
    is_percent = cells.is_percent(text) & ~np.isnan(values)
    if not is_percent.any():
        return values
    values = np.where(is_percent, values / 100, values)
    if 1 < bound < math.inf and np.median(np.abs(values[is_percent])) < bound / 50:
        raise DataError(
            f"The {name}s have percent signs, and 12% is 0.12. Give the range on that scale, "
            "as in --range 0,1."
        )
    bare = values[~is_percent & ~np.isnan(values)]
    if cells.are_percentage_points(bare, values[is_percent]):
        raise DataError(
            f"Some {name}s are written as 12 and some as 12%, which is 0.12. Write all in one way."
        )
    return values


def check_unparsed(table: pa.Table, label: str) -> None:
    """Raises if the labels would be other numbers, had a parser taken them all for floats.

    One label such as 2,5 makes pandas keep the whole column as text.
    """
    column, notation = table[label], files.notation(table.schema, label)
    if notation.decimal != "," or not cells.is_text(column):
        return
    if files.is_from_text(table) or notation.has_floats or notation.is_dotted:
        return
    if pc.any(pc.match_substring_regex(column, _FLOAT_OR_THOUSANDS)).as_py():
        raise DataError(
            f"The column {label.strip()!r} has text such as 1.234, which is over a thousand with "
            "a decimal comma, but not where a parser makes floats of the column. Convert it to "
            "numbers, or give the CSV file."
        )


def numbers(
    column: pa.ChunkedArray,
    notation: cells.Notation,
    *,
    allow_empty: bool,
    bound: float = math.inf,
    first_row: int = 1,
    name: str = "label",
) -> np.ndarray:
    """Returns numeric labels, float64[rows], with NaN for an empty one.

    A feature's decimal mark follows from its whole column. Here each cell is read by itself,
    so that no label changes how another is read.

    Args:
      bound: The largest size that the labels' public range has.
    """
    if not files.holds_text(column.type):
        raise DataError(
            f"{name.capitalize()}s must be numbers or text, not {column.type}."
        )
    dtype = column.type
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or dtype == pa.bool_():
        values = column.cast(pa.float64(), safe=False).to_numpy()
        is_empty = np.isnan(values)
    else:
        if pa.types.is_decimal(dtype):
            notation = cells.Notation()
        text = cells.tidy(column.cast(pa.large_string()).combine_chunks())
        is_empty = np.asarray(text.is_null())
        values = _from_text(text, notation, bound, name, first_row)
    if (is_wrong := np.isnan(values) & ~(is_empty & allow_empty)).any():
        row = int(is_wrong.argmax())
        remedy = (
            "empty. Fill it in, or give --allow-unlabelled"
            if is_empty[row]
            else "no number. Write it as in 1234.5"
        )
        raise DataError(f"The {name} in row {row + first_row} is {remedy}.")
    return values


def check_no_total(values: np.ndarray) -> None:
    """Raises if the first or the last label is the sum of the others, which would count twice."""
    rows = np.flatnonzero(np.isfinite(values) & (values != 0))
    if len(rows) <= _MIN_SUMMANDS:
        return
    total = values[rows].sum()
    for row in {rows[0], rows[-1]} & {0, len(values) - 1}:
        # Votes of both signs often add up to one of their few values by chance.
        is_unique = np.count_nonzero(values == values[row]) == 1
        if is_unique and math.isclose(2 * values[row], total, rel_tol=1e-6):
            raise DataError(
                f"The label in row {row + 1} is the sum of all others. Remove a row "
                "of totals, since it tells of every label. If it is none, move it elsewhere."
            )


def may_be_numbers(
    texts: pa.Array, column: pa.ChunkedArray, bound: float
) -> np.ndarray:
    """Tells which texts could be labels: numbers near the range, or as short as `column` has."""
    amounts = _without_currency(cells.tidy(texts))[0]
    sizes = np.fmin(*(np.abs(cells.numbers(amounts, mark)) for mark in ".,"))
    longest = pc.max(pc.utf8_length(column)).as_py() or 0
    is_short = pc.utf8_length(texts).to_numpy() <= longest
    is_near = sizes <= _FAR_OUTSIDE * bound
    return np.isfinite(sizes) & (is_short | is_near)
