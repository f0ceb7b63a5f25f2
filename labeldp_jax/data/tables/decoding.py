"""Turns bytes into text. No cell has a say in how another is decoded."""

import codecs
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


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise SettingsError(
            f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def declared(
    path: Path, encoding: str | None, *, starts_private: bool = False
) -> str | None:
    """Returns the encoding by the byte order mark, or else the one that was named.

    UTF-16 without a mark shows by the zero bytes in its first line. Where that is a
    private record, it has no say: nothing is guessed, and it cannot overrule a name.
    """
    named = None if encoding is None else _known(encoding)
    with _open(path) as file:
        start = (file.read(64).splitlines() or [b""])[0]
    for mark, codec in _MARKS.items():
        if not start.startswith(mark):
            continue
        if starts_private and named and not named.startswith(codec):
            raise DataError(
                f"{path} starts with the byte order mark of {codec.upper()}, but "
                f"--encoding names {named}. Leave out one of them."
            )
        return named if starts_private and named else codec
    if named is None and not starts_private and start.count(0) > len(start) / 4:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return named


def blocks(path: Path, codec: str, size: int = 2**22) -> Iterator[bytes]:
    """Yields a file as UTF-8, without a byte order mark. UTF-8 itself passes unchecked."""
    with _open(path) as raw:
        file = pa.transcoding_input_stream(raw, codec, "utf-8")
        block = file.read(size + len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while block:
            yield block
            block = file.read(size)


def lines(path: Path, codec: str | None) -> Iterator[str]:
    """Yields the lines of a file in `codec` or else UTF-8, and raises at any other."""
    number = 0
    waiting: list[bytes] = []

    def decoded() -> Iterator[str]:
        nonlocal number
        for line in b"".join(waiting).splitlines():
            number += 1
            if b"\0" in line or not is_utf8(line):
                raise wrong_encoding(path, number, codec)
            yield line.decode()

    for block in blocks(path, codec or "utf-8"):
        whole, end, rest = block.rpartition(b"\n")
        if end:
            waiting.append(whole + end)
            yield from decoded()
            waiting.clear()
        waiting.append(rest)
    yield from decoded()


def is_utf8(content: bytes) -> bool:
    """Tells whether all of `content` is valid UTF-8."""
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True


def cell(content: bytes) -> str:
    """Decodes one cell of a table that declares no encoding."""
    return content.decode("utf-8" if is_utf8(content) else "cp1252")


def wrong_encoding(path: Path, line: int, codec: str | None) -> DataError:
    """Returns the error for a line that cannot be decoded."""
    return DataError(
        f"Line {line} of {path} is not {(codec or 'utf-8').upper()}. Save it as UTF-8, "
        "or name its encoding, as in --encoding cp1252 or --encoding utf-16-le."
    )
