"""Write a trained model's predictions to a CSV file."""

import argparse
import sys
from pathlib import Path

import labeldp_jax as ldp
from labeldp_jax.cli.flags import SOURCES
from labeldp_jax.options import DECIMAL_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags."""
    add = parser.add_argument
    add("folder", metavar="DIR", help="the --out of a finished run")
    add("--data", required=True, metavar="SRC", help=SOURCES)
    add(
        "--split",
        choices=("train", "test"),
        help="for a source with both (default: test)",
    )
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252")
    add("--decimal", metavar="MARK", help=DECIMAL_HELP)
    add("--id", metavar="COLUMN", help="copy this column too; for images, file")
    add(
        "--encoder",
        metavar="pretrained:NAME",
        help="where the model's pretrained weights are, if they moved or must be downloaded",
    )
    add("--out", required=True, type=Path, metavar="FILE.csv")


def run(
    *,
    folder: str,
    data: str,
    split: str | None,
    encoding: str | None,
    decimal: str | None,
    id: str | None,
    encoder: str | None,
    out: Path,
) -> None:
    """Writes a saved model's predictions for the rows of `data`."""
    from labeldp_jax.app import predictions

    inputs = [data, *Path(folder).glob("model.*"), Path(folder, "report.json")]
    result = ldp.load(folder, encoder=encoder, progress=True)
    predictions.check_path(out, inputs, result.classes)
    dataset = ldp.data.read(
        data, encoding=encoding, decimal=decimal, keep_empty_rows=True
    )
    x = dataset.split(split).x
    result.write_predictions(x, out, id=id)
    part = f" for the {split or 'test'} split" if dataset.test else ""
    print(f"wrote {len(x)} predictions{part} to {out}", file=sys.stderr)
