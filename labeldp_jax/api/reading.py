"""Turns what the user names as data into rows of numbers and their labels."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from labeldp_jax import data, errors, features, options, storage, training
from labeldp_jax import labels as spaces
from labeldp_jax.data.images import Images
from labeldp_jax.data.tables import cells, columns, files, labels, private, spans
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.features.pretrained import choosing
from labeldp_jax.handover.manifest import Manifest, in_words, path_for
from labeldp_jax.labels import LabelSpace, PairSpace
from labeldp_jax.runtime import hosts


def _check_cut_cells(table: pa.Table, secret: Sequence[str], space: LabelSpace) -> None:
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
        return storage.take(array, np.flatnonzero(self.rows))

    def of_terms(self, terms: sparse.csr_array | None) -> sparse.csr_array | None:
        """The same for any sparse features."""
        return None if terms is None else self.of(terms)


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
    rules: int = columns.RULES
    embedder: features.Embedder | None = None

    def __post_init__(self) -> None:
        for name in ("ignore", "categorical", "text"):
            if isinstance(names := getattr(self, name), str):
                object.__setattr__(self, name, [names])

    def with_encoder(
        self, encoder: object, bfloat16: object, progress: training.Progress
    ) -> "Reading":
        """Returns it with an `encoder` that is pretrained or a function; others come later."""
        found = choosing.embedder(encoder, self.image_size, bool(bfloat16))
        if found is None:
            return self
        found = found.showing(progress.announced)
        size = None if isinstance(found, features.Pretrained) else self.image_size
        return dataclasses.replace(self, embedder=found, image_size=size)

    def for_private_records(self) -> "Reading":
        """Returns it with an encoder that keeps records apart, and out of the cache."""
        embedder = self.embedder and self.embedder.for_private_items()
        return dataclasses.replace(self, embedder=embedder)

    def space(
        self, classes: data.Classes | None, manifest: Manifest | None = None
    ) -> LabelSpace | None:
        """Returns what the labels are, by the user or the release; None if neither says."""
        own = manifest.space if manifest else None
        ends = own.describe().get("range") if own else None
        asked = spaces.chosen(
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

    def read(self, source: Any, label: str | None) -> data.Dataset:
        """Reads a source. No warning depends on a label, a side or an ignored column."""
        pair = () if isinstance(self.pair, bool | None) else self.pair
        sides = [name for name in (*pair, self.chosen, self.rejected) if name]
        return data.read(
            source, encoding=self.encoding, label=label, ignore=[*self.ignore, *sides]
        )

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

    def used(self, x: Any) -> Any:
        """Returns a table without the columns to ignore."""
        if not self.ignore:
            return x
        return x.drop_columns(
            [files.find(x.column_names, name) for name in self.ignore]
        )

    def _featurizer(
        self, x: Any, public: Any, secret: Sequence[str], space: LabelSpace
    ) -> features.Columns | features.Pixels | features.Embeddings | features.Arrays:
        if isinstance(x, pa.Table):
            named = [
                n for n in (*self.ignore, self.id, self.group) if isinstance(n, str)
            ]
            ignore = [*secret, *(files.find(x.column_names, name) for name in named)]
            return features.Columns(
                ignore=ignore,
                categorical=self.categorical,
                text=self.text,
                rules=self.rules,
                embedder=self.embedder,
            )
        may_look = public is not None or not self.private_features
        if self.embedder is not None:
            is_paired = isinstance(space, PairSpace)
            return features.Embeddings(
                embedder=self.embedder, is_paired=is_paired, reads_data=may_look
            )
        if isinstance(x if public is None else public, Images):
            return features.Pixels(side=self.image_size, reads_data=may_look)
        return features.Arrays()

    def layout(
        self,
        x: Any,
        public: Any,
        secret: Sequence[str],
        space: LabelSpace,
    ) -> features.Layout:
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
        if isinstance(space, PairSpace) and isinstance(featurizer, features.Columns):
            assert space.pairing.columns is not None
            paired = features.PairLayout.fit(featurizer, x, space.pairing.columns)
            space.check_others(self.used(x), "--ignore")
            return paired
        layout = featurizer.fit(source)
        if public is not None and layout.schema is not None:
            private.check(x, public, layout.schema)
        return layout

    def labels(
        self, split: data.Split, column: str | None, space: LabelSpace, part: str = ""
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
            spans.check_any_column(x)  # A cut cell would give a row another's person.
            return labels.identifiers(x[name], name)
        if np.shape(self.group) != (len(x),):
            raise DataError(
                "group must be the name of a column, or hold a value for each row."
            )
        return labels.identifiers(pa.chunked_array([np.asarray(self.group)]), "group")


def rules_of(private: Path | None) -> int:
    """Returns the rules for a table's cells: those that the private folder was begun with.

    Its stored noise is tied to the features, so the same cells must give the same ones.
    """

    def read() -> dict[str, int] | None:
        identity = storage.stored_identity(private)
        is_first = identity is not None and identity.get("table rules") is None
        return {"rules": columns.FIRST_RULES} if is_first else None

    begun = hosts.by_leader(read)
    return columns.RULES if begun is None else int(begun["rules"])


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


def as_released(split: data.Split, manifest: Manifest | None) -> data.Split:
    """Turns off the check for cut cells, for a randomized table of numbers or preferences.

    That check refuses any cell of several lines that could hide another column's value. A
    randomized table has no secret to hide.

    Those are checked for what they could hide of any column, and a release has no secret.
    """
    if manifest is None or manifest.space.kind == "classes":
        return split
    is_table = isinstance(split.x, pa.Table)
    return split._replace(x=spans.unjudged(split.x)) if is_table else split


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
    split: data.Split, manifest: Manifest, space: LabelSpace
) -> Labelled:
    """Returns randomized labels as `space.score_release` takes them."""
    table = split.x if split.y is None else with_release(split.x, split.y, manifest)
    if not isinstance(table, pa.Table):
        raise DataError("Only a table has a column of labels, or a manifest.")
    release, has_label = manifest.decode(table)
    return Labelled(manifest.unbiased(release, space), has_label)


def _as_numbers(values: Sequence[object]) -> list[object]:
    """Returns each as a float if it spells one, and else as text."""
    texts = [*map(str, values)]
    with np.errstate(over="ignore"):  # A warning would tell of a label.
        numbers = cells.numbers(cells.tidy(pa.array(texts)), ".").astype(np.float32)
    return [t if np.isnan(n) else n for t, n in zip(texts, numbers, strict=True)]


def check_apart(x: Any, y: Any) -> None:
    """Raises if a table of features still holds the labels `y`, under any name or spelling."""
    if y is None or not data.is_table(x) or np.size(y) != len(x):
        return
    rows = np.linspace(0, len(x) - 1, min(len(x), 2000)).astype(int)
    own = np.unique(np.ravel(y)[rows].astype(str), return_inverse=True)[1]
    # Else a match may be chance.
    is_telling = np.sort(np.bincount(own))[:-1].sum() >= 10
    # Where hardly a label repeats, any column without repeats would match.
    has_repeats = len(rows) - (own.max() + 1) >= 10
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
        if is_same and not has_repeats:
            is_same = _as_numbers(column) == _as_numbers(np.ravel(y)[rows].tolist())
        if (is_same and is_telling) or str(name) == getattr(y, "name", None):
            raise DataError(
                f"The features hold the labels, unprotected, as {name!r}. Drop that column."
            )
