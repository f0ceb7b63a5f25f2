"""A ledger's stored form: JSON as an array of bytes, which any checkpoint library takes.

Bytes keep float64 figures exact where JAX has only float32. They are ASCII, so a
cast to any numeric type keeps them, and a checksum shows any other change.

The array begins with the JSON and ends with a `Mark`, and zeros fill the rest.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.base import Json
from labeldp_jax.errors import StorageError

_FORMAT = "labeldp_jax.ledger_state"
_VERSION = 1
BLOCK = 4096  # Records are padded, so that one fits the template of another.
_MARK = 128
_CHECKSUM = 9
_DIGEST = 16
NONE = "0" * _DIGEST


def digest(text: str | bytes) -> str:
    """Returns 16 hexadecimal digits that stand for `text`."""
    data = text.encode() if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:_DIGEST]


class Mark(NamedTuple):
    """Which run made the last charge, so that lanes of a stack can be told from copies.

    Attributes:
      kind: A digest of the run's settings.
      run: A digest that no run with other noise has.
      parent: The `identity` of the record that the run continued, if it is known.
      text: A digest of the record's text just after the charge.
      entry: The position of the run's event among the entries.
      repeats: How often the run was charged for it.
    """

    kind: str = NONE
    run: str = NONE
    parent: str = NONE
    text: str = NONE
    entry: int = 0
    repeats: int = 0


class Record(NamedTuple):
    """One ledger's JSON, and its mark. Without a mark, a copy looks like another run."""

    text: bytes
    mark: Mark | None

    @classmethod
    def of(cls, content: Mapping[str, object], mark: Mark | None = None) -> "Record":
        """Returns the record of `content`, with its version."""
        document = {"format": _FORMAT, "format_version": _VERSION, **content}
        return cls(json.dumps(document, default=np.generic.item).encode(), mark)

    @property
    def identity(self) -> str:
        """A digest that only its copies share, or `NONE` if it has no mark."""
        return NONE if self.mark is None else digest(self.text + _mark_line(self.mark))

    def content(self) -> Json:
        """Returns the document."""
        document = json.loads(self.text)
        if document["format_version"] > _VERSION:
            raise StorageError(
                f"The ledger has format version {document['format_version']}, and this "
                f"labeldp_jax reads up to {_VERSION}. Upgrade labeldp_jax."
            )
        return document


def _line(text: bytes) -> bytes:
    """Returns `text` behind its checksum."""
    return b"%08x %s" % (zlib.crc32(text), text)


def _mark_line(mark: Mark | None) -> bytes:
    return b"" if mark is None else _line(" ".join(map(str, mark)).encode())


def write(record: Record, least: int = 0) -> np.ndarray:
    """Returns the record as uint8[length], in whole blocks and at least `least` long."""
    line = _line(record.text)
    needed = max(len(line) + 1 + _MARK, least)
    length = needed + -needed % BLOCK
    mark = _mark_line(record.mark).ljust(_MARK, b"\0")
    return np.frombuffer(line.ljust(length - _MARK, b"\0") + mark, np.uint8)


def rewritten(array: jax.Array, old: Record, new: Record) -> jax.Array:
    """Returns `new` in place of a traced `array`, or zeros where that does not hold `old`."""
    line = np.frombuffer(_line(old.text) + b"\0", np.uint8)
    agrees = jnp.all(array[..., : len(line)] == line, axis=-1, keepdims=True)
    return jnp.where(agrees, write(new), 0)


def is_kind(array: jax.Array, kind: str) -> jax.Array:
    """Tells whether the mark in one `array`, which may be traced, has this kind."""
    stored = array[-_MARK + _CHECKSUM :][:_DIGEST]
    is_unmarked = jnp.all(stored == 0) & (kind == NONE)
    return is_unmarked | jnp.all(stored == np.frombuffer(kind.encode(), np.uint8))


def _damaged() -> StorageError:
    return StorageError(
        "The ledger's array is a template's, or is damaged, so it states no guarantee. "
        "Restore a checkpoint, and leave the ledger out of arithmetic on a state."
    )


def _checked(line: bytes) -> bytes:
    """Returns the text behind a checksum."""
    text = line[_CHECKSUM:]
    if line != _line(text) or not text:
        raise _damaged()
    return text


def _parsed(row: bytes) -> Record:
    line, _, rest = row.partition(b"\0")
    text = _checked(line)
    if not (mark := rest.strip(b"\0")):
        return Record(text, None)
    kind, run, parent, marked, entry, repeats = _checked(mark).decode().split()
    return Record(text, Mark(kind, run, parent, marked, int(entry), int(repeats)))


def read(array: jax.Array | np.ndarray) -> list[Record]:
    """Returns the records in [..., length]: one for each lane of any leading axes."""
    values = np.asarray(array)
    if not (values.ndim and values.size and np.isin(values, np.arange(128)).all()):
        raise _damaged()
    rows = values.reshape(-1, values.shape[-1]).astype(np.uint8)
    return [_parsed(row.tobytes()) for row in rows]
