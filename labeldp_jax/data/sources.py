"""Data sources: from a name, a path or an object to a `Dataset`."""

from __future__ import annotations

import dataclasses
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from labeldp_jax._exports import Deferred
from labeldp_jax.data import fashion_mnist, idx, images, numpy_files
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.data.tables import files, names, objects, parquet
from labeldp_jax.errors import DataError, DataWarning

if TYPE_CHECKING:
    from labeldp_jax.data import tfds
else:
    tfds = Deferred("labeldp_jax.data.tfds")


def _digits() -> Dataset:
    """Returns scikit-learn's 8x8 digits, a fixed fifth of them as the test split."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = digits.images.astype(np.uint8), digits.target
    # The legacy generator is the one whose stream NumPy promises never to change.
    is_test = np.random.RandomState(0).permutation(len(x)) < len(x) // 5
    return Dataset(
        Split(x[~is_test], y[~is_test]), Split(x[is_test], y[is_test]), 10, True
    )


def _from_parts(folder: Path, splits: Sequence[str], decimal: str | None) -> Dataset:
    """Reads the first two `splits` of a folder of Parquet parts."""
    if others := splits[2:]:
        message = f"The parts of {folder} that are named {names.listed(others)} were left out."
        warnings.warn(message, DataWarning, stacklevel=3)
    train, test = (files.read(folder, decimal=decimal, split=s) for s in splits[:2])
    return Dataset(Split(train, None), Split(test, None))


def is_table(x: object) -> bool:
    """Tells whether `x` is a pandas, Arrow or other table of named columns."""
    return hasattr(x, "columns") and (
        hasattr(x, "iloc") or hasattr(x, "__arrow_c_stream__")
    )


def _is_data_source(source: object) -> bool:
    return "tensorflow_datasets" in sys.modules and tfds.is_source(source)


def is_tabular(source: object) -> bool:
    """Tells whether `source` is a table, dicts, or a path or data source that may hold one."""
    is_stored = isinstance(source, str | os.PathLike) or _is_data_source(source)
    return is_stored or is_table(source) or objects.is_dicts(source)


def name_of(source: object) -> str | None:
    """Returns the name of a data set or a file, without the folders above it; or None."""
    if not isinstance(source, str | os.PathLike):
        return None
    if str(source).startswith("tfds:"):
        return str(source)
    return Path(source).absolute().name


def read(
    source: object,
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    keep_empty_rows: bool = False,
    label: str | None = None,
    ignore: Sequence[str] = (),
) -> Dataset:
    """Reads a `Dataset` from a file, a folder, a built-in name, or features that are in memory.

    For a table, the features are an Arrow table that still has the label's column. For a folder
    of images, they are an `Images` object that names the files. `fit` and `predict` take both.

    >>> read("digits").train.x.shape
    (1438, 8, 8)

    Args:
      source: A name ("digits", "fashion_mnist", "tfds:NAME" or "tfds:NAME:SPLIT"), a path, an
        array, a table, a dict, a list of dicts, or what `tfds.data_source` returns.
      encoding: The encoding of a text file without a byte order mark, such as "cp1251".
      decimal: A table's decimal mark, "." or ",", for cells that can be read with either.
      keep_empty_rows: Whether to keep a file's rows of empty cells, as prediction does. A blank
        line counts as such a row only in a table of one column.
      label: Has no effect, and nor has `ignore`: no warning depends on the cells of any column.
    """
    if _is_data_source(source):
        return tfds.read_source(source)
    if not is_tabular(source):
        return Dataset(Split(source, None))
    if isinstance(source, str | os.PathLike):
        if source == "digits":
            return _digits()
        if source == "fashion_mnist":
            return dataclasses.replace(fashion_mnist.read(), is_public=True)
        if str(source).startswith("tfds:"):
            return tfds.read(str(source).removeprefix("tfds:"))
        path = Path(source)
        if not path.exists():
            raise DataError(
                f"{path} does not exist. Give a table, a folder of images, an .npz file, "
                "digits, fashion_mnist or tfds:NAME."
            )
        if path.is_dir() and not parquet.is_folder(path):
            is_idx = idx.find(path, idx.FILES[0]) is not None
            return idx.read_folder(path) if is_idx else images.read_folder(path)
        if path.suffix.lower() == ".npz":
            return numpy_files.read_npz(path)
        if path.is_dir() and (splits := parquet.splits(path)):
            return _from_parts(path, splits, decimal)
    table = files.read(
        source, encoding=encoding, decimal=decimal, keep_empty_rows=keep_empty_rows
    )
    return Dataset(Split(table, None))
