"""The forms of a randomized table: its label is in a column, or in the order of a pair."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import pyarrow as pa

from labeldp_jax import errors
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.handover.validation import ValidTable
from labeldp_jax.app.run import people
from labeldp_jax.data import Split, scratch
from labeldp_jax.data.label_readers import (
    LabelReader,
    NumberReader,
    PairReader,
)
from labeldp_jax.data.pairs import Pairing
from labeldp_jax.data.tables import files, giveaways, objects, pair_columns, writing
from labeldp_jax.data.tables.labels import UNLABELLED
from labeldp_jax.refusals import Allowed

_DPO_COLUMNS = ("chosen", "rejected")


@dataclasses.dataclass(frozen=True)
class InColumn:
    """The release takes the place of the column `label`."""

    space: LabelReader
    label: str | None

    def manifest(
        self, mechanism: str | None, epsilon: float, secret_noise: bool
    ) -> Manifest:
        """Returns the manifest, as far as it is known before any row is read."""
        space = self.space
        if isinstance(space, NumberReader):
            ends = space.low, space.high
            return Manifest(
                mechanism or "unbiased", epsilon, (), "", secret_noise, range=ends
            )
        assert space.spellings is not None
        classes = tuple(space.spellings.tolist())
        return Manifest(mechanism or "rr", epsilon, classes, "", secret_noise)

    def read(self, table: pa.Table, allowed: Allowed, keeps_order: bool) -> pa.Table:
        """Returns the table with its labels in the column `label`."""
        return table

    def check(
        self, table: pa.Table, valid: ValidTable, manifest: Manifest, allowed: Allowed
    ) -> None:
        """Raises if what goes out beside the noisy labels would give the true ones away."""
        giveaways.check(
            table.select(valid.unprotected),
            valid.true_labels,
            allowed,
            remedy="--drop",
            groups=valid.groups,
            is_published=True,
            keeps_order=bool(manifest.keeps_order),
        )

    def secret_name(self, valid: ValidTable) -> str:
        """Returns the name of these labels in a ledger."""
        return files.key(valid.label)

    def contents(self, table: pa.Table) -> np.ndarray | None:
        """Returns hashes of what each row's release refers to, if that can change."""
        return None

    @property
    def twins(self) -> Sequence[str]:
        """The columns that exchange cells, and so must have one type."""
        return ()

    def settled(
        self, batch: pa.Table, release: np.ndarray
    ) -> tuple[pa.Table, np.ndarray]:
        """Returns the rows and their release as a reader of the written table will find them."""
        return batch, release

    def written(self, batches: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
        """Yields batches of this `size` in the layout that is handed over."""
        return batches


@dataclasses.dataclass(frozen=True)
class InOrder(InColumn):
    """The release says which item goes into which of the columns `names`.

    Attributes:
      source: The preferences as they came, with their labels under `source_label`.
    """

    names: pair_columns.Names
    source: PairReader
    source_label: str | None
    drop: Sequence[str]

    def manifest(
        self, mechanism: str | None, epsilon: float, secret_noise: bool
    ) -> Manifest:
        if mechanism not in (None, "rr"):
            raise errors.SettingsError("Preferences are released by rr alone.")
        manifest = super().manifest("rr", epsilon, secret_noise)
        return dataclasses.replace(manifest, pair=self.names)

    def read(self, table: pa.Table, allowed: Allowed, keeps_order: bool) -> pa.Table:
        pairing = self.source.pairing
        assert pairing.columns is not None
        for name in self.drop:
            if files.key(name) in map(files.key, pairing.columns):
                raise errors.DataError("A side of the pair cannot be dropped.")
            if files.key(name) in map(files.key, self.names):
                raise errors.DataError(
                    f"The release gets a column {name!r} of its own, so rename or remove "
                    "the table's."
                )
        self.source.check_side(
            Split(table, None),
            self.source_label,
            self.drop,
            allowed,
            remedy="--drop",
            is_published=True,
            keeps_order=keeps_order,
        )
        return scratch.join_tables(self._arranged(table, allowed))

    def _arranged(self, whole: pa.Table, allowed: Allowed) -> Iterator[pa.Table]:
        """Yields batches with the items in an order that tells no label."""
        pairing = self.source.pairing
        assert pairing.columns is not None
        renamed = dict(zip(pairing.columns, self.names, strict=True))
        whole = pair_columns.in_one_type(whole, pairing.columns)
        as_written = not pair_columns.may_be_numbers(whole, pairing.columns)
        if as_written:
            pair_columns.check_spellings(whole, pairing.columns, allowed)
        done = 0
        for batch in writing.evenly([whole], writing.batch_rows(whole)):
            table = pairing.arranged_table(
                batch, self.source_label, first_row=done + 1, as_written=as_written
            )
            self.source.check_others(files.without(table, self.drop), "--drop", allowed)
            done += len(batch)
            raw = [renamed.get(n, n) for n in objects.raw_columns(table.schema)]
            metadata = table.schema.metadata
            table = table.rename_columns(renamed | {pairing.label: self.label})
            yield objects.with_raw_columns(table.replace_schema_metadata(metadata), raw)

    def check(
        self, table: pa.Table, valid: ValidTable, manifest: Manifest, allowed: Allowed
    ) -> None:
        rows = np.flatnonzero(valid.true_labels != UNLABELLED)
        if not len(rows):
            raise errors.DataError("No pair has a label.")
        if valid.groups is not None:
            # Only so many pairs go out. Any such choice will do here.
            cap = manifest.max_rows_per_group or 1
            rows = rows[people.within_cap(jax.random.key(0), valid.groups[rows], cap)]
        items = pair_columns.contents(table, self.names)
        giveaways.check_repeats(items[rows], valid.true_labels[rows], allowed)

    def secret_name(self, valid: ValidTable) -> str:
        return files.key(f"{self.source_label or ''} {self.source.pairing.label}")

    def contents(self, table: pa.Table) -> np.ndarray | None:
        return pair_columns.contents(table, self.names)

    @property
    def twins(self) -> Sequence[str]:
        return self.names

    def settled(
        self, batch: pa.Table, release: np.ndarray
    ) -> tuple[pa.Table, np.ndarray]:
        # In the container that they go to, the items may have other hashes.
        label = str(self.label)
        ordered = pair_columns.ordered(
            batch.drop_columns(label), self.names, release, label
        )
        return ordered, ordered[label].to_numpy()

    def written(self, batches: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
        left_out = 0

        def laid_out(batch: pa.Table) -> pa.Table:
            nonlocal left_out
            left_out += batch[self.label].null_count
            return pair_columns.laid_out(batch, self.names, str(self.label))

        yield from writing.evenly(map(laid_out, batches), size)
        if left_out:
            warnings.warn(
                f"{left_out:,} pairs have no label or are past their person's cap, so they "
                "are not in the release.",
                errors.DataWarning,
                stacklevel=2,
            )


def of(space: LabelReader, label: str | None, drop: Sequence[str]) -> InColumn:
    """Returns the form for such labels. Preferences go out as a DPO trainer takes them."""
    if not isinstance(space, PairReader):
        return InColumn(space, label)
    pairing = space.pairing
    if pairing.columns is None:
        raise errors.SettingsError("Name the pair's two columns, as in --pair a,b.")
    names = pairing.columns if pairing.spellings is None else _DPO_COLUMNS
    released = Pairing(names, None)
    return InOrder(PairReader.of(released), released.label, names, space, label, drop)
