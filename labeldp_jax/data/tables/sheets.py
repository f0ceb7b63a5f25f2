"""Spreadsheets: the first sheet of a workbook. Every cell comes as text, spelt by itself alone."""

import datetime
import itertools
import posixpath
import statistics
import string
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

import pyarrow as pa

from labeldp_jax.data.tables import dialect, names, objects
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_CELLS_PER_BATCH = 2**19
# Calamine holds a sheet's whole rectangle. A larger one must have a value in so many cells.
_MIN_AREA, _MAX_EMPTINESS = 2**20, 100


def is_workbook(path: Path) -> bool:
    """Tells whether the file's suffix is that of a spreadsheet."""
    return path.suffix.lower() in (".xlsx", ".xlsm", ".ods")


def _value(cell: object) -> object:
    """Returns a cell as a number, a string or None. A duration is a number of seconds."""
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    return cell if type(cell) in (int, float) else str(cell) or None


def _text(cell: object) -> str:
    return objects.text(_value(cell)) or ""


def _local(name: str) -> str:
    """Returns the name of an XML element or attribute without its namespace."""
    return name.rpartition("}")[2]


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    return {_local(name): value for name, value in element.items()}


def _part_of(book: zipfile.ZipFile, sheet: str) -> str:
    """Returns the file inside an xlsx workbook that holds the sheet."""

    def listed(part: str) -> Iterator[dict[str, str]]:
        return map(_attributes, ElementTree.fromstring(book.read(part)).iter())

    link = next(
        e["id"]
        for e in listed("xl/workbook.xml")
        if e.get("name") == sheet and "id" in e
    )
    target = next(
        e["Target"] for e in listed("xl/_rels/workbook.xml.rels") if e.get("Id") == link
    )
    return posixpath.normpath(posixpath.join("/xl", target))[1:]


class _Row(NamedTuple):
    """A row of a sheet that has cells with a value. Places count from 1."""

    place: int
    last_column: int
    cells: int
    is_hidden: bool
    is_blank: bool


def _column_place(reference: str) -> int:
    """Returns 28 for AB7."""
    letters = reference.rstrip(string.digits).upper()
    return sum((ord(c) - 64) * 26**power for power, c in enumerate(letters[::-1]))


def _filled_row(element: ElementTree.Element, above: int) -> _Row:
    """Describes a row of xlsx or ods. Either may skip cells, and ods may repeat them."""
    row = _attributes(element)
    repeats = int(row.get("number-rows-repeated", 1))
    column = last_column = count = 0
    for cell in element:
        if reference := cell.get("r"):
            column, width = _column_place(reference), 1
        else:
            width = int(_attributes(cell).get("number-columns-repeated", 1))
            column += width
        if len(cell):
            last_column = column
            count += 1
    is_hidden = row.get("hidden") in ("1", "true") or row.get("ht") == "0"
    is_hidden |= row.get("visibility") in ("filter", "collapse")
    is_blank = is_hidden and not "".join(element.itertext()).strip()
    place = int(row.get("r", above + repeats))
    return _Row(place, last_column, count * repeats, is_hidden, is_blank)


def _filled_rows(path: Path, sheet: str) -> Iterator[_Row]:
    """Yields what calamine does not say of the rows, or says only once it has them in memory."""
    with zipfile.ZipFile(path) as book:
        is_ods = "content.xml" in book.namelist()
        is_wanted, place = not is_ods, 0
        with book.open("content.xml" if is_ods else _part_of(book, sheet)) as part:
            for event, element in ElementTree.iterparse(part, ("start", "end")):
                if event == "start" and element.tag.endswith("}table"):
                    is_wanted = _attributes(element).get("name") == sheet
                elif event == "end" and element.tag.endswith(("}row", "}table-row")):
                    if is_wanted:
                        row = _filled_row(element, place)
                        place = row.place
                        if row.cells:
                            yield row
                    element.clear()


def _check_extent(path: Path, rows: list[_Row]) -> None:
    """Raises if a stray cell would make the sheet's rectangle far larger than its table."""
    if not rows:
        return
    lowest, widest = rows[-1], max(rows, key=lambda row: row.last_column)
    area = lowest.place * widest.last_column
    is_sparse = area > max(_MIN_AREA, _MAX_EMPTINESS * sum(row.cells for row in rows))
    if is_sparse or widest.last_column > names.MAX_COLUMNS:
        usual_width = statistics.median(row.last_column for row in rows)
        is_wide = widest.last_column / usual_width > lowest.place / len(rows)
        stray = widest if is_wide else lowest
        raise DataError(
            f"{path} has a cell in row {stray.place:,} and column {stray.last_column:,}, far "
            "outside its table. It may hold just a space. Delete it, or save the table as CSV."
        )


def _sheet(path: Path, request: Request) -> tuple["CalamineSheet", bool]:
    """Returns the first sheet of cells, and whether it hides some of its rows."""
    try:
        import python_calamine as calamine
    except ImportError:
        raise DataError(
            f"Reading {path} needs pip install 'labeldp-jax[xlsx]'. Or save it as CSV."
        ) from None
    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            of_cells = calamine.SheetTypeEnum.WorkSheet
            listed = [s for s in book.sheets_metadata if s.typ == of_cells]
            if not listed:
                raise DataError(
                    f"{path} has only charts. Give the sheet with the table."
                )
            visible = calamine.SheetVisibleEnum.Visible
            first = next((s for s in listed if s.visible == visible), listed[0]).name
            filled = [*_filled_rows(path, first)]
            _check_extent(path, filled)
            # From 0.12 it warns that its default for merged cells will change. Either will do.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                sheet = book.get_sheet_by_name(first)
    except (
        calamine.CalamineError,
        zipfile.BadZipFile,
        ElementTree.ParseError,
        KeyError,
        StopIteration,
    ):
        raise DataError(
            f"{path} is damaged, locked by a password, or no workbook. Save it again."
        ) from None
    if others := [s.name for s in listed if s.name != first]:
        request.notes.append(
            f"Only the sheet {first!r} of {path} was read, and not "
            f"{names.listed(others)}. To read another, move it to the front."
        )
    return sheet, any(row.is_hidden and not row.is_blank for row in filled)


def _is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _used(sheet: "CalamineSheet") -> tuple[int, int]:
    """Returns the height and the width of a sheet, without the blank cells at its far ends."""
    height = width = 0
    for place, row in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        while row and _is_blank(row[-1]):
            row.pop()
        if row:
            height, width = place, max(width, len(row))
    return height, width


def batches(path: Path, request: Request) -> Iterator[pa.Table]:
    """Yields the rows under the header, which is found as in a text table."""
    sheet, has_hidden_rows = _sheet(path, request)
    height, width = _used(sheet)

    def rows(start: int, stop: int = height) -> Iterator[Sequence[object]]:
        every = sheet.iter_rows() if height else ()
        return (row[:width] for row in itertools.islice(every, start, stop))

    top = ([*map(_text, row)] for row in rows(0, min(height, dialect.SAMPLE_LINES)))
    numbered = itertools.starmap(dialect.Record, enumerate(top, 1))
    records = [record for record in numbered if "".join(record.cells).strip()]
    line, header = dialect.header(path, records)
    names.check_names(header)
    titles = [record.cells for record in records if record.last_line < line]
    request.note_titles(path, len(titles), line)
    is_certain = dialect.is_certain(header, [*itertools.chain(*titles)])
    sorts: set[tuple[str, str]] = set()
    for row in rows(line):
        sorts.update(zip(header, map(objects.sort_of, map(_value, row)), strict=True))
    metadata = {
        "header": "certain" if is_certain else "uncertain",
        "titles": str(len(titles)),
        **objects.type_marks(sorts),
    }
    if has_hidden_rows:
        metadata["hidden rows"] = "yes"
    texts = ([*map(_text, row)] for row in rows(line))
    if not request.keep_empty_rows:
        texts = (row for row in texts if "".join(row).strip())
    while batch := [*itertools.islice(texts, _CELLS_PER_BATCH // len(header))]:
        columns = [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]
        yield pa.table(columns, header, metadata=metadata)
