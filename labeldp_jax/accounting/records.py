"""A ledger's stored form: JSON as an array of bytes, which any checkpoint library takes.

Bytes keep float64 figures exact where JAX has only float32. They are ASCII, so a
cast to any numeric type keeps them, and a checksum shows any other change.
"""

import json
import zlib
from collections.abc import Mapping

import jax
import numpy as np

from labeldp_jax.base import Json
from labeldp_jax.errors import StorageError

_FORMAT = "labeldp_jax.ledger_state"
_VERSION = 1
_BLOCK = 4096  # Records are padded, so that one fits the template of another.


def _line(text: bytes) -> bytes:
    """Returns `text` behind its checksum."""
    return b"%08x %s" % (zlib.crc32(text), text)


def write(content: Mapping[str, object]) -> np.ndarray:
    """Returns a checksum, a space and `content` with its version, padded with zeros."""
    document = {"format": _FORMAT, "format_version": _VERSION, **content}
    line = _line(json.dumps(document, default=np.generic.item).encode())
    return np.frombuffer(line + bytes(-len(line) % _BLOCK), np.uint8)


def read(record: jax.Array | np.ndarray) -> Json:
    """Returns the document in a record. Leading axes, as vmap adds, must hold equal copies."""
    copies = np.asarray(record)
    line = b""
    if copies.ndim and copies.size:
        first = copies.reshape(-1, copies.shape[-1])[0]
        if np.all(copies == first) and np.isin(first, np.arange(128)).all():
            line = first.astype(np.uint8).tobytes().rstrip(b"\0")
    text = line.partition(b" ")[2]
    if line != _line(text) or not text:
        raise StorageError(
            "The ledger's array is damaged, or mixes different ledgers. Restore a "
            "copy, and leave the ledger out of arithmetic on a state."
        )
    document = json.loads(text)
    if document["format_version"] > _VERSION:
        raise StorageError(
            f"The ledger has format version {document['format_version']}, and this "
            f"labeldp_jax reads up to {_VERSION}. Upgrade labeldp_jax."
        )
    return document
