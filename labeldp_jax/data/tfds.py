"""TensorFlow Datasets: its classification data sets, read without TensorFlow."""

import contextlib
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from labeldp_jax.data import scratch
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.errors import DataError, LabelDPError

_SIDE = 32  # For images of mixed sizes.


@contextlib.contextmanager
def _guarded(failure: str, remedy: str) -> Iterator[None]:
    """Sends what TFDS prints to standard error, and turns what it raises into one line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (LabelDPError, MemoryError):
        raise
    except Exception as error:  # Each data set's builder raises what it likes.
        cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
        raise DataError(f"{failure} ({cause}). {remedy}.") from error


def _sources(name: str) -> dict[str, Any]:
    """Returns the splits, preparing the data set if that is needed and possible."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder, registered

    # `tfds.data_source` asks the network for suggestions when a name has no builder in
    # this process, so prepared files are opened by the two calls that it would make.
    folder = os.environ.get("TFDS_DATA_DIR")
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=folder)
    except registered.DatasetNotFoundError:
        try:
            registered.imported_builder_cls(re.split("[/:]", name)[0])
        except registered.DatasetNotFoundError:
            raise DataError(
                f"There is no data set {name!r} in TFDS or in TFDS_DATA_DIR."
            ) from None
        if importlib.util.find_spec("tensorflow") is None:
            raise DataError(
                f"tfds:{name} is not prepared in TFDS_DATA_DIR, and preparing it needs "
                "TensorFlow. Install the extra labeldp-jax[tfds], then run this again."
            ) from None
        with _guarded(
            f"Cannot download and prepare tfds:{name}",
            "Check the name and the network, or set TFDS_DATA_DIR to a prepared copy",
        ):
            return tfds.data_source(
                name, data_dir=folder, builder_kwargs={"file_format": "array_record"}
            )
    file_format = getattr(builder.info.file_format, "value", None)
    if file_format not in ("array_record", "parquet"):
        raise DataError(
            f"tfds:{name} was prepared in a format that only TensorFlow reads. Prepare it "
            "in another TFDS_DATA_DIR with the file format array_record."
        )
    return builder.as_data_source()


def _is_in_catalogue(name: str) -> bool:
    """Tells a data set that TFDS publishes from one that the user has built."""
    from tensorflow_datasets.core import registered

    try:
        builder = registered.imported_builder_cls(re.split("[/:]", name)[0])
    except registered.DatasetNotFoundError:
        return False
    return builder.__module__.startswith("tensorflow_datasets.")


def _keys(info: Any, name: str) -> tuple[str, str]:
    """Returns the names of a data set's input and of its label."""
    keys = info.supervised_keys or ("image", "label")
    if not (
        all(isinstance(k, str) and k in info.features for k in keys)
        and hasattr(info.features[keys[1]], "names")
    ):
        raise DataError(f"tfds:{name} does not pair one input with a class label.")
    return keys[0], keys[1]


def _inputs(rows: Iterator[Any], feature: Any, name: str) -> Any:
    """Returns the rows as an array, or as a table if each is a dict."""
    rows = itertools.chain([first := next(rows)], rows)
    if isinstance(first, dict):
        import pyarrow as pa

        return pa.Table.from_pylist(
            [{k: np.asarray(v).item() for k, v in row.items()} for row in rows]
        )
    if None in feature.shape and len(feature.shape) != 3:
        raise DataError(f"The inputs of tfds:{name} vary in shape, and are not images.")
    if np.asarray(first).dtype.kind not in "biuf":
        raise DataError(f"The inputs of tfds:{name} are not numbers.")
    return scratch.join_arrays(np.asarray(row)[None] for row in rows)


def _resized(row: Any, feature: Any) -> Any:
    """Returns an image of a data set with mixed sizes at one size, and any other row as it is."""
    if isinstance(row, dict) or None not in feature.shape or len(feature.shape) != 3:
        return row
    from PIL import Image

    from labeldp_jax.data import pictures

    return pictures.resized(
        Image.fromarray(row[..., 0] if row.shape[2] == 1 else row), (_SIDE, _SIDE, 3)
    )


def _dataset(name: str) -> Dataset:
    sources = {str(split): source for split, source in _sources(name).items()}
    if "train" not in sources:
        raise DataError(f"tfds:{name} has no split named train.")
    info = sources["train"].dataset_info
    inputs, label = _keys(info, name)

    def split(source: Iterable[Mapping[str, Any]]) -> Split:
        labels = []

        def rows() -> Iterator[Any]:
            for row in source:
                labels.append(row[label])
                yield _resized(row[inputs], info.features[inputs])

        x, y = _inputs(rows(), info.features[inputs], name), np.array(labels)
        # TFDS gives -1 for the labels that a competition withholds.
        return Split(x, y if y.min() >= 0 else None)

    train = split(sources["train"])
    test = sources.get("test", sources.get("validation"))
    names = info.features[label].names
    has_numbers = any(text.strip().isdigit() for text in names)
    is_named = names and not has_numbers and len(set(names)) == len(names)
    return Dataset(
        train,
        None if test is None else split(test),
        names if is_named else info.features[label].num_classes,
        is_public=_is_in_catalogue(name),
    )


def read(name: str) -> Dataset:
    """Reads the splits `train` and `test` (or `validation`); the classes are its metadata's."""
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):
        raise DataError(f"{name!r} is not the name of a data set, such as cifar10.")
    with _guarded(
        f"Cannot read tfds:{name}",
        "If its files in TFDS_DATA_DIR are damaged, prepare it again",
    ):
        return _dataset(name)
