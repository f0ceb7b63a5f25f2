"""Turns what the user names as data into rows of numbers and their labels."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import data, errors, options, storage
from labeldp_jax.data.images import MAX_SIDE, Images
from labeldp_jax.data.tables import files, labels, private, spans
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.handover.manifest import Manifest, path_for
from labeldp_jax.labels import ClassSpace


def features(
    x: Any,
    schema: Schema | None,
    shape: tuple[int, ...] | None,
    name: str = "features",
    *,
    row_by_row: bool = False,
) -> np.ndarray:
    """Returns checked rows from the features of a `Split`, for a model's `schema` and `shape`."""
    if isinstance(x, Images):
        x = x.pixels(shape or x.shape())
    elif isinstance(x, pa.Table) and schema is not None:
        x = schema.features(x, row_by_row=row_by_row)
    elif isinstance(x, pa.Table):  # For a model of arrays, the columns in their order.
        x = np.column_stack(
            [
                Column(n, c).read("number", ".")
                for n, c in zip(x.column_names, x.columns, strict=True)
            ]
        )
    return data.check_features(x, shape=shape, name=name)


def _check_cut_cells(
    table: pa.Table, secret: Sequence[str], classes: np.ndarray | None
) -> None:
    """Raises if a cell may hold a label from any of the columns `secret` that the table has."""
    keys = {files.key(name) for name in secret}
    found = [name for name in table.column_names if files.key(name) in keys]
    if classes is not None:
        for label in found:
            spans.check_labels(table, label, classes)
    elif found:
        spans.check_any_column(table)


class Labelled(NamedTuple):
    """The labels of the rows that have one, and which those are, if not all."""

    y: np.ndarray
    rows: np.ndarray | None = None

    def of(self, array: np.ndarray) -> np.ndarray:
        """Returns the rows of `array` that have a label."""
        if self.rows is None or self.rows.all():
            return array
        return storage.take(array, np.flatnonzero(self.rows))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(options.Reading):
    """The arguments of `fit` that say how to read the data; see there."""

    id: str | None = None
    group: Any = None
    allow_unlabelled: bool = False
    private_features: bool = False

    def __post_init__(self) -> None:
        for name in ("ignore", "categorical"):
            if isinstance(names := getattr(self, name), str):
                object.__setattr__(self, name, [names])

    def check(self, x: Any) -> None:
        """Raises if a setting means nothing for features of this kind."""
        given = [
            name
            for name in ("ignore", "categorical", "id", "allow_unlabelled")
            if getattr(self, name)
        ]
        given += ["group"] * isinstance(self.group, str)
        if given and not isinstance(x, pa.Table):
            raise SettingsError(f"{given[0]} is for tables; leave it out.")
        if self.image_size is not None and not isinstance(x, Images):
            raise SettingsError("image_size is for folders of images; leave it out.")

    def used(self, x: Any) -> Any:
        """Returns a table without the columns to ignore."""
        if not self.ignore:
            return x
        return x.drop_columns(
            [files.find(x.column_names, name) for name in self.ignore]
        )

    def layout(
        self,
        x: Any,
        public: Any,
        secret: Sequence[str],
        classes: np.ndarray | None = None,
    ) -> tuple[Schema | None, tuple[int, ...] | None]:
        """Returns the schema of a table, or the shape of images, from public rows alone."""
        source = x if public is None else public
        if public is None and self.private_features:
            if isinstance(x, pa.Table):
                raise DataError(
                    "A table's column types, medians and categories would be read from private "
                    "records. Give public rows with --public; or for dp-sgd, use --protect label."
                )
            side = errors.integer("image_size", self.image_size or 32, 8, MAX_SIDE)
            return None, (side, side, 3) if isinstance(x, Images) else None
        if isinstance(source, Images):
            return None, source.shape(self.image_size)
        if not isinstance(x, pa.Table):
            return None, None
        if not isinstance(source, pa.Table):
            raise DataError("The data are a table, so the public rows must be one too.")
        if public is not None or classes is not None:
            _check_cut_cells(source, secret, classes)
        named = [
            *self.ignore,
            *(n for n in (self.id, self.group) if isinstance(n, str)),
        ]
        ignored = [*secret, *(files.find(x.column_names, name) for name in named)]
        schema = Schema.fit(source, ignore=ignored, categorical=self.categorical)
        if public is not None:
            private.check(x, public, schema)
        return schema, None

    def labels(
        self, split: data.Split, column: str | None, space: ClassSpace, part: str = ""
    ) -> Labelled:
        """Returns the positions of a split's own labels, or of those in `column`."""
        if split.y is not None:
            return Labelled(space.encode(split.y, name=f"{part}label"))
        if not isinstance(split.x, pa.Table):
            raise DataError(
                f"The {part}data have no labels. In an .npz, name them y; put images "
                "in a folder a class."
            )
        label = files.find_label(split.x.column_names, column)
        spans.check_labels(split.x, label, space.values)
        found = space.encode_cells(split.x[label], allow_empty=self.allow_unlabelled)
        return Labelled(found[found != labels.UNLABELLED], found != labels.UNLABELLED)

    def groups(self, x: Any, label: str | None) -> np.ndarray | None:
        """Returns a number for each row's person."""
        if self.group is None:
            return None
        if isinstance(self.group, str):
            if (name := files.find(x.column_names, self.group)) == label:
                raise DataError("The label cannot name the groups.")
            spans.check_any_column(x)  # A cut cell would give a row another's person.
            return labels.identifiers(x[name], name)
        if np.shape(self.group) != (len(x),):
            raise DataError(
                "group must be the name of a column, or hold a value for each row."
            )
        return labels.identifiers(pa.chunked_array([np.asarray(self.group)]), "group")


def find_manifest(source: Any, manifest: Any) -> Manifest | None:
    """Returns the manifest that was given, or that lies beside the table's file."""
    if (
        manifest is None
        and isinstance(source, str | os.PathLike)
        and path_for(source).is_file()
    ):
        manifest = path_for(source)
    return (
        manifest if isinstance(manifest, Manifest | None) else Manifest.read(manifest)
    )


def check_apart(x: Any, y: Any) -> None:
    """Raises if a table of features still holds the labels `y`, under any name or spelling."""
    if y is None or not data.is_table(x) or np.size(y) != len(x):
        return
    rows = np.linspace(0, len(x) - 1, min(len(x), 2000)).astype(int)
    own = np.unique(np.ravel(y)[rows].astype(str), return_inverse=True)[1]
    is_telling = (
        np.sort(np.bincount(own))[:-1].sum() >= 10
    )  # Else a match may be chance.
    is_frame = hasattr(x, "iloc")
    sample = (
        x.iloc[rows].to_dict("list") if is_frame else pa.table(x).take(rows).to_pydict()
    )
    for name, column in sample.items():
        codes = np.unique([*map(str, column)], return_inverse=True)[1]
        is_same = (
            codes.max() == own.max()
            and len({*zip(codes, own, strict=True)}) == own.max() + 1
        )
        if (is_same and is_telling) or str(name) == getattr(y, "name", None):
            raise DataError(
                f"The features hold the labels, unprotected, as {name!r}. Drop that column."
            )
