"""Text encodings: UTF-8, or what a byte order mark or the user names."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from labeldp_jax.errors import DataError, SettingsError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _open(path: Path) -> pa.NativeFile:
    """Opens a file, through gzip if its name ends in .gz."""
    return pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None)


def _canonical_name(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise SettingsError(
            f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def codec_of(path: Path, encoding: str | None, *, starts_private: bool = False) -> str:
    """Returns the encoding by the byte order mark, or else the one that was named, or UTF-8.

    Args:
      starts_private: Whether the first bytes are a private record's. They could look like a
        mark, so they then cannot overrule a name.
    """
    named = None if encoding is None else _canonical_name(encoding)
    with _open(path) as file:
        start = file.read(4)
    marked = next(
        (codec for mark, codec in _MARKS.items() if start.startswith(mark)), None
    )
    if not (starts_private and named):
        return marked or named or "utf-8"
    if marked and not named.startswith(marked):
        raise DataError(
            f"{path} starts with the byte order mark of {marked.upper()}, but "
            f"--encoding names {named}. Leave out one of them."
        )
    return named


def blocks(path: Path, codec: str, size: int = 2**22) -> Iterator[bytes]:
    """Yields a file as UTF-8, without a byte order mark. UTF-8 itself passes unchecked."""
    with _open(path) as raw:
        file = pa.transcoding_input_stream(raw, codec, "utf-8")
        block = file.read(size + len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while block:
            yield block
            block = file.read(size)


def lines(path: Path, codec: str) -> Iterator[str]:
    """Yields the lines of a file, without their ends."""
    with io.TextIOWrapper(_open(path), codec) as file:
        for number, line in enumerate(file):
            if "\0" in line:  # As UTF-16 without a mark looks in any other encoding.
                raise UnicodeError
            text = line.removesuffix("\n")
            yield text if number else text.removeprefix("\ufeff")
