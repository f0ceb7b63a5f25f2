"""Carries the options for reading one file, and collects the reader's warnings."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from labeldp_jax.data.tables import decoding, names


@dataclasses.dataclass
class Request:
    """Goes with one reading of a file. See `data.read` for the first two fields.

    Attributes:
      is_private: Whether whole records are protected. No cell is then guessed at.
      notes: What the user should know of the reading. None depends on a label.
      guessed: The columns in which some cell was taken for Windows-1252, with their file.
    """

    encoding: str | None = None
    keep_empty_rows: bool = False
    is_private: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    guessed: dict[str, Path] = dataclasses.field(default_factory=dict)

    def codec(self, path: Path, *, starts_private: bool = False) -> str | None:
        """Returns the encoding that the file or the user declares; see `decoding.declared`."""
        codec = decoding.declared(path, self.encoding, starts_private=starts_private)
        if self.encoding is None and codec not in (None, "utf-8"):
            self.notes.append(
                f"{path} was read as {codec.upper()}. Give --encoding {codec} to say so."
            )
        return codec or ("utf-8" if self.is_private else None)

    def note_titles(self, path: Path, titles: int, line: int) -> None:
        """Notes that the header is on `line`, if records above it were left out."""
        if titles:
            self.notes.append(
                f"Line {line} of {path} was taken for the header, and {titles} above it "
                "left out. If that is wrong, start the file with a name for each column."
            )

    def remarks(self, label: str | None, unused: Sequence[str] = ()) -> list[str]:
        """Returns the notes, and one on the guessed columns but the label and `unused`.

        A column is often left out because it gives the label away.
        """
        labels = names.LABEL_NAMES if label is None else (label,)
        secret = {names.key(name) for name in (*labels, *unused)}
        columns = sorted(n for n in self.guessed if names.key(n) not in secret)
        if not columns:
            return self.notes
        guess = (
            f"{self.guessed[columns[0]]} has cells in {names.listed(columns)} that are "
            "not UTF-8, which were read as Windows-1252. Name the file's encoding, as in "
            "--encoding cp1252 or --encoding cp1251."
        )
        return [*self.notes, guess]
