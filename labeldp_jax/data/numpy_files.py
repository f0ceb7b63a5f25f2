"""NumPy's files: .npz archives of a data set, and .npy arrays such as teachers' votes."""

import math
import os
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import array_ops
from labeldp_jax.data import scratch
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.errors import DataError, StorageError

_NAMES = ("x", "y", "x_train", "y_train", "x_test", "y_test", "classes")


def _mapped(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """Memory-maps a large array in place, or unzipped on disk, after checking its CRC."""
    with archive.open(entry) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        header = (
            np.lib.format.read_array_header_1_0
            if is_version_1
            else np.lib.format.read_array_header_2_0
        )
        (shape, is_fortran, dtype), start = header(file), file.tell()
        if dtype.hasobject:
            raise ValueError("allow_pickle")
        if start + dtype.itemsize * math.prod(shape) != entry.file_size:
            raise ValueError("wrong size")
        blocks = (
            np.frombuffer(b, np.uint8) for b in iter(lambda: file.read(2**24), b"")
        )
        if entry.compress_type != zipfile.ZIP_STORED:
            content = scratch.join_arrays(blocks)
        else:
            size, whole = sum(map(len, blocks)), np.memmap(path, np.uint8, "r")
            # The entry's own header has 30 bytes, which end in the lengths of two fields.
            start += entry.header_offset + 30
            start += sum(
                struct.unpack_from("<HH", whole.data, entry.header_offset + 26)
            )
            content = whole[start : start + size]
    return content.view(dtype).reshape(shape, order="F" if is_fortran else "C")


def _array(path: Path, archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    assert archive.zip is not None
    entry = archive.zip.NameToInfo.get(f"{name}.npy")
    is_features = name.lower().startswith("x")
    if is_features and entry and entry.file_size > max(array_ops.max_bytes(), 2**10):
        return _mapped(path, archive.zip, entry)
    return archive[name]


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {
                n.lower(): _array(path, archive, n)
                for n in archive.files
                if n.lower() in _NAMES
            }
    except StorageError:
        raise
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise DataError(
                f"{path} holds Python objects, which only pickle could load. "
                "Save text with astype(str) and numbers with astype(float)."
            ) from error
        raise DataError(
            f"{path} is truncated, damaged or not an .npz file. Write it again with "
            "numpy.savez."
        ) from error


def read_npz(path: Path) -> Dataset:
    """Returns the arrays `x` and `y` (or `x_train`, `y_train`), `x_test`, `y_test`, `classes`."""
    arrays = _arrays(path)
    if "x" in arrays and "x_train" in arrays:
        raise DataError(f"{path} holds both x and x_train. Keep one of them.")
    splits = [
        Split(arrays["x" + suffix], arrays.get("y" + suffix))
        for suffix in ("", "_train", "_test")
        if "x" + suffix in arrays
    ]
    if not splits:
        raise DataError(f"{path} has no array named x or x_train. Rename the features.")
    classes = arrays.get("classes")
    if "x" not in arrays and "x_train" not in arrays:
        splits.insert(0, Split(splits[0].x[:0], None))
    return Dataset(
        splits[0],
        splits[1] if len(splits) > 1 else None,
        classes.item() if classes is not None and classes.ndim == 0 else classes,
    )


def read_array(path: str | os.PathLike[str]) -> np.ndarray:
    """Returns the array in an .npy file, without pickle."""
    try:
        with Path(path).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError) as error:
        raise DataError(
            f"{path} is not a whole .npy file of numbers. Write it with numpy.save."
        ) from error


def read_votes(votes: ArrayLike | os.PathLike[str]) -> np.ndarray:
    """Returns int32[queries, classes] of counts, from an array or an .npy file."""
    if isinstance(votes, str | os.PathLike):
        votes = read_array(votes)
    return array_ops.check_votes(votes)
