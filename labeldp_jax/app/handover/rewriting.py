"""Puts a release in place of a table's labels, and shuffles the rows."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pyarrow as pa

from labeldp_jax import randomness
from labeldp_jax.app.handover import series, witnesses
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.handover.survey import Survey
from labeldp_jax.data.tables import writing


def arranged(key: jax.Array | None, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yields the rows in a uniform order, or without a key in their own.

    The batches have one size and new buffers, so nothing tells how the input was stored.
    """
    table = pa.concat_tables(batches)
    schema = table.schema
    order = (
        np.arange(len(table))
        if key is None
        else randomness.permutation(key, len(table))
    )
    # One chunk a column makes `take` fast, and only a large string can hold over 2 GB.
    whole = [
        (
            c.cast(pa.large_string()) if pa.types.is_string(c.type) else c
        ).combine_chunks()
        for c in table.columns
    ]
    del table
    for start in range(0, len(order), writing.ROWS_PER_BATCH):
        rows = pa.array(order[start : start + writing.ROWS_PER_BATCH])
        yield pa.Table.from_arrays(
            [c.take(rows).cast(f.type) for c, f in zip(whole, schema, strict=True)],
            schema=schema,
        )


@dataclasses.dataclass
class Rewriter:
    """Replaces the label in batch after batch. Then `manifest` describes the release."""

    manifest: Manifest
    found: Survey
    release_of: Callable[[pa.Table, int], series.Drawn]
    as_text: bool

    def __call__(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        manifest = self.manifest
        collector = witnesses.Collector(
            [*map(self._name, self.found.unprotected_names)], manifest.witness_rate
        )
        totals = np.zeros(1, np.int64)  # It takes the length of a tally.
        labelled = 0
        done = 0
        with ThreadPoolExecutor(1) as background:
            for batch in writing.evenly(batches):
                kept = self._kept(batch)
                hashed = background.submit(collector.hashes, kept)
                release, has_label, _ = self.release_of(batch, done)
                done += len(batch)
                labelled += int(has_label.sum())
                totals = totals + manifest.tally(release[has_label])
                columns = manifest.encode(release, has_label, as_text=self.as_text)
                yield self._replaced(kept, columns)
                outcomes = manifest.outcomes(release[has_label])
                collector.add(hashed.result(), outcomes, has_label)
        self.manifest = dataclasses.replace(
            manifest,
            rows=labelled,
            totals=tuple(totals.tolist()),
            witnesses=collector.witnesses(),
        )

    def _name(self, name: str) -> str:
        return writing.inert(name) if self.as_text else name

    def _kept(self, batch: pa.Table) -> pa.Table:
        """Returns the columns that go out as they will be written, with the label blank."""
        kept = batch.select(self.found.kept)
        columns = kept.columns
        place = kept.column_names.index(self.found.label)
        columns[place] = pa.nulls(len(kept))
        if self.as_text:
            columns = [*map(writing.inert_column, columns)]
        return pa.table(columns, [*map(self._name, kept.column_names)])

    def _replaced(self, kept: pa.Table, released: list[pa.Array]) -> pa.Table:
        """Returns `kept` with the release in the label's place."""
        names = kept.column_names
        columns = kept.columns
        place = names.index(self._name(self.found.label))
        names[place : place + 1] = self.manifest.columns
        columns[place : place + 1] = released
        return pa.table(columns, names)
