"""The options for reading data, and the manifest that may come with them."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from labeldp_jax import data, errors, options
from labeldp_jax.app import label_reading
from labeldp_jax.app.handover.manifest import Manifest, in_words, path_for
from labeldp_jax.app.run.ids import Ids
from labeldp_jax.app.run.store import stored_identity
from labeldp_jax.app.weighting import PerRow
from labeldp_jax.base import Json, Progress
from labeldp_jax.data import featurizers, label_readers
from labeldp_jax.data.images import Images
from labeldp_jax.data.label_readers import ClassReader, LabelReader, PairReader
from labeldp_jax.data.pair_layout import PairLayout
from labeldp_jax.data.tables import columns, files, private
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels import NumberSpace
from labeldp_jax.labels.class_values import Classes, class_values, match_labels
from labeldp_jax.pretrained import checkpoint, choosing
from labeldp_jax.pretrained.embedding import Pretrained
from labeldp_jax.pretrained.items import Embedder
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts

ManifestOrPath = Manifest | str | os.PathLike[str]

# The fields of a `Reading` that are arguments of `fit`. The others follow from the run.
_ARGUMENTS = (
    *("range", "loss", "pair", "chosen", "rejected", "allow_unlabelled"),
    *("ignore", "categorical", "text", "encoding", "decimal", "image_size"),
    *("id", "group", "weight", "exposure", "allow"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(options.Reading):
    """The arguments of `fit` that say how to read the data, and what the method adds to them.

    Attributes:
      private_features: Whether the features are secret, even without public rows.
      is_protected: Whether the method has a guarantee that a feature could empty.
      is_remote: Whether another party holds the labels.
      needs_ids: Whether ids that cannot be read are an error, and not just of no use.
      rules: The version of the rules by which a table's columns are read.
      revision: The commit of a pretrained encoder that a resumed run began with.
      encoder_rules: The version of the rules by which a pretrained encoder reads texts.
      embedder: A pretrained encoder or a user's function, which runs as the data are read.
    """

    range: Sequence[float] | None = None
    loss: str | None = None
    pair: Sequence[str] | bool | None = None
    chosen: str | None = None
    rejected: str | None = None
    id: str | ArrayLike | None = None
    group: object = None
    weight: PerRow | None = None
    exposure: PerRow | None = None
    allow_unlabelled: bool = False
    private_features: bool = False
    is_protected: bool = True
    is_remote: bool = False
    needs_ids: bool = False
    rules: int = columns.RULES
    revision: str | None = None
    encoder_rules: int = checkpoint.RULES
    embedder: Embedder | None = None

    def __post_init__(self) -> None:
        for name in ("ignore", "categorical", "text"):
            if isinstance(names := getattr(self, name), str):
                object.__setattr__(self, name, [names])
        object.__setattr__(self, "allow", Allowed.of(self.allow).names)

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those arguments of `fit` that say how to read the data."""
        return {name: options[name] for name in _ARGUMENTS if name in options}

    @property
    def allowed(self) -> Allowed:
        """The refusals that the user has overruled."""
        return Allowed(tuple(self.allow))

    def with_encoder(
        self, encoder: object, bfloat16: object, progress: Progress
    ) -> "Reading":
        """Returns a copy that applies `encoder`, if that is pretrained or a function."""
        embedder = choosing.embedder(
            encoder, self.image_size, bool(bfloat16), self.revision, self.encoder_rules
        )
        if embedder is None:
            return self
        embedder = embedder.showing(progress.announced)
        size = None if isinstance(embedder, Pretrained) else self.image_size
        return dataclasses.replace(self, embedder=embedder, image_size=size)

    def for_private_records(self) -> "Reading":
        """Returns a copy whose encoder keeps records apart, and out of the cache."""
        embedder = self.embedder and self.embedder.for_private_items()
        return dataclasses.replace(self, embedder=embedder)

    def for_pairs(self) -> "Reading":
        """Returns a copy whose encoder reads the end of a long text too."""
        embedder = self.embedder and self.embedder.for_pairs()
        return dataclasses.replace(self, embedder=embedder)

    def space(
        self, classes: Classes | None, manifest: Manifest | None = None
    ) -> LabelReader | None:
        """Returns what the labels are, by the user or the release; None if neither says."""
        released = manifest.space if manifest else None
        usual = manifest.range if manifest and classes is None else None
        ends = usual if self.range is None else self.range
        asked = label_readers.from_options(
            classes=classes,
            range=ends,
            loss=self._loss(ends),
            pair=self.pair,
            chosen=self.chosen,
            rejected=self.rejected,
        )
        if released is None or asked is None:
            return released or asked
        first, second = released.describe(), asked.describe()
        if any(first.get(name) != second.get(name) for name in ("range", "pair")):
            raise SettingsError(
                f"The release has {in_words(released)}, as its manifest says. Leave out "
                "--classes, --range, --pair, --chosen and --rejected."
            )
        if released.kind != ClassReader.kind:
            return asked
        places = match_labels(second["classes"], first["classes"])
        if sorted(places) != [*range(released.outputs)]:
            raise SettingsError(
                f"The release has the classes {first['classes']}. Leave out --classes."
            )
        return released

    def _loss(self, ends: Sequence[float] | None) -> str | None:
        """Returns the user's loss, or the one whose predictions an exposure can multiply."""
        if self.exposure is None:
            return self.loss
        if (
            ends is None
            or NumberSpace.of(ends).low
            or self.loss not in (None, "poisson")
        ):
            raise SettingsError(
                "An exposure is for numbers with a range from 0, under the loss poisson."
            )
        return "poisson"

    def read(self, source: object) -> data.Dataset:
        """Reads a source, and refuses a spreadsheet that hides rows."""
        dataset = data.read(source, encoding=self.encoding, decimal=self.decimal)
        if isinstance(dataset.train.x, pa.Table):
            files.check_visible(dataset.train.x, self.allowed)
        return dataset

    def check(self, x: object) -> None:
        """Raises if a setting means nothing for features of this kind."""
        for_tables = [
            name
            for name in ("ignore", "categorical", "text", "allow_unlabelled")
            if getattr(self, name)
        ]
        for_tables += ["group"] * isinstance(self.group, str)
        is_file = (
            isinstance(x, Images) and isinstance(self.id, str) and self.id == "file"
        )
        for_tables += ["id"] * (isinstance(self.id, str) and not is_file)
        if for_tables and not isinstance(x, pa.Table):
            raise SettingsError(f"{for_tables[0]} is for tables; leave it out.")
        if self.image_size is not None and not isinstance(x, Images):
            raise SettingsError("image_size is for folders of images; leave it out.")

    @property
    def unused(self) -> list[str]:
        """The columns that the user has said are no features."""
        return [
            name
            for name in (*self.ignore, self.id, self.group, self.weight, self.exposure)
            if isinstance(name, str)
        ]

    def _featurizer(
        self, x: object, public: object, secret: Sequence[str], space: LabelReader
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
        x: object,
        public: object,
        secret: Sequence[str],
        space: LabelReader,
    ) -> featurizers.Layout:
        """Fits the featurizer that makes an array of `x`, to public rows alone.

        Args:
          public: The public rows, if those of `x` are private; else None.
          secret: The columns that hold labels.
        """
        featurizer = self._featurizer(x, public, secret, space)
        if featurizer.reads_data and self.private_features and public is None:
            raise DataError(
                "A table's column types, medians and categories would be read from private "
                "records. Give public rows with --public; or for dp-sgd, use --protect label."
            )
        source = x if public is None else public
        for name in label_reading.columns_named(source, secret):
            space.check_cells(source, name)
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

    def ids(
        self, source: object, x: object, labelled: label_reading.Labelled
    ) -> Ids | None:
        """Returns the ids of the labelled rows, if they have usable ones. `x` are all, encoded."""
        if self.id is None:
            if self.needs_ids:
                raise SettingsError(
                    "--exchange and --update know rows by their ids; give --id."
                )
            return None
        try:
            ids = Ids.of(source, self.id, x, [*filter(None, [labelled.column])])
        except DataError:
            if self.needs_ids or not isinstance(self.id, str):
                raise
            return None
        ids = dataclasses.replace(ids, groups=labelled.groups)
        return ids if labelled.has_label is None else ids.of_rows(labelled.has_label)

    def labels(
        self,
        split: data.Split,
        column: str | None,
        space: LabelReader,
        manifest: Manifest | None = None,
    ) -> label_reading.Labelled:
        """Reads the labels and the groups of an arranged split, under these options."""
        return label_reading.read(
            split,
            column,
            space,
            manifest=manifest,
            group=self.group,
            allow_unlabelled=self.allow_unlabelled,
            allowed=self.allowed,
            decimal=self.decimal,
        )


def with_space(
    dataset: data.Dataset, space: LabelReader | None
) -> tuple[data.Dataset, LabelReader]:
    """Returns the labelled data and their `space`, which by default is the source's classes."""
    if space is not None and space.kind != ClassReader.kind:
        return dataclasses.replace(dataset.labelled(), classes=None), space
    dataset = dataset.with_classes(None if space is None else space.spellings)
    assert dataset.classes is not None
    return dataset, ClassReader(class_values(dataset.classes))


def begun_with(private: Path | None) -> Json:
    """Returns the rules and `revision` of the `Reading` that a private folder was begun with.

    Its stored noise is tied to the features, so the same data must give the same ones.
    """

    def read() -> dict[str, np.ndarray] | None:
        if (identity := stored_identity(private)) is None:
            return None
        fields = {
            "rules": int(identity.get("table rules") or columns.FIRST_RULES),
            "revision": identity.get("revision"),
            "encoder_rules": int(identity.get("encoder rules", checkpoint.FIRST_RULES)),
        }
        return {"json": np.frombuffer(json.dumps(fields).encode(), np.uint8)}

    begun = hosts.by_leader(read)
    return {} if begun is None else json.loads(begun["json"].tobytes())


def find_manifest(
    source: object, manifest: ManifestOrPath | None, epsilon: float | None = None
) -> Manifest | None:
    """Returns the manifest that was given, or that lies beside the table's file.

    Args:
      epsilon: The user's epsilon. It asks for noise, and a manifest would stop that, so one
        that was merely found is then refused.
    """
    if manifest is not None:
        return manifest if isinstance(manifest, Manifest) else Manifest.read(manifest)
    if not isinstance(source, str | os.PathLike) or not path_for(source).is_file():
        return None
    if epsilon is not None:
        raise SettingsError(
            f"{path_for(source)} says that these labels are randomized already. If they are, "
            "leave out --epsilon. If they are true labels, remove that file."
        )
    return Manifest.read(path_for(source))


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
