"""The options of one reading of a file, and the warnings that it collects."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass
class Request:
    """The options and warnings of one reading. See `data.read` for the first two fields.

    Attributes:
      split: The parts to read, of a folder that holds several splits.
      notes: What the user should know of the reading. None depends on a cell.
    """

    encoding: str | None = None
    keep_empty_rows: bool = False
    split: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def note_titles(self, path: Path, titles: int, line: int) -> None:
        """Notes that the header is on `line`, if records above it were left out."""
        if titles:
            self.notes.append(
                f"Line {line} of {path} was taken for the header, and {titles} above it "
                "left out. If that is wrong, start the file with a name for each column."
            )
