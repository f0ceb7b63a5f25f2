"""CSV quoting: checks a text table's quotes, which Arrow's parser accepts in any state.

A cell that was cut short loses its closing quote, and runs on over the cells and rows after
it. This module refuses what no writer of RFC 4180 produces. `multiline` checks the rest.
"""

import dataclasses
import io
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import decoding
from labeldp_jax.errors import DataError

BLOCK_BYTES = 2**22  # A row may be as long as two blocks.
REMEDY = (
    "Close the quote; or if the cell really is so, save the table as Parquet or pass "
    "a DataFrame."
)
_QUOTED = r'"[^"]*(?:""[^"]*)*"'


def _rows_pattern(mark: str, *, is_strict: bool = False) -> str:
    """Returns a regular expression for any number of sound rows, with the delimiter `mark`.

    A row is sound if it follows RFC 4180. It may also have stray quotes, as in `5" pipe`, so
    long as none can be the end of a cut cell: then no quoted text holds a line break, ends
    in a delimiter, or both holds a delimiter and has other text after it.
    """
    plain = rf'[^"{mark}\r\n]'
    unquoted = rf"{plain}[^{mark}\r\n]*"
    strict = rf"(?:{_QUOTED} *|{plain}*)"
    with_delimiters = rf'"(?>{mark}*(?:{plain}|""))*" *'
    with_text_after = rf'"(?:{plain}|"")*"{unquoted}'
    loose = rf"(?:{unquoted}|{with_delimiters}|{with_text_after}|)"
    cells = [strict] if is_strict else [strict, loose]
    rows = (rf"(?>{cell}{mark})*{cell}[\r\n]" for cell in cells)
    return f"(?>{'|'.join(rows)})*"


def _are_only(rows: bytes, pattern: str) -> bool:
    # Arrow's engine is the faster by far, but it cannot say where a match ends.
    return _matches(rows, rf"\A{pattern.replace('(?>', '(?:')}\z")


def with_literal_quotes(rows: bytes, delimiter: str) -> bytes:
    """Respells each cell like `"Fine" he said` by RFC 4180, since parsers drop its quotes.

    Every cell starts and ends where it did.
    """
    ends = rf"\x{ord(delimiter):02x}\r\n"
    if b'"' not in rows or not _matches(
        rows, rf'(\A|[{ends}]){_QUOTED}( *[^" {ends}]| +")'
    ):
        return rows

    def respelt(cell: re.Match[bytes]) -> bytes:
        if not cell[1].strip(b" "):
            return cell[0]
        return b'"' + cell[0].replace(b'"', b'""') + b'"'

    quoted_cell = rf'(?<![^{ends}])(?>{_QUOTED})(?!")([^{ends}]*)'
    return re.sub(quoted_cell.encode(), respelt, rows)


@dataclasses.dataclass(frozen=True)
class Text:
    """A text table, read as UTF-8 without a byte order mark. Offsets count those bytes."""

    path: Path
    encoding: str
    delimiter: str

    @property
    def _mark(self) -> str:
        return rf"\x{ord(self.delimiter):02x}"

    def _blocks(self) -> Iterator[bytes]:
        last = b""
        for last in decoding.blocks(self.path, self.encoding, BLOCK_BYTES):
            yield last
        if not last.endswith((b"\n", b"\r")):
            yield b"\n"

    def line_at(self, offset: int) -> int:
        """Returns the line that holds a byte, counting from 1."""
        decoder = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        for block in self._blocks():
            is_last = offset <= len(block)
            text = decoder.decode(block[:offset].decode("latin-1"), is_last)
            line += text.count("\n")
            if is_last:
                break
            offset -= len(block)
        return line

    def _quoted_cells(self, rows: bytes) -> Iterator[re.Match[bytes]]:
        """Finds the quotes that start a cell, each with its text if it is closed."""
        ends = rf"{self._mark}\r\n"
        return re.finditer(rf'(?<![^{ends}])(?>{_QUOTED}(?!")|")'.encode(), rows)

    def _unsound(self, rows: bytes, offset: int) -> DataError:
        """Returns the error for the first of `rows`, which starts at `offset`."""
        suspect = re.compile(rf"[\r\n]|{self._mark}\"$".encode())
        cell_end = re.compile(rf" *[{self._mark}\r\n]".encode())
        start = next(
            (
                cell.start()
                for cell in self._quoted_cells(rows)
                if cell[0] == b'"'
                or suspect.search(cell[0])
                or not cell_end.match(rows, cell.end())
            ),
            0,
        )
        return DataError(
            f"The quote that opens on line {self.line_at(offset + start)} of {self.path} "
            f"is not properly closed, so it may swallow other cells and rows. {REMEDY}"
        )

    def sound_rows(self) -> Iterator[tuple[int, bytes]]:
        """Yields blocks of whole rows with their offsets, and raises at an unsound row."""
        pattern = _rows_pattern(self._mark)
        some_rows = re.compile(pattern.encode())
        offset = 0
        rest = b""
        for block in self._blocks():
            rest += block
            end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
            rows = rest[:end]
            if b'"' in rows and not _are_only(rows, pattern):
                sound = some_rows.match(rows)
                rows = sound[0] if sound else b""
            yield offset, rows
            offset += len(rows)
            rest = rest[len(rows) :]
            if len(rest) > 2 * BLOCK_BYTES:
                break
        if b'"' in rest and re.search(rb"[\r\n]", rest):
            raise self._unsound(rest, offset)
        if rest:
            raise DataError(
                f"Line {self.line_at(offset)} of {self.path} is longer than "
                f"{2 * BLOCK_BYTES:,} bytes. Shorten it, or save the table as Parquet."
            )

    def check(self) -> bool:
        """Raises, naming its line, at the first quote that is not properly closed.

        Returns whether some cell holds a quote, and all such are escaped as in RFC 4180.
        """
        strict = _rows_pattern(self._mark, is_strict=True)
        is_strict, has_escape = True, False
        for _, rows in self.sound_rows():
            if is_strict and b'"' in rows:
                is_strict = _are_only(rows, strict)
                has_escape |= _matches(rows, rf'[^{self._mark}\r\n]""')
        return is_strict and has_escape

    def line_of(self, cell: str) -> int | None:
        """Returns the line on which a quoted cell with this text first opens."""
        wanted = cell.rstrip(" ")
        for offset, rows in self.sound_rows():
            for match in self._quoted_cells(rows):
                text = match[0][1:-1].replace(b'""', b'"').decode()
                if text.rstrip(" ") == wanted:
                    return self.line_at(offset + match.start())
        return None


def _matches(content: bytes, pattern: str) -> bool:
    return bool(pc.match_substring_regex(pa.scalar(content), pattern).as_py())
