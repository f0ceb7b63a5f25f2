"""The manifest of a randomized table: its mechanism, and what verifies its labels."""

import dataclasses
import functools
import math
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import special

from labeldp_jax import accounting, errors, mechanisms, randomness, storage
from labeldp_jax.accounting.groups import row_epsilon
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.app.handover import label_codecs, verification
from labeldp_jax.base import Json
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    NumberReader,
    PairReader,
)
from labeldp_jax.data.pairs import Pairing
from labeldp_jax.data.tables.names import listed
from labeldp_jax.labels.class_values import class_values, match_labels
from labeldp_jax.mechanisms.numbers import UNIT_GRID
from labeldp_jax.refusals import Allowed
from labeldp_jax.storage.files import json_bytes

_FEW_CHANGED = 0.01  # Of the labels.
_LITTLE_NOISE = 0.03  # Of the range.


def path_for(table: str | os.PathLike[str]) -> Path:
    """Returns where the manifest of a table's file lies."""
    return Path(f"{table}.manifest.json")


class Correction(NamedTuple):
    """Relates a class's true probability p to its mean in a release: `offset + slope * p`."""

    offset: float
    slope: float


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Records how `randomize` added noise to a table's labels, so that training can allow for it.

    It may be shared with anyone who may see the randomized table.

    Attributes:
      mechanism: "rr" (randomized response), "subset" or "laplace". For numeric labels,
        "unbiased" or "laplace".
      epsilon: The epsilon of the guarantee. One row spends this divided by `max_rows_per_group`.
      classes: The public set of classes; empty for numeric labels.
      label: The name that the column of true labels had.
      secret_noise: Whether the noise came from a secret key; see `Guarantee`.
      max_rows_per_group: The cap on one person's labelled rows, if there are groups.
      rows: The number of rows with a released label.
      totals: The sum of the released labels for each class. It catches true labels that are
        passed as the released ones.
      witnesses: Bottom-k samples of the released rows' hashes, which make the same check row
        by row.
      keeps_order: Whether the rows went out unshuffled; None if that was not recorded.
      pair: For preferences, the columns of the chosen and the rejected item.
      range: For numeric labels, the public bounds to which the true ones were clipped.
    """

    mechanism: str
    epsilon: float
    classes: tuple[str | float, ...]
    label: str
    secret_noise: bool
    max_rows_per_group: int | None = None
    rows: int = 0
    totals: tuple[int, ...] = ()
    witnesses: tuple[verification.RowSample, ...] = dataclasses.field(
        default=(), repr=False
    )
    keeps_order: bool | None = None
    pair: tuple[str, str] | None = None
    range: tuple[float, float] | None = None

    @property
    def space(self) -> LabelReader:
        """The kind of the labels: classes, numbers or preferences."""
        if self.range is not None:
            return NumberReader.of(self.range)
        if self.pair is not None:
            return PairReader.of(Pairing(self.pair, None))
        return ClassReader(class_values(self.classes))

    @property
    def is_one_column(self) -> bool:
        """Whether a released label has the form of a true one."""
        return self.range is not None or self.mechanism == "rr"

    @property
    def row_epsilon(self) -> float:
        """The epsilon that one row spends."""
        epsilon = errors.positive("epsilon", self.epsilon)
        return row_epsilon(epsilon, 0.0, self.max_rows_per_group or 1)

    @functools.cached_property
    def randomizer(self) -> Any:
        """The mechanism object that randomizes one row's label.

        For numeric labels it works on the range scaled to [0, 1].
        """
        if self.range is not None:
            if self.mechanism not in mechanisms.OF_NUMBERS:
                raise errors.SettingsError(
                    f"For numbers, the mechanism is {' or '.join(mechanisms.OF_NUMBERS)}; "
                    f"got {self.mechanism!r}."
                )
            return mechanisms.OF_NUMBERS[self.mechanism](
                epsilon=self.row_epsilon, grid=UNIT_GRID
            )
        if self.mechanism not in mechanisms.PURE:
            raise errors.SettingsError(
                f"Unknown mechanism {self.mechanism!r}; use {', '.join(mechanisms.PURE)}."
            )
        return mechanisms.PURE[self.mechanism](
            epsilon=self.row_epsilon, num_classes=len(self.classes)
        )

    @property
    def guarantee(self) -> accounting.Guarantee:
        """The privacy guarantee of the released labels, and of all that is computed from them."""
        unit: Unit = "user-labels" if self.max_rows_per_group else "label"
        return accounting.Guarantee(
            unit, "replace-one", self.epsilon, 0.0, self.secret_noise
        )

    @property
    def columns(self) -> list[str]:
        """The names of the columns that hold the released labels.

        For "rr" and for numbers that is the label's own column. Otherwise each class has one,
        named LABEL:CLASS.
        """
        if self.is_one_column:
            return [self.label]
        label = self.label.strip()
        apostrophe = "'" if label.startswith(tuple("=+-@")) else ""
        return [f"{apostrophe}{label}:{value}" for value in self.classes]

    @property
    def expected_changed(self) -> float:
        """The expected share of rows whose released label is wrong.

        For "subset" that means a set without the true class, and for "laplace" a vector that
        ranks another class first. For numbers it is 1, since each is replaced.
        """
        if self.range is not None:
            return 1.0
        if self.mechanism == "subset":
            return 1 - self.randomizer.rates[0]
        law = np.array(self.randomizer.weights, float) / randomness.TOTAL_WEIGHT
        if self.mechanism == "rr":
            return float(law[1:].sum())
        # The true class wins at a byte if no other is higher; ties are shared.
        shares = np.linspace(0, 1, 2001)[1::2, None]
        wins = ((law.cumsum() - shares * law) ** (len(self.classes) - 1)).mean(0)
        return max(0.0, float(1 - law[::-1] @ wins))

    @property
    def noise_stddev(self) -> float | None:
        """How far a released number lies from its label, if labels fill the range evenly.

        It is None unless the labels are numbers.
        """
        if self.range is None:
            return None
        from_rounding = UNIT_GRID[1] ** 2 / 6
        span = NumberReader.of(self.range).span
        return span * math.sqrt(self.randomizer.variance + from_rounding)

    @property
    def correction(self) -> Correction:
        """The `offset` and `slope` with which `labeldp_jax.correct` undoes the noise.

        A class with the true probability p is released with the probability `offset + slope * p`.
        If each class has a column, that is the column's mean. Numbers are unbiased.
        """
        if self.range is not None:
            return Correction(0.0, 1.0)
        if self.mechanism == "subset":
            true, other = self.randomizer.rates
        elif self.mechanism == "rr":
            weights = self.randomizer.weights[:2]
            true, other = (weight / randomness.TOTAL_WEIGHT for weight in weights)
        else:
            law = np.array(self.randomizer.weights, float) / randomness.TOTAL_WEIGHT
            values = np.arange(len(law))
            true, other = float(law @ values[::-1]), float(law @ values)
        return Correction(other, true - other)

    @property
    def paid(self) -> str:
        """The line that a command prints in place of a total, since it draws nothing."""
        return f"spent: nothing more; these labels were released at epsilon {self.epsilon:g}"

    @property
    def effect(self) -> str:
        """A sentence on what the noise did."""
        if self.range is not None:
            low, high = self.range
            return (
                f"Each was clipped to the range {low:g} to {high:g}, and has noise with a "
                f"standard deviation of about {self.noise_stddev:,.3g}"
            )
        changed = "pairs were swapped" if self.pair else "labels were changed"
        return f"About {self.expected_changed:.0%} of the {changed} at random"

    @property
    def weakness(self) -> str | None:
        """Words on how little the noise hides, if that is next to nothing."""
        if (stddev := self.noise_stddev) is not None and self.range is not None:
            if stddev >= _LITTLE_NOISE * NumberReader.of(self.range).span:
                return None
            return f"their noise has a standard deviation of {stddev:,.3g}"
        if self.expected_changed >= _FEW_CHANGED:
            return None
        return f"{self.expected_changed:.2%} are expected to differ"

    def describe(self) -> Json:
        """Returns the manifest as JSON, without the `witnesses`."""
        fields = dataclasses.asdict(self)
        del fields["witnesses"]
        fields |= {
            "columns": self.columns,
            "guarantee": dataclasses.asdict(self.guarantee),
            "expected_changed": self.expected_changed,
            "correction": self.correction._asdict(),
        }
        if self.range is None:
            del fields["range"]
        else:
            fields["noise_stddev"] = self.noise_stddev
        return fields

    def to_bytes(self) -> bytes:
        """Returns the manifest as the bytes of a JSON file, which `read` reads back."""
        samples = [sample._asdict() for sample in self.witnesses]
        return json_bytes("manifest", self.describe() | {"witnesses": samples})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Manifest":
        """Reads a manifest from its JSON file, such as `TABLE.manifest.json`."""
        stored = storage.read_json(Path(path), "manifest")
        if stored["format_version"] == 1:
            stored["witnesses"] = []
        stored = {"keeps_order": None, "pair": None, "range": None} | stored
        try:
            fields: Json = {}
            for field in dataclasses.fields(cls):
                value = stored[field.name]
                fields[field.name] = tuple(value) if isinstance(value, list) else value
            samples = map(verification.RowSample.parse, fields.pop("witnesses"))
            manifest = cls(**fields, witnesses=tuple(samples))
            manifest.space.describe()  # It raises unless they are classes, a pair or a range.
            if manifest.describe()["guarantee"] != stored["guarantee"]:
                raise KeyError("its guarantee is not that of its mechanism")
        except (KeyError, TypeError, errors.SettingsError) as error:
            raise errors.StorageError(
                f"{path} is damaged ({error}). Get it again."
            ) from error
        return manifest

    def unbiased(self, release: np.ndarray, space: LabelReader) -> np.ndarray:
        """Returns unbiased estimates of the labels, as `space.score_release` takes them.

        They are float[rows, classes] with the one-hot label for their mean, or for numbers the
        randomizer's `moments`.
        """
        if self.range is not None:
            if space.describe().get("range") != self.space.describe()["range"]:
                raise _mismatch(self.space, space)
            return self.randomizer.moments(release)
        places = np.zeros(0, int)
        if space.kind == self.space.kind and space.spellings is not None:
            places = match_labels(space.spellings.tolist(), self.classes)
        if sorted(places) != [*range(len(self.classes))]:
            raise _mismatch(self.space, space)
        return np.asarray(self.randomizer.unbiased_one_hot(release), float)[:, places]

    def decode(
        self, table: pa.Table, allowed: Allowed
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the release of the rows that have one, and bool[rows] of which they are.

        It refuses labels that it cannot verify as released, unless the user vouches for them.
        """
        release, has_label = _checked_release(self, table)
        if self.witnesses:
            integers = codec_of(self).integers(release)
            is_verified = verification.verify(
                self.witnesses, table, integers, has_label, detection_rate(self)
            )
            columns = listed(self.witnesses[0].columns)
            remedy = (
                f"Give all of its rows, with the columns {columns} as they were handed over; "
                "--ignore keeps a column from the model."
            )
        else:  # Its totals are all that such a manifest has.
            is_verified = len(release) == self.rows
            remedy = "Its manifest has no sample of rows, so give all of them."
        if not is_verified:
            allowed.refuse(
                "unverified-release",
                "These labels cannot be verified as the release, and true ones would be used "
                f"with no noise. {remedy}",
            )
        return release, has_label


def codec_of(manifest: Manifest) -> label_codecs.Codec:
    """Returns what writes and reads the manifest's `columns`."""
    space, mechanism = manifest.space, manifest.mechanism
    if isinstance(space, NumberReader):
        return label_codecs.NumberCodec(
            manifest.label, space, mechanism, manifest.randomizer
        )
    if mechanism == "rr":
        return label_codecs.ClassCodec(manifest.label, manifest.classes)
    subset_size = manifest.randomizer.size if mechanism == "subset" else None
    return label_codecs.VectorCodec(manifest.columns, subset_size)


def detection_rate(manifest: Manifest) -> float:
    """Returns the chance that one sampled row tells a true label from the released one.

    For numbers it is a cautious guess: half of what randomized response changes of two classes.
    """
    if manifest.range is None:
        return manifest.expected_changed
    return float(special.expit(-manifest.row_epsilon)) / 2


def _checked_release(
    manifest: Manifest, table: pa.Table
) -> tuple[np.ndarray, np.ndarray]:
    """Decodes a table's labels, and raises if one of their totals exceeds the manifest's.

    A filter of rows lowers all the totals, while true labels raise some.
    """
    codec = codec_of(manifest)
    release, has_label = codec.decode(table)
    if (codec.totals(release) > manifest.totals).any():
        raise errors.DataError(
            "These labels are not the ones that the manifest describes: a value is more "
            "common than it was in the release. Remove repeated rows; true "
            "labels need --epsilon and no manifest."
        )
    return release, has_label


def is_part_of(manifest: Manifest, table: pa.Table) -> bool:
    """Tells whether test rows without a manifest of their own were cut from this release."""
    try:
        release, has_label = _checked_release(manifest, table)
    except errors.DataError:
        return False
    if not manifest.is_one_column:  # No true labels have this form.
        return True
    integers = codec_of(manifest).integers(release)
    is_part = verification.recognise(
        manifest.witnesses, table, integers, has_label, detection_rate(manifest)
    )
    if is_part is None:
        warnings.warn(
            "The test labels are taken as true ones, but may be part of the release. If "
            "they are, give its manifest as --test-manifest too.",
            errors.DataWarning,
            stacklevel=2,
        )
    return bool(is_part)


def in_words(space: LabelReader) -> str:
    """Describes a label space in words, such as "the classes [0, 1]"."""
    described = space.describe()
    if described.get("range"):
        return "numbers in the range {:g},{:g}".format(*described["range"])
    what = "preferences between" if "pair" in described else "the classes"
    return f"{what} {described['classes']}"


def _mismatch(released: LabelReader, wanted: LabelReader) -> errors.SettingsError:
    """Returns the error for a release of other labels than a model's."""
    return errors.SettingsError(
        f"The release has {in_words(released)}, and the model {in_words(wanted)}. Give data "
        f"with the model's {wanted.kind}."
    )
