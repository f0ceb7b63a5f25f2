"""Spreadsheets: the first sheet of a workbook. Every cell comes as text, spelt by itself alone."""

import datetime
import itertools
import posixpath
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa

from labeldp_jax.data.tables import dialect, names, objects
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError

_CELLS_PER_BATCH = 2**19


def is_workbook(path: Path) -> bool:
    """Tells whether the file's suffix is that of a spreadsheet."""
    return path.suffix.lower() in (".xlsx", ".xlsm", ".ods")


def _text(cell: object) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return objects.text(cell) or ""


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


def _has_hidden_rows(path: Path, sheet: str) -> bool:
    """Tells whether the sheet hides a row that is not empty. Calamine does not say."""
    with zipfile.ZipFile(path) as book:
        is_ods = "content.xml" in book.namelist()
        is_wanted = not is_ods
        with book.open("content.xml" if is_ods else _part_of(book, sheet)) as part:
            for event, element in ElementTree.iterparse(part, ("start", "end")):
                if event == "start" and element.tag.endswith("}table"):
                    is_wanted = _attributes(element).get("name") == sheet
                elif event == "end" and element.tag.endswith(("}row", "}table-row")):
                    row = _attributes(element)
                    is_hidden = (
                        row.get("hidden") in ("1", "true") or row.get("ht") == "0"
                    )
                    is_hidden |= row.get("visibility") in ("filter", "collapse")
                    if is_wanted and is_hidden and "".join(element.itertext()).strip():
                        return True
                    element.clear()
    return False


def _rows(path: Path, request: Request) -> tuple[Iterator[list[str]], bool]:
    """Returns the first sheet's rows, and whether it hides some of them."""
    try:
        import python_calamine as calamine
    except ImportError:
        raise DataError(
            f"Reading {path} needs pip install 'labeldp-jax[xlsx]'. Or save it as CSV."
        ) from None
    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            visible = calamine.SheetVisibleEnum.Visible
            shown = [s.name for s in book.sheets_metadata if s.visible == visible]
            first = (shown or book.sheet_names)[0]
            others = [name for name in book.sheet_names if name != first]
            sheet = book.get_sheet_by_name(first)
        has_hidden_rows = _has_hidden_rows(path, first)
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
    if others:
        request.notes.append(
            f"Only the sheet {first!r} of {path} was read, and not "
            f"{names.listed(others)}. To read another, move it to the front."
        )
    rows = sheet.iter_rows() if sheet.height else ()
    return ([*map(_text, row)] for row in rows), has_hidden_rows


def batches(path: Path, request: Request) -> Iterator[pa.Table]:
    """Yields the rows under the header, which is found as in a text table."""
    rows, has_hidden_rows = _rows(path, request)
    top = [*itertools.islice(rows, dialect.SAMPLE_LINES)]
    numbered = itertools.starmap(dialect.Record, enumerate(top, 1))
    records = [record for record in numbered if "".join(record.cells).strip()]
    line, header = dialect.header(path, records)
    names.check_names(header)
    titles = [record.cells for record in records if record.last_line < line]
    request.note_titles(path, len(titles), line)
    is_certain = dialect.is_certain(header, [*itertools.chain(*titles)])
    metadata = {
        "header": "certain" if is_certain else "uncertain",
        "titles": str(len(titles)),
    }
    if has_hidden_rows:
        metadata["hidden rows"] = "yes"
    rows = itertools.chain(top[line:], rows)
    if not request.keep_empty_rows:
        rows = (row for row in rows if "".join(row).strip())
    while batch := [*itertools.islice(rows, _CELLS_PER_BATCH // len(header))]:
        columns = [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]
        yield pa.table(columns, header, metadata=metadata)
