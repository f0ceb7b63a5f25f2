"""The inputs of `fit`: its data, read and checked, and the public facts about them."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy import sparse

from labeldp_jax import array_ops, errors
from labeldp_jax.app import label_reading, public_rows, weighting
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.label_reading import Labelled, Votes
from labeldp_jax.app.plans.base import DataInfo, HandedOver
from labeldp_jax.app.reading import ManifestOrPath, Reading, find_manifest, with_space
from labeldp_jax.app.run.ids import Ids
from labeldp_jax.array_ops.order import share_copied
from labeldp_jax.base import Progress
from labeldp_jax.data.label_checks import check_features
from labeldp_jax.data.label_readers import LabelReader, PairReader
from labeldp_jax.data.sources import name_of
from labeldp_jax.data.tables import columns, files
from labeldp_jax.data.tables.schema import Schema, is_unnamed
from labeldp_jax.features import ColumnMap
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.pretrained import checkpoint
from labeldp_jax.pretrained.items import Embedder
from labeldp_jax.refusals import Allowed


class Origin(NamedTuple):
    """Where the training rows came from.

    Attributes:
      name: The name of their file or data set; None if they were in memory.
      label: The column of their labels, if they had one.
      shared: The `public_rows.OVERLAPS` of other rows that came from the same file or memory.
      has_unnamed_test: Whether the source has a test split that may be secret too.
    """

    name: str | None
    label: str | None
    shared: tuple[str, ...]
    has_unnamed_test: bool


class Inputs(NamedTuple):
    """The checked arrays.

    Attributes:
      y: The labels; or with `teachers` their votes, and with `manifest` a release.
      hides_features: Whether whole records are private, and not only their labels.
      sparse_x: The sparse features of `x`, if it has ids or text and they are public.
      fingerprints: For tables with ids or text, what tells apart the rows of `features`
        and of `public`.
      embedder: The pretrained encoder that made `x`, or a part of it.
      table: The table that `x` was read from, if any, with its labelled rows alone.
      weighted_by: The rows' "weight" and "exposure", as far as they have them.
      weight_columns: The columns that those came from.
      exposure: How the model takes exposures, if it does.
      ids: Those of the rows, if they have true or remote labels.
    """

    x: np.ndarray
    y: np.ndarray
    space: LabelReader
    public: np.ndarray | None
    schema: Schema | None
    groups: np.ndarray | None
    manifest: Manifest | None
    teachers: int | None
    hides_features: bool
    origin: Origin
    sparse_x: sparse.csr_array | None
    fingerprints: Mapping[str, np.ndarray | None]
    embedder: Embedder | None
    table: pa.Table | None
    ids: Ids | None
    test: public_rows.TestRows | None = None
    weighted_by: Mapping[str, np.ndarray] = {}
    weight_columns: Mapping[str, str] = {}
    exposure: weighting.Exposure | None = None

    @property
    def public_columns(self) -> list[str]:
        """The columns that the model reads, unless they are protected too."""
        fields = self.schema.fields if self.schema and not self.hides_features else ()
        return [*(field.name for field in fields), *self.weight_columns.values()]

    def comparable(self) -> dict[str, np.ndarray]:
        """Returns `features`, and any `test` and `public`, in a form that tells rows apart."""
        forms = [("features", self.x), ("public", self.public)]
        forms += self.fingerprints.items()
        if self.test is not None:
            forms += [("test", self.test.x), ("test", self.test.fingerprints)]
        return {name: rows for name, rows in forms if rows is not None}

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
                manifest.mechanism,
                manifest.randomizer,
                manifest.guarantee,
                manifest.max_rows_per_group or 1,
            )
            if manifest
            else None,
            weighted_by=tuple(self.weighted_by),
        )

    def digests(self) -> dict[str, str]:
        """Returns hashes by which a resumed run recognizes these inputs. They are private."""
        rows = self.comparable()
        arrays = {
            "features": rows["features"],
            "labels": self.y,
            "public": rows.get("public"),
            "groups": self.groups,
            **self.weighted_by,
        }
        digests = {
            name: array_ops.digest(a) for name, a in arrays.items() if a is not None
        }
        if self.schema and (rules := self.schema.fields[0].rules) > columns.FIRST_RULES:
            digests["table rules"] = str(rules)
        encoder = self.embedder.describe() if self.embedder else {}
        if revision := encoder.get("revision"):
            digests["revision"] = revision
        if encoder.get("rules", checkpoint.FIRST_RULES) > checkpoint.FIRST_RULES:
            digests["encoder rules"] = str(encoder["rules"])
        return digests

    def say_columns(self, progress: Progress) -> None:
        """Says how each column was read. Private records had no say in that."""
        if self.schema is None:
            return
        alike: dict[str, list[str]] = {}
        for name, kind in self.schema.readings.items():
            alike.setdefault(kind, []).append(name)
        progress.say("columns:")
        for kind, names in sorted(alike.items()):
            progress.say(f"  {kind}: {', '.join(names)}")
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
        """Warns of id columns, of which a dense model sees only the common values."""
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
        overlaps = {*self.origin.shared}
        if "test" in rows and share_copied(rows["test"], train) > 0.5:
            overlaps.add("test-overlap")
        if self.manifest and self.test and self.manifest == self.test.manifest:
            overlaps.discard("test-overlap")  # Both are noisy labels of one release.
        if (public := rows.get("public")) is not None:
            shares = share_copied(public, train), share_copied(train, public)
            if max(shares) > 0.25:
                overlaps.add("public-overlap")
        for name in sorted(overlaps):
            allowed.refuse(name, public_rows.OVERLAPS[name])

    def warn_of_unnamed_test(self) -> None:
        """Warns if a source's test split was left unscored."""
        if self.origin.has_unnamed_test:
            warnings.warn(
                f"The test split of {self.origin.name} is not scored, since its labels may be "
                "secret too. If they are public, name it with --test; if not, use evaluate.",
                errors.DataWarning,
                stacklevel=3,
            )


def _as_public_type(x: np.ndarray, public: np.ndarray) -> np.ndarray:
    """Casts private rows to the public rows' dtype, since the saved model reveals its dtype."""
    if public.dtype.kind != "f" and not np.can_cast(x.dtype, public.dtype):
        raise errors.DataError(
            f"Public rows are {public.dtype} and private ones {x.dtype}. Give both one type."
        )
    return x.astype(public.dtype, copy=False)


def _check_type_is_declared(x: np.ndarray, source: object) -> None:
    """Raises if the values of private records chose their dtype, which the model publishes."""
    if x.dtype.kind == "f" and np.asarray(source).dtype.kind in "iu":
        raise errors.DataError(
            "Integer features must fit 32 bits. Convert them to float."
        )


def _with_weights(
    inputs: Inputs, x: object, labelled: Labelled, reading: Reading, *, are_true: bool
) -> Inputs:
    """Returns the inputs with any weights and exposures, if these do not tell true labels."""
    values, named = {}, {}
    y = labelled.y if are_true else None
    for name, given in {"weight": reading.weight, "exposure": reading.exposure}.items():
        if given is None:
            continue
        values[name] = labelled.of(weighting.read(x, given, name, labelled.num_rows))
        if isinstance(given, str):
            named[name] = files.key(files.find(getattr(x, "column_names", ()), given))
            if named[name] == files.key(labelled.column or ""):
                raise errors.DataError(
                    f"The label cannot be the {name}, which is public."
                )
        weighting.check(
            values[name], named.get(name, name), y, reading.allowed, inputs.groups
        )
    exposure = None
    if "exposure" in values:
        unit = weighting.mean(values["exposure"])
        exposure = weighting.Exposure(named.get("exposure"), unit)
    return inputs._replace(weighted_by=values, weight_columns=named, exposure=exposure)


def _unread(x: object, reading: Reading) -> list[str]:
    """Returns the columns that are no features: those that the user named, and unnamed ones."""
    return [*reading.unused, *filter(is_unnamed, getattr(x, "column_names", ()))]


def _check_labels_apart(
    x: pa.Table | np.ndarray, labelled: Labelled, space: LabelReader, reading: Reading
) -> None:
    """Raises if the features give the true labels away."""
    remedy = ""
    if isinstance(x, pa.Table) and not isinstance(space, PairReader):
        remedy = "--ignore"
        x = files.without(x, [*reading.unused, *filter(None, [labelled.column])])
        x = x.select(
            [p for p, name in enumerate(x.column_names) if not is_unnamed(name)]
        )
    check_features(
        space,
        x,
        labelled.of_all(),
        reading.allowed,
        remedy=remedy,
        groups=labelled.groups,
    )


def _check_exclusive(has_labels: bool, **arguments: object) -> None:
    """Raises if two arguments were given that cannot go together."""
    names = [name for name, value in arguments.items() if value is not None]
    if len(names) > 1:
        raise errors.SettingsError(
            f"{names[0]} and {names[1]} cannot be used together."
        )
    if has_labels and names in (["manifest"], ["votes"]):
        raise errors.DataError(
            f"The {names[0]} would take the place of the labels; give only one."
        )


def _label_columns(
    labelled: Labelled, manifest: Manifest | None, are_unread: bool
) -> Sequence[str]:
    """Returns the columns that hold labels, or may, and so must not be features."""
    if manifest is not None:
        return [manifest.label, *manifest.columns]
    if labelled.column is not None:
        return [labelled.column]
    return [*files.LABEL_NAMES] if are_unread else []


def _check_private_records(
    source: object, x: object, space: LabelReader, reading: Reading
) -> None:
    """Raises unless the records `x`, as read from `source`, can be protected whole."""
    if isinstance(space, PairReader):
        raise errors.SettingsError(
            "Preferences are protected as labels, with public items. Leave out --public, "
            "and use the method auto."
        )
    is_untyped = isinstance(source, list | tuple) and not isinstance(x, pa.Table)
    if reading.embedder is not None and is_untyped:
        raise errors.DataError(
            "In a list, one record would decide the type in which the encoder gets all. "
            "Give an array."
        )


def check(
    x: object,
    y: ArrayLike | None,
    classes: Classes | None,
    reading: Reading,
    *,
    test: object = None,
    public: object = None,
    votes: Votes | None = None,
    manifest: ManifestOrPath | None = None,
    test_manifest: ManifestOrPath | None = None,
) -> Inputs:
    """Reads the arguments of `fit` with these names. It raises before anything is drawn."""
    manifest = find_manifest(x, manifest)
    named_column, y = label_reading.column_or_labels(y)
    _check_exclusive(
        y is not None,
        manifest=manifest,
        votes=votes,
        public=public,
        group=reading.group,
    )
    by_id = {"--exchange or --update": reading.needs_ids or None}
    _check_exclusive(False, **by_id, manifest=manifest, votes=votes, public=public)
    named_space = reading.space(classes, manifest)
    dataset, space = with_space(reading.read(x), named_space)
    if isinstance(space, PairReader):
        if reading.needs_ids:
            raise errors.SettingsError(
                "Preferences are released one by one, so they take no --exchange or --update. "
                "Use randomize."
            )
        reading = reading.for_pairs()
    train = label_reading.with_labels(dataset.train, y)
    reading.check(train.x)
    is_table = isinstance(train.x, pa.Table)
    if not is_table and (named_column is not None or manifest is not None):
        raise errors.DataError("Only a table has a column of labels, or a manifest.")
    needs_distinct_ids = is_table and reading.is_protected and reading.group is None
    if needs_distinct_ids and isinstance(reading.id, str):
        label_reading.check_ids(train.x, reading.id, reading.allowed)

    has_own_labels = manifest is None and votes is None and not reading.is_remote
    has_true_labels = reading.is_protected and has_own_labels
    if has_true_labels:
        unread = _unread(train.x, reading)
        label_reading.check_sides(
            train, named_column, space, unread, reading.allowed, "--ignore"
        )
    train, column = label_reading.arranged(train, named_column, space, manifest)
    if reading.is_remote:
        labelled = label_reading.blank(train, column, reading.group)
    elif votes is None:
        labelled = reading.labels(train, column, space, manifest)
    else:
        labelled = label_reading.read_votes(votes, train.x, column, space)

    hides_features = reading.private_features or public is not None
    if hides_features:
        _check_private_records(x, train.x, space, reading)
        reading = reading.for_private_records()
    public_source = None if public is None else reading.read(public).train.x
    secret = _label_columns(labelled, manifest, not has_own_labels)
    layout = reading.layout(train.x, public_source, secret, space)
    public_x = None
    fingerprints = {}
    if public_source is not None:
        public_x = layout.rows(public_source, "public features", row_by_row=True)
        fingerprints["public"] = layout.fingerprints(public_source, public_x)
        layout = dataclasses.replace(layout, shape=public_x.shape[1:])
    rows = layout.rows(train.x, row_by_row=True)
    features = labelled.of_features(rows)
    if has_true_labels:
        _check_labels_apart(train.x if is_table else features, labelled, space, reading)
    layout = dataclasses.replace(layout, shape=features.shape[1:])
    fingerprints["features"] = labelled.of_optional(layout.fingerprints(train.x, rows))
    ids = reading.ids(train.x, rows, labelled) if manifest is None else None
    del rows
    if public_x is not None:
        features = _as_public_type(features, public_x)
    elif reading.private_features and reading.embedder is None:
        _check_type_is_declared(features, train.x)

    has_secret_test = not dataset.is_public and public_rows.bundled_test(dataset)
    sparse_x = None if hides_features else layout.sparse_x(train.x)
    inputs = Inputs(
        x=features,
        y=labelled.y,
        space=space,
        public=public_x,
        schema=layout.schema,
        groups=labelled.of_groups(),
        manifest=manifest,
        teachers=None if votes is None else int(labelled.y[0].sum()),
        hides_features=hides_features,
        origin=Origin(
            name_of(x),
            labelled.column or label_reading.name_of_series(y),
            public_rows.shared_sources(x, dataset, test, public),
            has_unnamed_test=test is None and bool(has_secret_test),
        ),
        sparse_x=labelled.of_optional(sparse_x),
        fingerprints=fingerprints,
        embedder=reading.embedder,
        table=labelled.of_table(train.x),
        ids=ids,
    )
    inputs = _with_weights(inputs, train.x, labelled, reading, are_true=has_true_labels)
    test_manifest = find_manifest(test, test_manifest)
    if test_manifest is not None and test is None:
        raise errors.SettingsError("test_manifest describes the table given as test.")
    if (split := public_rows.test_split(test, dataset, reading)) is None:
        return inputs
    split, _ = label_reading.arranged(split, named_column, space, test_manifest)
    test_rows = public_rows.read_test(
        split,
        named_column if reading.is_remote else labelled.column,
        space,
        layout,
        reading,
        manifest=test_manifest or public_rows.cut_from(manifest, split),
        exposure=inputs.exposure,
    )
    return inputs._replace(test=test_rows)
