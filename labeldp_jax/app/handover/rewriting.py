"""The rewriting of a table, with noisy labels in place of the true ones and its rows shuffled."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pyarrow as pa

from labeldp_jax import randomness
from labeldp_jax.app.handover import verification
from labeldp_jax.app.handover.manifest import Manifest, codec_of, detection_rate
from labeldp_jax.app.handover.series import NoisyLabels
from labeldp_jax.app.handover.validation import ValidTable
from labeldp_jax.data.tables import frames, writing


def shuffled(
    key: jax.Array | None, size: int, batches: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """Yields the rows in a uniform order, or without a key in their own.

    The batches have one `size` and new buffers, so nothing tells how the input was stored.
    """
    table = pa.concat_tables(batches)
    schema = table.schema
    order = (
        np.arange(len(table))
        if key is None
        else randomness.permutation(key, len(table))
    )
    # One chunk a column makes `take` fast, and only the large types can hold over 2 GB.
    whole = [frames.enlarged(column).combine_chunks() for column in table.columns]
    del table
    for start in range(0, len(order), size):
        rows = pa.array(order[start : start + size])
        yield pa.Table.from_arrays(
            [c.take(rows).cast(f.type) for c, f in zip(whole, schema, strict=True)],
            schema=schema,
        )


@dataclasses.dataclass
class Rewriter:
    """Replaces the labels in batch after batch. After the last, `manifest` describes them all.

    Attributes:
      noisy: The release of every row.
      settled: Maps a batch and its release to those that a reader of the table will find.
      as_text: Whether the table goes to a text file, in which no cell may be a formula.
    """

    manifest: Manifest
    table: ValidTable
    noisy: NoisyLabels
    settled: Callable[[pa.Table, np.ndarray], tuple[pa.Table, np.ndarray]]
    as_text: bool
    batch_rows: int

    def __call__(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        codec = codec_of(self.manifest)
        unprotected = [*map(self._name, self.table.unprotected_names)]
        sampler = verification.Sampler(unprotected, detection_rate(self.manifest))
        totals = np.zeros(1, np.int64)  # It broadcasts to the length of the codec's.
        start = 0
        with ThreadPoolExecutor(1) as background:
            for batch in writing.evenly(batches, self.batch_rows):
                rows = slice(start, start + len(batch))
                start = rows.stop
                settled, release = self.settled(batch, self.noisy.release[rows])
                kept = self._kept(settled)
                hashed = background.submit(sampler.hashes, kept)
                has_label = self.noisy.has_label[rows]
                totals = totals + codec.totals(release[has_label])
                columns = codec.encode(release, has_label, as_text=self.as_text)
                yield self._replaced(kept, columns)
                integers = codec.integers(release[has_label])
                sampler.add(hashed.result(), integers, has_label)
        self.manifest = dataclasses.replace(
            self.manifest,
            rows=int(self.noisy.has_label.sum()),
            totals=tuple(totals.tolist()),
            witnesses=sampler.samples(),
        )

    def _name(self, name: str) -> str:
        """Returns a column's name as it will be written."""
        return writing.inert(name) if self.as_text else name

    def _kept(self, batch: pa.Table) -> pa.Table:
        """Returns the columns that go out as they will be written, with the label blank."""
        kept = batch.select(self.table.kept)
        columns = kept.columns
        place = kept.column_names.index(self.table.label)
        columns[place] = pa.nulls(len(kept))
        if self.as_text:
            columns = [*map(writing.inert_column, columns)]
        return pa.table(columns, [*map(self._name, kept.column_names)])

    def _replaced(self, kept: pa.Table, released: list[pa.Array]) -> pa.Table:
        """Returns `kept` with the release in the label's place."""
        names = kept.column_names
        columns = kept.columns
        place = names.index(self._name(self.table.label))
        names[place : place + 1] = self.manifest.columns
        columns[place : place + 1] = released
        return pa.table(columns, names)
