"""Score models on labels that are secret too."""

import argparse
import json
from pathlib import Path
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags
from labeldp_jax.errors import SettingsError
from labeldp_jax.options import DECIMAL_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags, which are the arguments of `evaluate`."""
    add = parser.add_argument
    add("folders", nargs="*", type=Path, metavar="DIR", help="the --out of a run")
    add("--data", required=True, metavar="SRC", help=flags.SOURCES)
    add(
        "--scores",
        type=flags.names,
        action="append",
        default=[],
        metavar="COLUMN",
        help="any model's scores, or a,b,c with a column a class; repeat it to compare",
    )
    add("--epsilon", type=float, metavar="E", help="to spend; the models share it")
    add("--classes", type=flags.classes, metavar="N|a,b,c", help="default: the run's")
    add(
        "--range",
        type=flags.ends,
        metavar="LOW,HIGH",
        help="for numbers; default: the run's",
    )
    add("--threshold", type=float, metavar="SCORE", help="for precision and recall")
    add("--manifest", metavar="FILE", help="of a randomized table, if not beside it")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252")
    add("--decimal", metavar="MARK", help=DECIMAL_HELP)
    add("--noise-seed", type=int, metavar="N", help="repeatable noise: NOT private")
    add("--out", metavar="DIR", help="figures, plot and statement; safe to share")
    add("--private-dir", metavar="DIR", help="keeps the noise (default: DIR.private)")
    flags.add_json(parser)
    flags.add_options(parser, flags.Table, flags.Ledger)
    flags.add_allow(parser)


def run(
    *,
    folders: list[Path],
    scores: list[list[str]],
    data: str,
    label: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Scores the models and prints the estimates."""
    if not (models := [*folders, *map(tuple, scores)]):
        raise SettingsError("Name a run's folder, or a column of scores with --scores.")
    evaluation = ldp.evaluate(
        models, data, label, progress=True, **flags.to_arguments(options)
    )
    if as_json:
        print(json.dumps(evaluation.report, indent=2))
        return
    print(evaluation)
    if options["out"]:
        flags.show(f"saved:      {options['out']}")
