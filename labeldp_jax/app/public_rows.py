"""The rows that the user declares public: reading the test rows, and refusing overlaps."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from labeldp_jax import data
from labeldp_jax.app import label_reading
from labeldp_jax.app.handover.manifest import Manifest, is_part_of
from labeldp_jax.app.reading import Reading
from labeldp_jax.app.weighting import Exposure
from labeldp_jax.data.featurizers import Layout
from labeldp_jax.data.label_readers import LabelReader
from labeldp_jax.errors import DataError

OVERLAPS = {
    "test-overlap": "Test rows repeat training rows. Test labels count as public, so the test "
    "scores would reveal those labels. Give other rows as --test.",
    "public-overlap": "Many rows are both private and public, so their features would not be "
    "protected. Give other rows as --public.",
}


class TestRows(NamedTuple):
    """The test rows that have a label.

    Attributes:
      y: Their encoded labels; or with a `manifest`, what `space.score_release` takes.
      sparse_x: The sparse features of a table with ids or text.
      fingerprints: What tells the rows of such a table apart.
      manifest: That of the labels, if they are randomized.
      exposures: Those of the rows, if the model takes any.
    """

    x: np.ndarray
    y: np.ndarray
    sparse_x: sparse.csr_array | None
    fingerprints: np.ndarray | None
    manifest: Manifest | None
    exposures: np.ndarray | None


def bundled_test(dataset: data.Dataset) -> data.Split | None:
    """Returns the source's own test split, if it has one with labels."""
    test = dataset.test
    has_labels = test is not None and (test.y is not None or data.is_table(test.x))
    return test if has_labels else None


def test_split(
    test: object, dataset: data.Dataset, reading: Reading
) -> data.Split | None:
    """Returns the rows that `test` names, or else a published data set's own."""
    if test is None:
        return bundled_test(dataset) if dataset.is_public else None
    if isinstance(test, tuple | list):
        are_dicts = test and all(isinstance(row, Mapping) for row in test)
        if not are_dicts:
            if len(test) != 2:
                raise DataError("test must be a pair of features and labels.")
            return data.Split(reading.read(test[0]).train.x, test[1])
    named = reading.read(test).labelled()
    has_classes = dataset.classes is not None
    return (named.with_classes(dataset.classes) if has_classes else named).split()


def cut_from(manifest: Manifest | None, test: data.Split) -> Manifest | None:
    """Returns the manifest of the training labels, if the test labels are of that release."""
    if manifest is None or not isinstance(table := test.x, pa.Table):
        return None
    if test.y is not None:
        if not manifest.is_one_column or np.size(test.y) != len(table):
            return None
        table = label_reading.with_release(table, test.y, manifest)
    return manifest if is_part_of(manifest, table) else None


def read_test(
    split: data.Split,
    column: str | None,
    space: LabelReader,
    layout: Layout,
    reading: Reading,
    *,
    manifest: Manifest | None,
    exposure: Exposure | None,
) -> TestRows:
    """Reads an arranged test split as training's was. Its labels may have a `manifest`."""
    x = layout.rows(split.x, "test features")
    labelled = label_reading.read(
        split,
        column if split.y is None and manifest is None else None,
        space,
        manifest=manifest,
        allow_unlabelled=reading.allow_unlabelled,
        allowed=reading.allowed,
        decimal=reading.decimal,
        part="test ",
    )
    if manifest is not None:
        labelled = labelled.unbiased(manifest, space)
    exposures = None
    if exposure is not None:
        if exposure.column is None:
            raise DataError("To score test rows, give the exposure as a column's name.")
        exposures = exposure.of(split.x, None, labelled.num_rows)
    return TestRows(
        labelled.of_features(x, "test "),
        labelled.y,
        labelled.of_optional(layout.sparse_x(split.x)),
        labelled.of_optional(layout.fingerprints(split.x, x)),
        manifest,
        labelled.of_optional(exposures),
    )


def _is_shared(source: object, other: object) -> bool:
    if isinstance(source, np.ndarray) and isinstance(other, np.ndarray):
        return np.shares_memory(source, other)
    if isinstance(source, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return Path(source).resolve() == Path(other).resolve()
    return source is other


def shared_sources(
    x: object, dataset: data.Dataset, test: object, public: object
) -> tuple[str, ...]:
    """Returns the `OVERLAPS` of rows that come from the file or memory of `x`. It reads none."""
    test_x = test[0] if isinstance(test, tuple | list) and test else test
    shared = []
    if dataset.test is None and _is_shared(x, test_x):
        shared.append("test-overlap")
    if _is_shared(x, public):
        shared.append("public-overlap")
    return tuple(shared)
