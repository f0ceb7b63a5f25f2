"""Versioned files: JSON, safetensors and PNG, each of which names its format."""

import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from labeldp_jax.array_ops import checksum
from labeldp_jax.errors import StorageError
from labeldp_jax.storage import validation
from labeldp_jax.storage.drafts import drafted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSIONS = {
    "model": 2,
    "report": 1,
    "run": 1,
    "arrays": 1,
    "analysis": 1,
    "manifest": 2,
    "ledger": 3,
    "history": 1,
    "audit": 1,
    "rejections": 1,
    "evaluation": 1,
    "comparison": 1,
    "request": 1,
    "answer": 1,
    "released": 1,
}
"""The version that is written of each format. Older ones must stay readable."""

Arrays = dict[str, np.ndarray]


def write_bytes(path: Path, content: bytes, *, private: bool = False) -> None:
    """Replaces `path` whole or not at all, and durably."""
    with drafted(path, private=private) as file:
        file.write(content)


def write_figure(
    path: Path, figure: "Figure", *, private: bool = False, kind: str = "figure"
) -> None:
    """Writes a matplotlib figure as a PNG image, which names its `kind`."""
    image = io.BytesIO()
    mark = {"Source": f"labeldp_jax.{kind}"}
    figure.savefig(image, format="png", dpi=120, metadata=mark)
    write_bytes(path, image.getvalue(), private=private)


def is_figure(path: Path, kind: str = "figure", *, or_unmarked: bool = False) -> bool:
    """Tells whether `write_figure` wrote the file.

    Args:
      or_unmarked: Whether any of matplotlib's images will do, as version 0.1 wrote them.
    """
    with path.open("rb") as file:
        start = file.read(512)
    is_marked = f"tEXtSource\0labeldp_jax.{kind}".encode() in start
    return is_marked or (or_unmarked and b"tEXtSoftware\0Matplotlib" in start)


def header(kind: str) -> dict[str, Any]:
    """Returns the fields that name the format `kind` and its current version."""
    return {"format": f"labeldp_jax.{kind}", "format_version": VERSIONS[kind]}


def _check_header(path: Path, kind: str, document: object) -> None:
    if (
        not isinstance(document, dict)
        or document.get("format") != f"labeldp_jax.{kind}"
    ):
        raise StorageError(
            f"{path} is not a labeldp_jax {kind} file, or is damaged. "
            "Check the name, or restore a copy."
        )
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise _unreadable(path, ValueError("wrong format_version"))
    if version > VERSIONS[kind]:
        raise StorageError(
            f"{path} has format version {version!r}, and this labeldp_jax reads up to "
            f"{VERSIONS[kind]}. Upgrade labeldp_jax."
        )


def _unreadable(path: Path, error: Exception) -> StorageError:
    if isinstance(error, FileNotFoundError):
        return StorageError(f"{path} does not exist.")
    return StorageError(f"{path} is truncated or damaged ({error}). Restore a copy.")


def json_bytes(kind: str, content: Mapping[str, object]) -> bytes:
    """Returns `content` as JSON, with its format and version."""
    text = json.dumps({**header(kind), **content}, indent=2, allow_nan=False)
    return (text + "\n").encode()


def write_json(
    path: Path, kind: str, content: Mapping[str, object], *, private: bool = False
) -> None:
    """Writes `content` with its format and version."""
    write_bytes(path, json_bytes(kind, content), private=private)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


def _whole(text: str) -> int:
    _finite(text)
    return int(text)


def read_json(path: Path, kind: str) -> dict[str, Any]:
    """Returns a file of the format `kind` as a dict, with its format and version."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error
    return parse_json(text, path, kind)


def parse_json(text: bytes, path: Path, kind: str) -> dict[str, Any]:
    """Returns JSON of the format `kind`, which was found in the file `path`."""
    try:
        document = json.loads(
            text,
            parse_float=_finite,
            parse_constant=_finite,
            parse_int=_whole,
        )
    except (ValueError, RecursionError) as error:
        raise _unreadable(path, error) from error
    _check_header(path, kind, document)
    if wrong := validation.first_wrong(kind, document):
        raise _unreadable(path, ValueError(f"wrong {wrong}"))
    return document


def write_arrays(
    path: Path, arrays: Mapping[str, ArrayLike], *, private: bool = False
) -> None:
    """Writes named arrays as safetensors, with a version and a checksum."""
    host = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # One metadata entry: safetensors writes several in a random order.
    stored = json.dumps({**header("arrays"), "sha256": checksum(host)})
    write_bytes(path, safetensors.numpy.save(host, {"header": stored}), private=private)


def read_arrays(path: Path) -> Arrays:
    """Returns the named arrays of a file from `write_arrays`, after verifying its checksum."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            stored = json.loads((file.metadata() or {}).get("header", "null"))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise _unreadable(path, error) from error
    _check_header(path, "arrays", stored)
    if stored.get("sha256") != checksum(arrays):
        raise _unreadable(path, ValueError("wrong checksum"))
    return arrays
