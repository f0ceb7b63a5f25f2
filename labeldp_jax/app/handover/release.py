"""The release that `randomize` returns, and its privacy statement."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from labeldp_jax import accounting
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.run import folders, statement
from labeldp_jax.app.run.folders import PathLike


class Release(NamedTuple):
    """Holds what `randomize` made: a table with noisy labels, and the manifest that describes it.

    Attributes:
      manifest: How the labels were randomized. Hand it over with the table.
      table: The Arrow table, or None if it was written to `out`.
      unprotected: The names of the columns that go out as they are.
      reused: The number of rows that kept the noisy label of an earlier export.
      balance: What the ledger has spent, in words; None without a ledger.
      source: The name of the file that was read; None for a table in memory.
      date: The day on which it was made.
      allowed: The refusals that were overruled.
      warnings: What else bears on the guarantee.
    """

    manifest: Manifest
    table: pa.Table | None
    unprotected: list[str]
    reused: int
    balance: str | None
    source: str | None = None
    date: str | None = None
    allowed: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def guarantee(self) -> accounting.Guarantee:
        """The privacy guarantee of the released labels."""
        return self.manifest.guarantee

    @property
    def statement(self) -> str:
        """The privacy statement: a Markdown page for whoever must approve the release."""
        columns = statement.listed(self.unprotected)
        gaps = [f"These columns, which go out as they are: {columns}."] * bool(columns)
        if self.manifest.keeps_order:
            gaps.append(
                "The order of the rows, which was kept. If they were sorted by label, it "
                "gives the labels away."
            )
        manifest = self.manifest
        what, secret = "labels", statement.secret(manifest.label)
        if manifest.pair:
            what = "preferences"
            secret = f"the order of the items in {statement.listed(manifest.pair)}"
            gaps.insert(0, statement.PAIRS)
        return statement.page(
            f"a table of {manifest.rows:,} randomized {what}, its manifest, and all that "
            f"anyone computes from them. {manifest.effect}",
            self.guarantee,
            facts={
                "Date": self.date,
                "Data": statement.source(self.source),
                "Secret": secret,
                "Method": f"`randomize`, with the mechanism `{manifest.mechanism}`",
            },
            allowed=self.allowed,
            warnings=self.warnings,
            trusted="Whoever randomized the labels saw the true ones. Whoever receives the "
            "table need not be trusted with the labels, but sees all its other columns.",
            unprotected=gaps,
            balance=self.balance,
        )


def statement_path(out: PathLike) -> Path:
    """Returns where the statement of a released table lies."""
    return Path(f"{out}.{folders.STATEMENT}")
