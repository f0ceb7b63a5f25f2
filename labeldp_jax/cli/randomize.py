"""Write a table with randomized labels, to hand to a partner."""

import argparse
import json
from typing import TYPE_CHECKING, Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags

if TYPE_CHECKING:
    from labeldp_jax.app.handover.manifest import Manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags, which are the arguments of `randomize`."""
    add = parser.add_argument
    add(
        "--data",
        required=True,
        metavar="FILE",
        help="a table: CSV, TSV, Parquet, JSON Lines or xlsx",
    )
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252")
    add(
        "--classes",
        type=flags.classes,
        metavar="N|a,b,c",
        help="the public class set",
    )
    add("--epsilon", required=True, type=float, metavar="E")
    add(
        "--mechanism",
        metavar="M",
        help="rr (default), subset or laplace; for numbers, unbiased (default) or laplace",
    )
    add(
        "--keep-order",
        action="store_true",
        help="do not shuffle; refused for rows sorted by label",
    )
    add("--noise-seed", type=int, metavar="N", help="repeatable noise: NOT private")
    add(
        "--out",
        required=True,
        metavar="FILE",
        help=".csv, .tsv, .csv.gz, .jsonl or .parquet",
    )
    add("--json", dest="as_json", action="store_true", help="print JSON")
    flags.add_other_labels(parser)
    add = flags.add_table(parser)
    add(
        "--drop",
        type=flags.names,
        action="extend",
        default=[],
        metavar="A,B",
        help="columns to leave out",
    )
    flags.add_ledger(parser)
    flags.add_allow(parser)


def _for_the_partner(manifest: "Manifest") -> tuple[str, list[str]]:
    """Returns what the noise did, and lines on how another tool should allow for it."""
    from labeldp_jax.app.handover.number_manifest import NumberManifest

    if isinstance(manifest, NumberManifest):
        return f"with noise of standard deviation {manifest.noise_stddev:,.3g}", [
            "unbiased:     each one's mean is its label, clipped to the range. Train any tool",
            "              on them with squared loss, and do not clip or round them",
        ]
    changed = manifest.expected_changed
    if manifest.pair:
        return f"of which {changed:.1%} are expected to be swapped", [
            f"flip chance:  {changed:.6g}, for a robust DPO loss, or for "
            "labeldp_jax.mechanisms.pair_loss"
        ]
    offset, slope = manifest.correction
    return f"of which {changed:.1%} are expected to be changed", [
        "correction:   where another tool trained on this predicts q, the true chance is "
        f"(q - {offset:.6g}) / {slope:.6g}",
        "              labeldp train corrects by itself; in Python, use labeldp_jax.correct",
    ]


def run(*, data: str, as_json: bool, **options: Any) -> None:
    """Randomizes and prints."""
    from labeldp_jax.app.handover.release import statement_path

    release = ldp.randomize(data, progress=True, **flags.given(options))
    manifest, out = release.manifest, options["out"]
    if as_json:
        found = {"unprotected": release.unprotected, "reused": release.reused}
        print(json.dumps(manifest.describe() | found, indent=2))
        return
    unprotected = ", ".join(name.strip() or "(unnamed)" for name in release.unprotected)
    effect, advice = _for_the_partner(manifest)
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
