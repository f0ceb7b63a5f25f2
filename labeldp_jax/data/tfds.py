"""TensorFlow Datasets: its images, arrays, texts and tables, read without TensorFlow."""

import contextlib
import functools
import importlib.util
import io
import itertools
import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
import pyarrow as pa
from PIL import Image

from labeldp_jax.data import pictures, scratch, tfds_records
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.data.images import Images
from labeldp_jax.data.tables import files, names
from labeldp_jax.errors import DataError, LabelDPError
from labeldp_jax.labels.class_values import Classes

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetInfo
    from tensorflow_datasets.core.data_sources.base import BaseDataSource
    from tensorflow_datasets.features import FeatureConnector

_Keys: TypeAlias = tuple[str, ...]  # They lead through nested dicts of features to one.
_Features: TypeAlias = "dict[_Keys, FeatureConnector]"
_Row: TypeAlias = dict[_Keys, Any]  # A value's type is its feature's.

# A version begins with a digit or a star, and a split with a letter.
_SPELLING = re.compile(r"(\w+(?:/[\w.-]+)?(?::[\d.*]+)?)(?::([A-Za-z_].*))?")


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
        if isinstance(error, ImportError):
            remedy = "Install the package that is missing"
        elif isinstance(error, NotImplementedError):
            remedy = "TFDS decodes one of its features only with TensorFlow"
        raise DataError(f"{failure} ({cause}). {remedy}.") from error


def _reading(name: str) -> contextlib.AbstractContextManager[None]:
    remedy = "If its files in TFDS_DATA_DIR are damaged, prepare it again"
    return _guarded(f"Cannot read tfds:{name}", remedy)


def _prepared(name: str) -> "DatasetInfo":
    """Returns a data set's metadata, preparing it if that is needed and possible."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder, registered

    # `tfds.builder` asks the network for suggestions when a name has no builder in
    # this process, so prepared files are opened by the two calls that it would make.
    folder = os.environ.get("TFDS_DATA_DIR")
    with contextlib.suppress(registered.DatasetNotFoundError):
        return read_only_builder.builder_from_files(name, data_dir=folder).info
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
        )
    with _guarded(
        f"Cannot download and prepare tfds:{name}",
        "Check the name and the network, or set TFDS_DATA_DIR to a prepared copy",
    ):
        builder = tfds.builder(name, data_dir=folder)
        builder.download_and_prepare()
    return builder.info


def _is_in_catalogue(name: str) -> bool:
    """Tells a data set that TFDS publishes from one that the user has built."""
    from tensorflow_datasets.core import registered

    try:
        builder = registered.imported_builder_cls(name)
    except registered.DatasetNotFoundError:
        return False
    return builder.__module__.startswith("tensorflow_datasets.")


def _leaves(features: "FeatureConnector", keys: Iterable[str]) -> _Features:
    """Returns what these keys of a dict of features hold, at any depth."""
    leaves: _Features = {}
    for key in sorted(keys):
        feature = features[key]
        if hasattr(feature, "keys"):
            inner = _leaves(feature, feature.keys())
            leaves |= {(key, *path): leaf for path, leaf in inner.items()}
        else:
            leaves[(key,)] = feature
    return leaves


def _roles(info: "DatasetInfo") -> tuple[_Features, _Features]:
    """Returns a data set's inputs, and its label if it has one."""
    keys = {*info.features.keys()}
    if info.supervised_keys:
        inputs, labels = map(jax.tree.leaves, info.supervised_keys[:2])
    else:
        labels = [*keys & {"label"}]
        inputs = ["image"] if "image" in keys else [*keys - {"label"}]
    label = _leaves(info.features, labels)
    if len(label) > 1 or any(feature.shape for feature in label.values()):
        raise DataError(
            f"The target of tfds:{info.name} is not one class or one number for each row."
        )
    return _leaves(info.features, inputs), label


def _is_varying_image(feature: "FeatureConnector") -> bool:
    is_planar = len(feature.shape) == 3 and feature.shape[2] in (1, 3, 4, None)
    has_levels = feature.np_dtype in (np.uint8, np.uint16)
    return is_planar and has_levels and None in feature.shape


def _decoded(feature: "FeatureConnector", stored: object) -> object:
    """Returns a feature's value; for an image of varying size, the content of its file."""
    import tensorflow_datasets as tfds

    if not _is_varying_image(feature):
        return feature.decode_example_np(stored)
    if isinstance(feature, tfds.features.Image):
        return stored
    pixels = feature.decode_example_np(stored)
    is_grey = pixels.shape[2] == 1
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if is_grey else pixels).save(file, "TIFF")
    return file.getvalue()


def _examples(info: "DatasetInfo", split: str, features: _Features) -> Iterator[_Row]:
    """Yields each row's values of `features`. No other feature is decoded."""
    from tensorflow_datasets.core import example_parser

    parser = example_parser.ExampleParserNp(info.features.get_serialized_info())
    for record in tfds_records.read(info, split):
        example = parser.parse_example(record)
        yield {
            path: _decoded(feature, functools.reduce(operator.getitem, path, example))
            for path, feature in features.items()
        }


def _cell(value: object) -> object:
    """Returns a value as Python's numbers, text or lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [*map(_cell, value)]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _table(name: str, features: _Features, rows: Iterable[_Row]) -> pa.Table:
    """Returns a column for each feature, named without a dict that holds them all."""
    if deep := [path[-1] for path, kind in features.items() if len(kind.shape) > 1]:
        raise DataError(
            f"The inputs of tfds:{name} are read as a table, and a cell cannot hold the "
            f"image or matrix {names.listed(deep)}."
        )
    columns: dict[_Keys, list[object]] = {path: [] for path in features}
    for row in rows:
        for path, cells in columns.items():
            cells.append(_cell(row[path]))
    if len({path[0] for path in features}) == 1:
        columns = {path[1:] or path: cells for path, cells in columns.items()}
    return files.read({"/".join(path): cells for path, cells in columns.items()})


def _images(name: str, contents: Iterable[bytes]) -> Images:
    """Returns image files that lie one after another, in memory or else on disk."""
    ends = [0]

    def parts() -> Iterator[np.ndarray]:
        for content in contents:
            ends.append(ends[-1] + len(content))
            yield np.frombuffer(content, np.uint8)

    joined = scratch.join_arrays(parts())
    folder = Path(f"tfds:{name}")
    stored = (
        pictures.Stored(folder / str(row), joined[start:end])
        for row, (start, end) in enumerate(itertools.pairwise(ends))
    )
    return Images(folder, tuple(stored))


def _inputs(
    name: str, features: _Features, rows: Iterable[_Row]
) -> pa.Table | Images | np.ndarray:
    """Returns images of varying size as files, one tensor as an array, and else a table."""
    (path, feature), *others = features.items()
    is_numeric = np.dtype(feature.np_dtype).kind in "biuf"
    if others or not is_numeric or (len(path) > 1 and not feature.shape):
        return _table(name, features, rows)
    if _is_varying_image(feature):
        return _images(name, (row[path] for row in rows))
    if None in feature.shape:
        raise DataError(f"The inputs of tfds:{name} vary in shape, and are not images.")
    return scratch.join_arrays(np.asarray(row[path])[None] for row in rows)


def _check_split(info: "DatasetInfo", split: str) -> None:
    known = names.listed([*map(str, info.splits)])
    with _guarded(
        f"tfds:{info.name} has no split {split!r}",
        f"Name one of {known} or a slice of one, as in tfds:NAME:train[:10%]",
    ):
        if not info.splits[split].num_examples:
            raise ValueError("it has no rows")


def _split(
    info: "DatasetInfo", split: str, inputs: _Features, label: _Features
) -> Split:
    _check_split(info, split)
    labels: list[object] = []

    def rows() -> Iterator[_Row]:
        for row in _examples(info, split, inputs | label):
            labels.extend(_cell(row[path]) for path in label)
            yield row

    x = _inputs(info.name, inputs, rows())
    y = np.array(labels)
    # TFDS gives -1 for the classes that a competition withholds.
    is_withheld = _classes(label) is not None and y.min() < 0
    return Split(x, y if label and not is_withheld else None)


def _classes(label: _Features) -> Classes | None:
    """Returns the names or the number of a label's classes, if its metadata have them."""
    feature = next(iter(label.values()), None)
    if feature is None or not getattr(feature, "num_classes", None):
        return None
    spellings = feature.names
    has_numbers = any(text.strip().isdigit() for text in spellings)
    is_named = spellings and not has_numbers and len({*spellings}) == len(spellings)
    return spellings if is_named else feature.num_classes


def _dataset(info: "DatasetInfo", splits: Mapping[str, str]) -> Dataset:
    """Reads what `splits` gives for "train", and any that it gives for "test" or "validation"."""
    inputs, label = _roles(info)
    train = _split(info, splits.get("train", "train"), inputs, label)
    test = splits.get("test", splits.get("validation"))
    return Dataset(
        train,
        None if test is None else _split(info, test, inputs, label),
        _classes(label),
        is_public=_is_in_catalogue(info.name),
    )


def read(spelling: str) -> Dataset:
    """Reads NAME[/CONFIG][:VERSION][:SPLIT]. The classes are those of its metadata.

    Without a split, it reads `train`, and `test` or else `validation`.
    """
    if not (match := _SPELLING.fullmatch(spelling)):
        raise DataError(
            f"{spelling!r} is not the name of a data set, such as cifar10 or "
            "cifar10:train[:10%]."
        )
    name, split = match.groups()
    with _reading(name):
        info = _prepared(name)
        whole = {str(key): str(key) for key in info.splits}
        return _dataset(info, {"train": split} if split else whole)


def _by_split(source: object) -> "Mapping[str, BaseDataSource]":
    return source if isinstance(source, Mapping) else {"train": source}


def is_source(source: object) -> bool:
    """Tells whether `tfds.data_source` returned this: one split, or a dict of them."""
    from tensorflow_datasets.core.data_sources.base import BaseDataSource

    parts = _by_split(source).values()
    return bool(parts) and all(isinstance(part, BaseDataSource) for part in parts)


def read_source(source: object) -> Dataset:
    """Reads the splits that an object of `tfds.data_source` stands for."""
    parts = _by_split(source)
    if "train" not in parts:
        raise DataError("Give one data source, or a dict of them with the key train.")
    info = parts["train"].dataset_info
    if any(part.dataset_info.data_dir != info.data_dir for part in parts.values()):
        raise DataError("The data sources in a dict must be splits of one data set.")
    if any(part.decoders for part in parts.values()):
        raise DataError(
            "A data source's decoders would not be applied; leave them out."
        )
    with _reading(info.name):
        return _dataset(info, {str(key): part.split for key, part in parts.items()})
