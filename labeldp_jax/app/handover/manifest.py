"""Defines the manifest of a randomized table, and writes and reads its columns of labels."""

import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax import accounting, errors, mechanisms, randomness, storage
from labeldp_jax.accounting.groups import row_epsilon
from labeldp_jax.app.handover.witnesses import Witnesses, recognise, verify
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    PairReader,
)
from labeldp_jax.data.pairs import Pairing
from labeldp_jax.data.tables import files, labels, writing
from labeldp_jax.data.tables.cells import is_text
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.data.tables.names import listed
from labeldp_jax.labels.class_values import class_values, match_labels
from labeldp_jax.refusals import Allowed
from labeldp_jax.storage.files import json_bytes

_PRACTICALLY_NONE = 0.01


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
      classes: The public set of classes.
      label: The name that the column of true labels had.
      secret_noise: Whether the noise came from a secret key; see `Guarantee`.
      max_rows_per_group: The cap on one person's labelled rows, if there are groups.
      rows: The number of rows with a released label.
      totals: The sum of the released labels for each class. It catches true labels that are
        passed as the released ones.
      witnesses: Hashes of some released rows, which make the same check row by row.
      keeps_order: Whether the rows went out unshuffled; None if that was not recorded.
      pair: For preferences, the columns of the chosen and the rejected item.
    """

    mechanism: str
    epsilon: float
    classes: tuple[Any, ...]
    label: str
    secret_noise: bool
    max_rows_per_group: int | None = None
    rows: int = 0
    totals: tuple[int, ...] = ()
    witnesses: tuple[Witnesses, ...] = dataclasses.field(default=(), repr=False)
    keeps_order: bool | None = None
    pair: tuple[str, str] | None = None

    @property
    def space(self) -> LabelReader:
        """What the labels are."""
        if self.pair is not None:
            return PairReader.of(Pairing(self.pair, None))
        return ClassReader(class_values(self.classes))

    @property
    def is_one_column(self) -> bool:
        """Whether a released label has the form of a true one."""
        return self.mechanism == "rr"

    @property
    def row_epsilon(self) -> float:
        """What one row spends."""
        epsilon = errors.positive("epsilon", self.epsilon)
        return row_epsilon(epsilon, 0.0, self.max_rows_per_group or 1)

    @functools.cached_property
    def randomizer(self) -> Any:
        """The mechanism object that randomizes one row's label."""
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
        unit: Any = "user-labels" if self.max_rows_per_group else "label"
        return accounting.Guarantee(
            unit, "replace-one", self.epsilon, 0.0, self.secret_noise
        )

    @property
    def columns(self) -> list[str]:
        """The names of the columns that hold the released labels.

        For "rr" that is the label's own column. Otherwise each class has one, named LABEL:CLASS.
        """
        if self.is_one_column:
            return [self.label]
        label = self.label.strip()
        mark = "'" if label.startswith(tuple("=+-@")) else ""
        return [f"{mark}{label}:{value}" for value in self.classes]

    @property
    def expected_changed(self) -> float:
        """The expected share of rows whose released label is wrong.

        For "subset" that means a set without the true class, and for "laplace" a vector that
        ranks another class first.
        """
        if self.mechanism == "subset":
            return 1 - self.randomizer.rates[0]
        law = np.array(self.randomizer.weights, float) / randomness.TOTAL_WEIGHT
        if self.mechanism == "rr":
            return float(law[1:].sum())
        # The true class wins at a byte if no other is higher; ties are shared.
        count, at_most = len(self.classes), law.cumsum()
        shares = np.linspace(0, 1, 2001)[1::2, None]
        wins = ((at_most - shares * law) ** (count - 1)).mean(0)
        return max(0.0, float(1 - law[::-1] @ wins))

    @property
    def witness_rate(self) -> float:
        """The chance that one row of the `witnesses` tells a true label from the released one."""
        return self.expected_changed

    @property
    def paid(self) -> str:
        """What a command says in place of a total, since it draws nothing for these labels."""
        return f"spent: nothing more; these labels were released at epsilon {self.epsilon:g}"

    @property
    def effect(self) -> str:
        """What the noise did, in a sentence."""
        changed = "pairs were swapped" if self.pair else "labels were changed"
        return f"About {self.expected_changed:.0%} of the {changed} at random"

    @property
    def weakness(self) -> str | None:
        """Says so if the noise hides next to nothing."""
        if self.expected_changed >= _PRACTICALLY_NONE:
            return None
        return f"{self.expected_changed:.2%} are expected to differ"

    @property
    def correction(self) -> Correction:
        """The `offset` and `slope` with which `labeldp_jax.correct` undoes the noise.

        A class with the true probability p is released with the probability `offset + slope * p`.
        If each class has a column, that is the column's mean.
        """
        if self.mechanism == "subset":
            true, other = self.randomizer.rates
        elif self.mechanism == "rr":
            true, other = (
                w / randomness.TOTAL_WEIGHT for w in self.randomizer.weights[:2]
            )
        else:
            law = np.array(self.randomizer.weights, float) / randomness.TOTAL_WEIGHT
            true, other = (float(law @ np.arange(len(law))[::step]) for step in (-1, 1))
        return Correction(other, true - other)

    def describe(self) -> dict[str, Any]:
        """Returns it as JSON, without the `witnesses`."""
        fields = dataclasses.asdict(self)
        del fields["witnesses"]
        return fields | {
            "columns": self.columns,
            "guarantee": dataclasses.asdict(self.guarantee),
            "expected_changed": self.expected_changed,
            "correction": self.correction._asdict(),
        }

    def to_bytes(self) -> bytes:
        """Returns the manifest as the bytes of a JSON file, which `read` reads back."""
        witnesses = [some._asdict() for some in self.witnesses]
        return json_bytes("manifest", self.describe() | {"witnesses": witnesses})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Manifest":
        """Reads a manifest from its JSON file, such as `TABLE.manifest.json`."""
        from labeldp_jax.app.handover.number_manifest import NumberManifest

        stored = storage.read_json(Path(path), "manifest")
        if stored["format_version"] == 1:
            stored["witnesses"] = []
        stored = {"keeps_order": None, "pair": None} | stored
        kind = NumberManifest if "range" in stored else Manifest
        try:
            fields = {
                field.name: stored[field.name] for field in dataclasses.fields(kind)
            }
            witnesses = tuple(map(Witnesses.parse, fields.pop("witnesses")))
            frozen: Any = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in fields.items()
            }
            manifest = kind(**frozen, witnesses=witnesses)
            manifest.space.describe()  # It raises unless they are classes, a pair or a range.
            if manifest.describe()["guarantee"] != stored["guarantee"]:
                raise KeyError("its guarantee is not that of its mechanism")
        except (KeyError, TypeError, errors.SettingsError) as error:
            raise errors.StorageError(
                f"{path} is damaged ({error}). Get it again."
            ) from error
        return manifest

    def tally(self, release: np.ndarray) -> np.ndarray:
        """Returns `totals` for some rows of a release."""
        if self.mechanism == "rr":
            return np.bincount(release, minlength=len(self.classes))
        return release.sum(0, dtype=np.int64)

    def outcomes(self, release: np.ndarray) -> np.ndarray:
        """Returns the release as whole numbers, for the `witnesses`."""
        return release

    def unbiased(self, release: np.ndarray, space: LabelReader) -> np.ndarray:
        """Returns what `space.score_release` takes: rows whose mean is the one-hot label."""
        own = self.space
        places = np.zeros(0, int)
        if space.kind == own.kind and space.spellings is not None:
            places = match_labels(space.spellings.tolist(), self.classes)
        if sorted(places) != [*range(len(self.classes))]:
            raise mismatch(own, space)
        return np.asarray(self.randomizer.unbiased_one_hot(release), float)[:, places]

    def encode(
        self, release: np.ndarray, has_label: np.ndarray, *, as_text: bool
    ) -> list[pa.Array]:
        """Returns the `columns`, whose type and spelling follow from the classes alone."""
        if self.mechanism != "rr":
            return [
                pa.array(column.astype(np.uint8), mask=~has_label)
                for column in release.T
            ]
        classes = [*map(writing.inert, self.classes)] if as_text else self.classes
        names = pa.array(np.array(classes))
        return [names.take(pa.array(release, mask=~has_label))]

    def _without_apostrophes(self, text: pa.ChunkedArray) -> pa.ChunkedArray:
        """Undoes `writing.inert`, except in a class that has an apostrophe of its own."""
        own = [str(value) for value in self.classes if str(value).startswith("'")]
        is_own = pc.is_in(text, pa.array(own, text.type))
        return pc.if_else(is_own, text, pc.replace_substring_regex(text, "^'", ""))

    def decode(
        self, table: pa.Table, allowed: Allowed
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the release of the rows that have one, and which rows they are.

        It refuses labels that it cannot verify as released, unless the user vouches for them.
        """
        release, has_label = self._cells(table)
        self._check_totals(release)
        if self.witnesses:
            outcomes = self.outcomes(release)
            if verify(self.witnesses, table, outcomes, has_label, self.witness_rate):
                return release, has_label
            columns = listed(self.witnesses[0].columns)
            remedy = (
                f"Give all of its rows, with the columns {columns} as they were handed over; "
                "--ignore keeps a column from the model."
            )
        elif len(release) == self.rows:  # Its totals are all that such a manifest has.
            return release, has_label
        else:
            remedy = "Its manifest has no sample of rows, so give all of them."
        allowed.refuse(
            "unverified-release",
            "These labels cannot be verified as the release, and true ones would be used with "
            f"no noise. {remedy}",
        )
        return release, has_label

    def _recognises(self, table: pa.Table) -> bool | None:
        """Tells whether a table's labels come from this release; None if it cannot tell."""
        try:
            release, has_label = self._cells(table)
            self._check_totals(release)
        except errors.DataError:
            return False
        outcomes = self.outcomes(release)
        return not self.is_one_column or recognise(
            self.witnesses, table, outcomes, has_label, self.witness_rate
        )

    def _found(self, table: pa.Table) -> list[pa.ChunkedArray]:
        names = table.column_names
        own = {files.key(name.removeprefix("'")): name for name in names}
        own |= {files.key(name): name for name in names}
        return [
            table[own.get(files.key(name)) or files.find(names, name)]
            for name in self.columns
        ]

    def _cells(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        found = self._found(table)
        if self.mechanism == "rr":
            text = found[0]
            if is_text(text):
                text = self._without_apostrophes(text)
            release = labels.positions(text, self.classes, allow_empty=True)
            has_label = release != labels.UNLABELLED
            release = release[has_label]
        else:
            cells = np.column_stack(
                [
                    Column(n, c).read("number", ".")
                    for n, c in zip(self.columns, found, strict=True)
                ]
            )
            has_label, is_subset = ~np.isnan(cells).all(1), self.mechanism == "subset"
            is_valid = np.isin(cells, np.arange(2 if is_subset else 256)).all(1)
            if is_subset:
                is_valid &= cells.sum(1) == self.randomizer.size
            if (is_wrong := has_label & ~is_valid).any():
                raise errors.DataError(
                    f"Row {is_wrong.argmax() + 1} does not hold a release of {self.mechanism}. "
                    f"Leave the columns {self.columns[0]}, ... as they were handed over."
                )
            release = cells[has_label].astype(bool if is_subset else np.uint8)
        return release, has_label

    def _check_totals(self, release: np.ndarray) -> None:
        """Raises if a total exceeds the release's: a filter lowers all, true labels raise one."""
        if (self.tally(release) > self.totals).any():
            raise errors.DataError(
                "These labels are not the ones that the manifest describes: a value is more "
                "common than it was in the release. Remove repeated rows; true "
                "labels need --epsilon and no manifest."
            )


def is_part_of(manifest: Manifest, table: pa.Table) -> bool:
    """Tells whether test rows without a manifest of their own were cut from this release."""
    if (is_part := manifest._recognises(table)) is None:
        warnings.warn(
            "The test labels are taken as true ones, but may be part of the release. If "
            "they are, give its manifest as --test-manifest too.",
            errors.DataWarning,
            stacklevel=2,
        )
    return bool(is_part)


def in_words(space: LabelReader) -> str:
    """Returns words such as "the classes [0, 1]"."""
    described = space.describe()
    if described.get("range"):
        return "numbers in the range {:g},{:g}".format(*described["range"])
    what = "preferences between" if "pair" in described else "the classes"
    return f"{what} {described['classes']}"


def mismatch(released: LabelReader, wanted: LabelReader) -> errors.SettingsError:
    """Returns the error for a release of other labels than a model's."""
    return errors.SettingsError(
        f"The release has {in_words(released)}, and the model {in_words(wanted)}. Give data "
        f"with the model's {wanted.kind}."
    )
