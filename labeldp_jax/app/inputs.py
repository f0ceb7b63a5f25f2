"""Reads and checks the data that `fit` is given, and gathers the public facts about them."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from labeldp_jax import array_ops, data, errors
from labeldp_jax.app import reading
from labeldp_jax.app.handover.manifest import Manifest, is_part_of
from labeldp_jax.app.plans.base import DataInfo, HandedOver
from labeldp_jax.array_ops.order import share_copied
from labeldp_jax.base import Progress
from labeldp_jax.data.featurizers import Layout
from labeldp_jax.data.label_checks import check_features
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    PairReader,
)
from labeldp_jax.data.sources import name_of
from labeldp_jax.data.tables import columns, files
from labeldp_jax.data.tables.schema import Schema, is_unnamed
from labeldp_jax.features import ColumnMap
from labeldp_jax.labels.class_values import class_values, match_labels
from labeldp_jax.pretrained.items import Embedder
from labeldp_jax.refusals import Allowed

_OVERLAPS = {
    "test-overlap": "Test rows repeat training rows. Test labels count as public, so the test "
    "scores would reveal those labels. Give other rows as --test.",
    "public-overlap": "Many rows are both private and public, so their features would not be "
    "protected. Give other rows as --public.",
}


class Origin(NamedTuple):
    """Where the training rows came from.

    Attributes:
      name: That of their file or data set; None if they were in memory.
      label: The column of their labels, if they had one.
      shared: The names in `_OVERLAPS` of other rows that came from the same file or memory.
      has_unnamed_test: Whether the source has a test split that may be secret too.
    """

    name: str | None = None
    label: str | None = None
    shared: tuple[str, ...] = ()
    has_unnamed_test: bool = False


class Inputs(NamedTuple):
    """The checked arrays.

    Attributes:
      y: The labels; or with `teachers` their votes, and with `manifest` a release.
      hides_features: Whether whole records are private, and not only their labels.
      terms: The sparse features of `x`, if it has ids or text and they are public.
      fingerprints: For tables with ids or text, what tells apart the rows of `features`,
        `test` and `public`.
      test_manifest: That of the test labels, if they are randomized. They are then given
        as `space.score_release` takes them.
      embedder: The pretrained encoder that made `x`, or a part of it.
      table: The table that `x` was read from, if any, with its labelled rows alone.
    """

    x: np.ndarray
    y: np.ndarray
    space: LabelReader
    test: tuple[np.ndarray, np.ndarray] | None
    public: np.ndarray | None
    schema: Schema | None
    groups: np.ndarray | None
    manifest: Manifest | None
    teachers: int | None
    hides_features: bool
    origin: Origin
    sparse_x: sparse.csr_array | None = None
    test_sparse_x: sparse.csr_array | None = None
    fingerprints: Mapping[str, np.ndarray] = {}
    test_manifest: Manifest | None = None
    embedder: Embedder | None = None
    table: pa.Table | None = None

    @property
    def public_columns(self) -> list[str]:
        """The columns that the model reads, unless they are protected too."""
        fields = self.schema.fields if self.schema and not self.hides_features else ()
        return [field.name for field in fields]

    def comparable(self) -> dict[str, np.ndarray]:
        """Returns `features`, and any `test` and `public`, in a form that tells rows apart."""
        test = None if self.test is None else self.test[0]
        arrays = {"features": self.x, "test": test, "public": self.public}
        given = {name: rows for name, rows in arrays.items() if rows is not None}
        return {**given, **self.fingerprints}

    def _columns(self) -> ColumnMap | None:
        if self.schema is not None:
            return self.schema.column_map()
        if self.embedder is not None:
            return ColumnMap.numbered(self.x.shape[-1], is_embedding=True)
        return None

    def info(self, cap: int | None = None) -> DataInfo:
        """Returns what a method may know, once each group is cut to `cap` rows."""
        rows = len(self.x)
        if self.groups is not None:
            sizes = np.unique(self.groups, return_counts=True)[1]
            rows = int(sizes.clip(max=cap or 1).sum())
        manifest = self.manifest
        return DataInfo(
            rows,
            self.space,
            self.x.shape[1:],
            self.x.dtype.name,
            self._columns(),
            public_rows=None if self.public is None else len(self.public),
            teachers=self.teachers,
            handed_over=HandedOver(
                manifest.mechanism, manifest.randomizer, manifest.guarantee
            )
            if manifest
            else None,
        )

    def digests(self) -> dict[str, str]:
        """Returns hashes by which a resumed run recognizes these inputs. They are private."""
        rows = self.comparable()
        arrays = {
            "features": rows["features"],
            "labels": self.y,
            "public": rows.get("public"),
            "groups": self.groups,
        }
        found = {
            name: array_ops.digest(a) for name, a in arrays.items() if a is not None
        }
        if self.schema and (rules := self.schema.fields[0].rules) > columns.FIRST_RULES:
            found["table rules"] = str(rules)
        if revision := self.embedder and self.embedder.describe().get("revision"):
            found["revision"] = revision
        return found

    def say_columns(self, progress: Progress) -> None:
        """Says how each column was read. Private records had no say in that."""
        if self.schema is None:
            return
        alike: dict[str, list[str]] = {}
        for name, how in self.schema.readings.items():
            alike.setdefault(how, []).append(name)
        progress.say("columns:")
        for how, names in sorted(alike.items()):
            progress.say(f"  {how}: {', '.join(names)}")
        if self.hides_features:
            progress.say(
                "the public rows settled this; in private rows, other categories have no "
                "feature and words among numbers are missing, and neither is counted"
            )

    def suggest_encoder(self, progress: Progress) -> None:
        """Names the flag that does most for the accuracy on images or text."""
        fields = self.schema.fields if self.schema else ()
        if any(field.kind == "text" for field in fields):
            what, name = "text", "sentence-transformers/all-MiniLM-L6-v2"
        elif self.info().is_image and not fields:
            what, name = "photographs", "facebook/dinov2-small"
        else:
            return
        progress.say(
            f"for {what}, --encoder pretrained:{name} is often more accurate; it downloads "
            "that model"
        )

    def warn_of_dense_use(self) -> None:
        """Names the ids of which a model that reads no terms sees only the common ones."""
        for field in self.schema.fields if self.schema else ():
            if field.arrays and field.kind == "category":
                warnings.warn(
                    f"This model tells only the {len(field.categories):,} commonest of the "
                    f"{len(field.arrays['ids']):,} values in the column {field.name!r} apart. "
                    "Under label DP, --model sparse-linear uses them all.",
                    errors.DataWarning,
                    stacklevel=3,
                )

    def check_overlaps(self, allowed: Allowed) -> None:
        """Raises if rows that were declared public repeat training rows."""
        rows = self.comparable()
        train = rows["features"]
        found = {*self.origin.shared}
        if "test" in rows and share_copied(rows["test"], train) > 0.5:
            found.add("test-overlap")
        if self.manifest is not None and self.manifest == self.test_manifest:
            found.discard("test-overlap")  # Both are noisy labels of one release.
        if (public := rows.get("public")) is not None:
            shares = share_copied(public, train), share_copied(train, public)
            found |= {"public-overlap"} if max(shares) > 0.25 else set()
        for name in sorted(found):
            allowed.refuse(name, _OVERLAPS[name])

    def warn_of_unnamed_test(self) -> None:
        """Says why there are no test scores."""
        if self.origin.has_unnamed_test:
            warnings.warn(
                f"The test split of {self.origin.name} is not scored, since its labels may be "
                "secret too. If they are public, name it with --test; if not, use evaluate.",
                errors.DataWarning,
                stacklevel=3,
            )


def _paired(
    x: np.ndarray, labelled: reading.Labelled, part: str = ""
) -> tuple[np.ndarray, np.ndarray]:
    if len(x := labelled.of(x)) != len(labelled.y):
        raise errors.DataError(
            f"Got {len(x)} rows of {part}features and {len(labelled.y)} labels; each row needs one."
        )
    if not len(x):
        raise errors.DataError(f"No {part}row has a label.")
    return x, labelled.y


def _fingerprints(
    name: str,
    layout: Layout,
    table: Any,
    x: np.ndarray,
    labelled: reading.Labelled | None = None,
) -> dict[str, np.ndarray]:
    if (found := layout.fingerprints(table, x)) is None:
        return {}
    return {name: found if labelled is None else labelled.of(found)}


def _as_public_type(x: np.ndarray, public: np.ndarray) -> np.ndarray:
    """Casts private rows to the public rows' dtype, since the saved model reveals its dtype."""
    if public.dtype.kind != "f" and not np.can_cast(x.dtype, public.dtype):
        raise errors.DataError(
            f"Public rows are {public.dtype} and private ones {x.dtype}. Give both one type."
        )
    return x.astype(public.dtype, copy=False)


def with_classes(
    dataset: data.Dataset, classes: Any, manifest: Manifest | None
) -> data.Dataset:
    """Returns the data under the class set of the release, the user or the source."""
    if manifest is None:
        return dataset.with_classes(classes)
    if classes is not None and sorted(
        match_labels(class_values(classes).tolist(), manifest.classes)
    ) != [*range(len(manifest.classes))]:
        raise errors.SettingsError(
            f"The release has the classes {[*manifest.classes]}. Leave out --classes."
        )
    return dataset.with_classes(manifest.classes)


def with_space(
    dataset: data.Dataset,
    classes: Any,
    how: reading.Reading,
    manifest: Manifest | None,
) -> tuple[data.Dataset, LabelReader]:
    """Returns the data for a use that needs their labels, and what those are."""
    space = how.space(classes, manifest)
    if space is not None and space.kind != ClassReader.kind:
        return dataclasses.replace(dataset.labelled(), classes=None), space
    dataset = with_classes(dataset, classes, manifest)
    assert dataset.classes is not None
    return dataset, ClassReader(class_values(dataset.classes))


def _own_test(dataset: data.Dataset) -> data.Split | None:
    has_labels = dataset.test is not None and dataset.test.y is not None
    return dataset.test if has_labels else None


def _test(test: Any, dataset: data.Dataset, how: reading.Reading) -> data.Split | None:
    """Returns the rows that are declared public: those named, or a published set's own."""
    if test is None:
        return _own_test(dataset) if dataset.is_public else None
    is_sequence = isinstance(test, tuple | list)
    if is_sequence and not (test and all(isinstance(row, Mapping) for row in test)):
        if len(test) != 2:
            raise errors.DataError("test must be a pair of features and labels.")
        return data.Split(how.read(test[0]).train.x, test[1])
    named = how.read(test).labelled()
    has_classes = dataset.classes is not None
    return (named.with_classes(dataset.classes) if has_classes else named).split()


def _cut_from(manifest: Manifest | None, test: data.Split) -> Manifest | None:
    """Returns the manifest of the training labels, if the test labels are of that release."""
    if manifest is None or not isinstance(table := test.x, pa.Table):
        return None
    if test.y is not None:
        if not manifest.is_one_column or np.size(test.y) != len(table):
            return None
        table = reading.with_release(table, test.y, manifest)
    return manifest if is_part_of(manifest, table) else None


def _is_shared(source: Any, other: Any) -> bool:
    """Tells whether two sources are one file or overlap in memory, reading no row."""
    if isinstance(source, np.ndarray) and isinstance(other, np.ndarray):
        return np.shares_memory(source, other)
    if isinstance(source, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return Path(source).resolve() == Path(other).resolve()
    return source is other


def _origin(
    x: Any, label: str | None, dataset: data.Dataset, test: Any, public: Any
) -> Origin:
    test_x = test[0] if isinstance(test, tuple | list) and test else test
    shared = ["test-overlap"] * (dataset.test is None and _is_shared(x, test_x))
    shared += ["public-overlap"] * _is_shared(x, public)
    is_unnamed = (
        test is None and _own_test(dataset) is not None and not dataset.is_public
    )
    return Origin(name_of(x), label, tuple(shared), is_unnamed)


def _check_labels_apart(
    x: Any,
    label: str | None,
    labelled: reading.Labelled,
    groups: np.ndarray | None,
    space: LabelReader,
    how: reading.Reading,
) -> None:
    """Raises if the features give the true labels away."""
    remedy = ""
    if isinstance(x, pa.Table) and not isinstance(space, PairReader):
        x, remedy = files.without(x, [*how.unused, *filter(None, [label])]), "--ignore"
        x = x.select(
            [p for p, name in enumerate(x.column_names) if not is_unnamed(name)]
        )
    check_features(
        space, x, labelled.of_all(), how.allowed, remedy=remedy, groups=groups
    )


def check(
    x: Any,
    y: Any,
    classes: Any,
    how: reading.Reading,
    *,
    test: Any,
    public: Any,
    votes: Any,
    manifest: Any,
    test_manifest: Any = None,
) -> Inputs:
    """Returns the inputs, or raises before anything is drawn or written."""
    manifest = reading.find_manifest(x, manifest)
    special = {
        "manifest": manifest,
        "votes": votes,
        "public": public,
        "group": how.group,
    }
    if len(given := [name for name, value in special.items() if value is not None]) > 1:
        raise errors.SettingsError(
            f"{given[0]} and {given[1]} cannot be used together."
        )
    column, y = (y, None) if isinstance(y, str) else (None, y)
    if y is not None and (manifest is not None or votes is not None):
        raise errors.DataError(
            f"The {given[0]} would take the place of the labels; give only one."
        )
    how.space(classes, manifest)  # Bad settings are refused before a long file is read.
    dataset, space = with_space(how.read(x), classes, how, manifest)
    train = dataset.train if y is None else dataset.train._replace(y=y)
    how.check(train.x)
    if isinstance(train.x, pa.Table) and how.is_protected:
        how.check_ids(train.x)
    if not isinstance(train.x, pa.Table) and (
        column is not None or manifest is not None
    ):
        raise errors.DataError("Only a table has a column of labels, or a manifest.")

    has_secret = how.is_protected and manifest is None and votes is None
    if has_secret and isinstance(space, PairReader) and isinstance(train.x, pa.Table):
        unused = [*how.unused, *filter(is_unnamed, train.x.column_names)]
        space.check_side(train, column, unused, how.allowed, remedy="--ignore")
    named_column = column
    train, column = space.arranged(reading.as_released(train, manifest), column)
    secret = [*files.LABEL_NAMES] if votes is not None else []
    if manifest is not None:
        reading.check_released_column(manifest, column)
        column, secret = manifest.label, [manifest.label, *manifest.columns]
        labelled = reading.Labelled(*manifest.decode(train.x, how.allowed))
    else:
        if (
            isinstance(train.x, pa.Table)
            and train.y is None
            and (votes is None or column)
        ):
            secret = [column := files.find_label(train.x.column_names, column)]
        labelled = (
            how.labels(train, column, space)
            if votes is None
            else reading.Labelled(data.read_votes(votes))
        )
    if votes is not None and labelled.y.shape[1] != space.outputs:
        raise errors.DataError(
            f"The votes need a column for each of {space.outputs} classes."
        )

    groups = how.groups(train.x, column)
    hides_features = how.private_features or public is not None
    if hides_features and isinstance(space, PairReader):
        raise errors.SettingsError(
            "Preferences are protected as labels, with public items. Leave out --public, "
            "and use the method auto."
        )
    how = how.for_private_records() if hides_features else how
    is_untyped = isinstance(x, list | tuple) and not isinstance(train.x, pa.Table)
    if hides_features and how.embedder is not None and is_untyped:
        raise errors.DataError(
            "In a list, one record would decide the type in which the encoder gets all. "
            "Give an array."
        )
    origin = _origin(x, column or reading.name_of_series(y), dataset, test, public)
    public = None if public is None else how.read(public).train.x
    layout = how.layout(train.x, public, secret, space)
    fingerprints: dict[str, np.ndarray] = {}
    if public is not None:
        table = public
        public = layout.rows(table, "public features", row_by_row=True)
        fingerprints |= _fingerprints("public", layout, table, public)
        layout = dataclasses.replace(layout, shape=public.shape[1:])
    rows = layout.rows(train.x, row_by_row=True)
    x, y = _paired(rows, labelled)
    if has_secret:
        features = train.x if isinstance(train.x, pa.Table) else x
        _check_labels_apart(features, column, labelled, groups, space, how)
    layout = dataclasses.replace(layout, shape=x.shape[1:])
    fingerprints |= _fingerprints("features", layout, train.x, rows, labelled)
    sparse_x = None if hides_features else labelled.of_sparse(layout.sparse_x(train.x))
    test_sparse_x = None
    test_manifest = reading.find_manifest(test, test_manifest)
    if test_manifest is not None and test is None:
        raise errors.SettingsError("test_manifest describes the table given as test.")
    if (split := _test(test, dataset, how)) is not None:
        split, _ = space.arranged(
            reading.as_released(split, test_manifest), named_column
        )
        rows = layout.rows(split.x, "test features")
        test_manifest = test_manifest or _cut_from(manifest, split)
        if test_manifest is None:
            scored = how.labels(split, column, space, "test ")
        else:
            scored = reading.released_labels(split, test_manifest, space, how.allowed)
        test = _paired(rows, scored, "test ")
        fingerprints |= _fingerprints("test", layout, split.x, rows, scored)
        test_sparse_x = scored.of_sparse(layout.sparse_x(split.x))
    if public is not None:
        x = _as_public_type(x, public)
    elif (
        how.private_features
        and how.embedder is None
        and x.dtype.kind == "f"
        and np.asarray(train.x).dtype.kind in "iu"
    ):
        # The model publishes the type, so the rows' values must not decide it.
        raise errors.DataError(
            "Integer features must fit 32 bits. Convert them to float."
        )
    groups = None if groups is None else labelled.of(groups)
    teachers = None if votes is None else int(y[0].sum())
    return Inputs(
        x,
        y,
        space,
        test,
        public,
        layout.schema,
        groups,
        manifest,
        teachers,
        hides_features,
        origin,
        sparse_x,
        test_sparse_x,
        fingerprints,
        test_manifest,
        how.embedder,
        labelled.of_table(train.x),
    )
