"""Write a table with randomized labels, to hand to a partner."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags
from labeldp_jax.options import DECIMAL_HELP, flag

if TYPE_CHECKING:
    from labeldp_jax.app.handover.manifest import Manifest
    from labeldp_jax.labels.class_values import Classes


@dataclasses.dataclass
class _Release:
    """The table and its release."""

    data: str = flag(
        "FILE", "a table: CSV, TSV, Parquet, JSON Lines or xlsx", required=True
    )
    encoding: str | None = flag("NAME", "of a text file, such as cp1252")
    decimal: str | None = flag("MARK", DECIMAL_HELP)
    classes: Classes | None = flag("N|a,b,c", "the public class set")  # noqa: RUF009
    epsilon: float = flag("E", required=True)
    mechanism: str | None = flag(
        "M",
        "rr (default), subset or laplace; for numbers, unbiased (default) or laplace",
    )
    drop: Sequence[str] | None = flag("A,B", "columns to leave out")
    keep_order: bool = flag(
        None, "do not shuffle; refused for rows sorted by label", action="store_true"
    )
    noise_seed: int | None = flag("N", "repeatable noise: NOT private")
    out: str = flag("FILE", ".csv, .tsv, .csv.gz, .jsonl or .parquet", required=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags, which are the arguments of `randomize`."""
    groups = _Release, flags.OtherLabels, flags.Table, flags.Ledger
    flags.add_options(parser, *groups, without=["loss"])
    flags.add_json(parser)
    flags.add_allow(parser)


def _effect_and_advice(manifest: Manifest) -> tuple[str, list[str]]:
    """Returns what the noise did, and lines on how another tool should allow for it."""
    if manifest.range is not None:
        return f"with noise of standard deviation {manifest.noise_stddev:,.3g}", [
            "unbiased:     each one's mean is its label, clipped to the range. Train any tool",
            "              on them with squared loss, and do not clip or round them",
        ]
    changed = manifest.expected_changed
    if manifest.pair:
        return f"of which {changed:.1%} are expected to be swapped", [
            f"flip chance:  {changed:.6g}, for a robust DPO loss, or for "
            "labeldp_jax.mechanisms.pair_loss",
            f'              in TRL: DPOConfig(loss_type="robust", label_smoothing={changed:.6g})',
        ]
    offset, slope = manifest.correction
    return f"of which {changed:.1%} are expected to be changed", [
        "correction:   where another tool trained on this predicts q, the true chance is "
        f"(q - {offset:.6g}) / {slope:.6g}",
        "              labeldp train corrects by itself; in Python, use labeldp_jax.correct",
    ]


def run(*, data: str, as_json: bool, **options: Any) -> None:
    """Writes the randomized table, and prints what was released."""
    from labeldp_jax.app.handover.release import statement_path

    release = ldp.randomize(data, progress=True, **flags.to_arguments(options))
    manifest, out = release.manifest, options["out"]
    if as_json:
        extras = {"unprotected": release.unprotected, "reused": release.reused}
        print(json.dumps(manifest.describe() | extras, indent=2))
        return
    unprotected = ", ".join(name.strip() or "(unnamed)" for name in release.unprotected)
    effect, advice = _effect_and_advice(manifest)
    lines = [
        f"guarantee:    {release.guarantee}",
        f"labels:       {manifest.rows:,}, {effect}",
        f"unprotected:  {unprotected or 'no column'}"
        + ("; and the order of the rows" if options["keep_order"] else ""),
    ]
    if options["id"] or release.reused:
        lines.append(f"reused:       {release.reused:,} labels of earlier exports")
    if release.balance:
        lines.append(f"ledger:       {release.balance}")
    lines += [*advice, f"statement:    {statement_path(out)}"]
    flags.show(*lines, f"hand over:    {out} and {out}.manifest.json")
