"""Turns what the user names as data into rows of numbers and their labels."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from labeldp_jax import array_ops, data, errors, options
from labeldp_jax.app.handover.manifest import Manifest, in_words, path_for
from labeldp_jax.app.run.store import stored_identity
from labeldp_jax.base import Progress
from labeldp_jax.data import featurizers, label_readers
from labeldp_jax.data.images import Images
from labeldp_jax.data.label_readers import LabelReader, PairReader
from labeldp_jax.data.pair_layout import PairLayout
from labeldp_jax.data.tables import cells, columns, files, labels, multiline, private
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.pretrained import choosing
from labeldp_jax.pretrained.embedding import Pretrained
from labeldp_jax.pretrained.items import Embedder
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts


def _check_cut_cells(
    table: pa.Table, secret: Sequence[str], space: LabelReader
) -> None:
    """Raises if a cell may hold a label from any of the columns `secret` that the table has."""
    keys = {files.key(name) for name in secret}
    for name in table.column_names:
        if files.key(name) in keys:
            space.check_cells(table, name)


class Labelled(NamedTuple):
    """The labels of the rows that have one, and which those are, if not all."""

    y: np.ndarray
    rows: np.ndarray | None = None

    def of(self, array: np.ndarray) -> np.ndarray:
        """Returns the rows of `array` that have a label."""
        if self.rows is None or self.rows.all():
            return array
        return array_ops.take(array, np.flatnonzero(self.rows))

    def of_all(self) -> np.ndarray:
        """Returns a label for every row, and `UNLABELLED` for those without."""
        if self.rows is None:
            return self.y
        spread = np.full(len(self.rows), labels.UNLABELLED, self.y.dtype)
        spread[self.rows] = self.y
        return spread

    def of_table(self, x: Any) -> pa.Table | None:
        """Returns the rows of a table that have a label; None for other features."""
        if not isinstance(x, pa.Table):
            return None
        return x if self.rows is None or self.rows.all() else x.filter(self.rows)

    def of_sparse(self, sparse_x: sparse.csr_array | None) -> sparse.csr_array | None:
        """The same for any sparse features."""
        return None if sparse_x is None else self.of(sparse_x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(options.Reading):
    """The arguments of `fit` that say how to read the data; see there."""

    range: Sequence[float] | None = None
    loss: str | None = None
    pair: Sequence[str] | bool | None = None
    chosen: str | None = None
    rejected: str | None = None
    id: str | None = None
    group: Any = None
    allow_unlabelled: bool = False
    private_features: bool = False
    is_protected: bool = (
        True  # Whether the method has a guarantee that a feature could empty.
    )
    rules: int = columns.RULES
    revision: str | None = None
    embedder: Embedder | None = None

    def __post_init__(self) -> None:
        for name in ("ignore", "categorical", "text"):
            if isinstance(names := getattr(self, name), str):
                object.__setattr__(self, name, [names])
        object.__setattr__(self, "allow", Allowed.of(self.allow).names)

    @property
    def allowed(self) -> Allowed:
        """The refusals that the user has overruled."""
        return Allowed(tuple(self.allow))

    def with_encoder(
        self, encoder: object, bfloat16: object, progress: Progress
    ) -> "Reading":
        """Returns it with an `encoder` that is pretrained or a function; others come later."""
        found = choosing.embedder(
            encoder, self.image_size, bool(bfloat16), self.revision
        )
        if found is None:
            return self
        found = found.showing(progress.announced)
        size = None if isinstance(found, Pretrained) else self.image_size
        return dataclasses.replace(self, embedder=found, image_size=size)

    def for_private_records(self) -> "Reading":
        """Returns it with an encoder that keeps records apart, and out of the cache."""
        embedder = self.embedder and self.embedder.for_private_items()
        return dataclasses.replace(self, embedder=embedder)

    def space(
        self, classes: Classes | None, manifest: Manifest | None = None
    ) -> LabelReader | None:
        """Returns what the labels are, by the user or the release; None if neither says."""
        own = manifest.space if manifest else None
        ends = own.describe().get("range") if own else None
        asked = label_readers.chosen(
            classes=classes,
            range=ends if self.range is None and classes is None else self.range,
            loss=self.loss,
            pair=self.pair,
            chosen=self.chosen,
            rejected=self.rejected,
        )
        if own is None or asked is None:
            return own or asked
        ours, theirs = own.describe(), asked.describe()
        if any(ours.get(name) != theirs.get(name) for name in ("range", "pair")):
            raise SettingsError(
                f"The release has {in_words(own)}, as its manifest says. Leave out "
                "--classes, --range, --pair, --chosen and --rejected."
            )
        return asked

    def read(self, source: Any) -> data.Dataset:
        """Reads a source."""
        dataset = data.read(source, encoding=self.encoding)
        if isinstance(dataset.train.x, pa.Table):
            files.check_visible(dataset.train.x, self.allowed)
        return dataset

    def check(self, x: Any) -> None:
        """Raises if a setting means nothing for features of this kind."""
        given = [
            name
            for name in ("ignore", "categorical", "text", "id", "allow_unlabelled")
            if getattr(self, name)
        ]
        given += ["group"] * isinstance(self.group, str)
        if given and not isinstance(x, pa.Table):
            raise SettingsError(f"{given[0]} is for tables; leave it out.")
        if self.image_size is not None and not isinstance(x, Images):
            raise SettingsError("image_size is for folders of images; leave it out.")

    @property
    def unused(self) -> list[str]:
        """The columns that the user has said are no features."""
        return [
            name
            for name in (*self.ignore, self.id, self.group)
            if isinstance(name, str)
        ]

    def check_ids(self, table: pa.Table) -> None:
        """Raises if an id has several rows, which the guarantee would not protect together."""
        if self.id is None or self.group is not None:
            return
        ids = cells.tidy(
            table[files.find(table.column_names, self.id)].combine_chunks()
        )
        codes = pc.dictionary_encode(ids).indices.fill_null(-1).to_numpy()
        rows = np.flatnonzero(codes >= 0)
        if repeat := labels.repeated_id(codes[rows], self.id, rows):
            self.allowed.refuse("repeated-ids", repeat)

    def _featurizer(
        self, x: Any, public: Any, secret: Sequence[str], space: LabelReader
    ) -> (
        featurizers.Columns
        | featurizers.Pixels
        | featurizers.Embeddings
        | featurizers.Arrays
    ):
        if isinstance(x, pa.Table):
            ignore = [
                *secret,
                *(files.find(x.column_names, name) for name in self.unused),
            ]
            return featurizers.Columns(
                ignore=ignore,
                categorical=self.categorical,
                text=self.text,
                rules=self.rules,
                embedder=self.embedder,
            )
        may_look = public is not None or not self.private_features
        if self.embedder is not None:
            is_paired = isinstance(space, PairReader)
            return featurizers.Embeddings(
                embedder=self.embedder, is_paired=is_paired, reads_data=may_look
            )
        if isinstance(x if public is None else public, Images):
            return featurizers.Pixels(side=self.image_size, reads_data=may_look)
        return featurizers.Arrays()

    def layout(
        self,
        x: Any,
        public: Any,
        secret: Sequence[str],
        space: LabelReader,
    ) -> featurizers.Layout:
        """Fits the first featurizer, to public rows alone."""
        featurizer = self._featurizer(x, public, secret, space)
        if featurizer.reads_data and self.private_features and public is None:
            raise DataError(
                "A table's column types, medians and categories would be read from private "
                "records. Give public rows with --public; or for dp-sgd, use --protect label."
            )
        source = x if public is None else public
        if isinstance(source, pa.Table):
            _check_cut_cells(source, secret, space)
        if isinstance(space, PairReader) and isinstance(
            featurizer, featurizers.Columns
        ):
            assert space.pairing.columns is not None
            paired = PairLayout.fit(featurizer, x, space.pairing.columns)
            space.check_others(files.without(x, self.ignore), "--ignore", self.allowed)
            return paired
        layout = featurizer.fit(source)
        if public is not None and layout.schema is not None:
            private.check(x, public, layout.schema)
        return layout

    def labels(
        self, split: data.Split, column: str | None, space: LabelReader, part: str = ""
    ) -> Labelled:
        """Encodes a split's own labels, or those in `column`."""
        if split.y is not None:
            return Labelled(space.encode(split.y, name=f"{part}label"))
        if not isinstance(split.x, pa.Table):
            raise DataError(
                f"The {part}data have no labels. In an .npz, name them y; put images "
                "in a folder a class."
            )
        label = space.find(split.x, column)
        space.check_cells(split.x, label)
        found = space.encode_cells(split.x, label, allow_empty=self.allow_unlabelled)
        return Labelled(found[found != labels.UNLABELLED], found != labels.UNLABELLED)

    def groups(self, x: Any, label: str | None) -> np.ndarray | None:
        """Returns a number for each row's person."""
        if self.group is None:
            return None
        if isinstance(self.group, str):
            if (name := files.find(x.column_names, self.group)) == label:
                raise DataError("The label cannot name the groups.")
            # A cut cell would give a row another's person.
            multiline.check_any_column(x)
            return labels.identifiers(x[name], name)
        if np.shape(self.group) != (len(x),):
            raise DataError(
                "group must be the name of a column, or hold a value for each row."
            )
        return labels.identifiers(pa.chunked_array([np.asarray(self.group)]), "group")


def begun_with(private: Path | None) -> dict[str, Any]:
    """Returns the `rules` and `revision` of the `Reading` that a private folder was begun with.

    Its stored noise is tied to the features, so the same data must give the same ones.
    """

    def read() -> dict[str, np.ndarray] | None:
        if (identity := stored_identity(private)) is None:
            return None
        is_first = identity.get("table rules") is None
        fields = {
            "rules": columns.FIRST_RULES if is_first else columns.RULES,
            "revision": identity.get("revision"),
        }
        return {"json": np.frombuffer(json.dumps(fields).encode(), np.uint8)}

    begun = hosts.by_leader(read)
    return {} if begun is None else json.loads(begun["json"].tobytes())


def find_manifest(
    source: Any, manifest: Any, epsilon: float | None = None
) -> Manifest | None:
    """Returns the manifest that was given, or that lies beside the table's file.

    Args:
      epsilon: The user's. It asks for noise, and a manifest would stop that, so one that was
        merely found is then refused.
    """
    if manifest is None and isinstance(source, str | os.PathLike):
        manifest = path_for(source) if path_for(source).is_file() else None
        if manifest is not None and epsilon is not None:
            raise SettingsError(
                f"{manifest} says that these labels are randomized already. If they are, leave "
                "out --epsilon. If they are true labels, remove that file."
            )
    return (
        manifest if isinstance(manifest, Manifest | None) else Manifest.read(manifest)
    )


def as_released(split: data.Split, manifest: Manifest | None) -> data.Split:
    """Turns off the check for cut cells, for a randomized table of numbers or preferences.

    That check refuses any cell of several lines that could hide another column's value. A
    randomized table has no secret to hide.
    """
    if manifest is None or manifest.space.kind == "classes":
        return split
    is_table = isinstance(split.x, pa.Table)
    return split._replace(x=multiline.unjudged(split.x)) if is_table else split


def check_paid(
    manifest: Manifest, epsilon: float | None, noise_seed: int | None
) -> None:
    """Raises if `epsilon` or `noise_seed` contradicts labels that are randomized already."""
    if epsilon is not None and errors.positive("epsilon", epsilon) < manifest.epsilon:
        raise SettingsError(
            f"These labels were released at epsilon {manifest.epsilon:g}. Leave out --epsilon."
        )
    if noise_seed is not None:
        raise SettingsError("A release takes no noise_seed; leave it out.")


def check_released_column(manifest: Manifest, column: str | None) -> None:
    """Raises if the user names another label column than the one that was randomized."""
    if column is not None and files.key(column) != files.key(manifest.label):
        raise DataError(
            f"The manifest is for the column {manifest.label!r}, not {column!r}."
        )


def with_release(x: Any, y: Any, manifest: Manifest) -> pa.Table:
    """Returns the released labels `y` as a table, with any columns of `x` to verify them by."""
    if not manifest.is_one_column:
        raise SettingsError(
            f"A release by {manifest.mechanism} has a column for each class, and no single "
            "label. Give its whole table, or ask for a release by rr."
        )
    column = files.read({manifest.label: np.asarray(y).ravel()})
    if not data.is_table(x):
        return column
    table = files.read(x)
    if len(table) != len(column):
        raise DataError("Each row of features needs one label.")
    same = [n for n in table.column_names if files.key(n) == files.key(manifest.label)]
    return table.drop_columns(same).append_column(manifest.label, column[0])


def released_labels(
    split: data.Split, manifest: Manifest, space: LabelReader, allowed: Allowed
) -> Labelled:
    """Returns randomized labels as `space.score_release` takes them."""
    table = split.x if split.y is None else with_release(split.x, split.y, manifest)
    if not isinstance(table, pa.Table):
        raise DataError("Only a table has a column of labels, or a manifest.")
    release, has_label = manifest.decode(table, allowed)
    return Labelled(manifest.unbiased(release, space), has_label)


def count_rows(x: Any) -> int | None:
    """Returns the rows of a table or an array. Other features cannot be checked for labels."""
    return x.shape[0] if isinstance(x, pa.Table) or getattr(x, "ndim", 0) > 1 else None


def name_of_series(y: Any) -> str | None:
    """Returns the name of labels that are a pandas or polars Series."""
    name = getattr(y, "name", None)
    return name if isinstance(name, str) and name else None


def features_of(x: Any) -> Any:
    """Returns the features of another library's estimator, in a form that can be checked."""
    if not data.is_table(x):
        return x
    if not hasattr(x, "iloc"):
        return pa.table(x)
    # Such an estimator takes columns that our readers refuse: of any name, type or sparsity.
    dense = [
        (str(name), cells) for name, cells in x.items() if not hasattr(cells, "sparse")
    ]
    arrays = [
        pa.array(c if c.dtype.kind in "biufM" else c.astype(str)) for _, c in dense
    ]
    return pa.Table.from_arrays(arrays, [name for name, _ in dense]) if dense else None
