"""IDX files, the format of MNIST and its relatives."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.errors import DataError

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def find(folder: Path, name: str) -> Path | None:
    """Returns the file `name` in `folder`, gzipped or not, if it is there."""
    return next(
        (p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None
    )


def contents(path: Path) -> bytes:
    """Returns the file's bytes, unzipped."""
    try:
        raw = path.read_bytes()
        return gzip.decompress(raw) if path.suffix == ".gz" else raw
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(
            f"{path} is truncated or damaged ({error}). Replace it."
        ) from error


def parse(raw: bytes, path: Path) -> np.ndarray:
    """Returns the array of unsigned bytes in `raw`."""
    has_magic = len(raw) >= 4 and raw[:3] == b"\0\0\x08"
    if has_magic and len(raw) >= (start := 4 + 4 * raw[3]):
        shape = np.frombuffer(raw[4:start], ">u4").tolist()
        if len(raw) - start == math.prod(shape):
            return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
    raise DataError(f"{path} is truncated or not an IDX file of bytes. Replace it.")


def read_folder(folder: Path) -> Dataset:
    """Reads a folder with MNIST's file names; all but the first are optional."""
    paths = [find(folder, name) for name in FILES]
    x, y, x_test, y_test = (parse(contents(p), p) if p else None for p in paths)
    if x is None:
        raise DataError(f"{folder} has no {FILES[0]}. Give a folder of IDX files.")
    return Dataset(Split(x, y), None if x_test is None else Split(x_test, y_test))
