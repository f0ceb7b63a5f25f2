"""Command-line flags: their parsers, and the groups that several commands share."""

from __future__ import annotations

import argparse
import csv
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.errors import SettingsError, printable
from labeldp_jax.options import ALLOW_HELP, flag

SOURCES = "a table, a folder of images, an .npz file, digits, fashion_mnist or tfds:NAME[:SPLIT]"


def names(text: str) -> list[str]:
    """Splits at commas. As in a CSV file, double quotes keep a name with one whole."""
    try:
        cells = next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:  # The quotes are then part of a name.
        cells = text.split(",")
    return [name.strip() for name in cells or [""]]


def classes(text: str) -> int | list[int] | list[str]:
    """Reads a count, or a list of numbers or names. Numbers such as 01 keep their spelling."""
    spellings = names(text)
    try:
        numbers = [int(name) for name in spellings]
    except ValueError:
        return spellings
    if len(numbers) == 1:
        return numbers[0]
    return numbers if [*map(str, numbers)] == spellings else spellings


def ends(text: str) -> tuple[float, float]:
    """Reads LOW,HIGH as two floats."""
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError("expected two numbers, as in 0,100") from None
    return low, high


_BY_TYPE: dict[str, dict[str, Any]] = {
    "int": {"type": int},
    "float": {"type": float},
    "str": {},
    "bool": {"action": argparse.BooleanOptionalAction},
    "Sequence[str]": {"type": names, "action": "extend"},
    "Classes": {"type": classes},
    "Sequence[float]": {"type": ends},
    "tuple[str, str]": {"type": names},
}


def add_options(
    parser: argparse.ArgumentParser, *groups: type, without: Collection[str] = ()
) -> None:
    """Declares a group of flags for each dataclass, with a flag for each field that it adds.

    Args:
      groups: Each one's docstring is its title, and a field's annotation picks its parser.
      without: The fields to leave out.
    """
    for options in groups:
        group = parser.add_argument_group(str(options.__doc__).rstrip("."))
        for field in dataclasses.fields(options):
            is_inherited = field.name not in options.__annotations__
            if is_inherited or not field.metadata or field.name in without:
                continue
            by_type = _BY_TYPE[str(field.type).partition(" |")[0]]
            declared = {key: value for key, value in field.metadata.items() if value}
            group.add_argument(
                f"--{field.name.replace('_', '-')}", **by_type | declared
            )


@dataclasses.dataclass
class Table:
    """The roles of a table's columns."""

    label: str | None = flag("COLUMN", "default: label, target, class or y")
    allow_unlabelled: bool = flag(
        None, "take rows with an empty label as unlabelled", action="store_true"
    )
    id: str | None = flag("COLUMN", "names each row")
    group: str | None = flag("COLUMN", "names each row's person, who is then protected")
    max_rows_per_group: int | None = flag("N", "labelled rows of a person (default: 1)")


@dataclasses.dataclass
class OtherLabels:
    """Numbers and preferences."""

    range: Sequence[float] | None = flag("LOW,HIGH", "the public bounds of a number")
    pair: tuple[str, str] | None = flag("A,B", "the label names the preferred column")
    chosen: str | None = flag("COLUMN", "the preferred items, in place of a label")
    rejected: str | None = flag("COLUMN", "and the others")
    loss: str | None = flag("squared|poisson", "for numbers (default: squared)")


@dataclasses.dataclass
class Weights:
    """Public columns that are not features."""

    weight: str | None = flag("COLUMN", "how much each row counts in training")
    exposure: str | None = flag("COLUMN", "for numbers: multiplies the prediction")


@dataclasses.dataclass
class Ledger:
    """Spending across runs."""

    ledger: str | None = flag(
        "FILE", "adds up releases, and refuses to pass its budget"
    )
    budget: float | None = flag("E", "the total epsilon of a new ledger")
    budget_delta: float | None = flag("D", "and its total delta (default: 0)")
    composition: str | None = flag(
        "sum|gaussian",
        "how a new ledger adds up (default: gaussian if its first release is)",
    )


@dataclasses.dataclass
class Hosts:
    """Several hosts."""

    coordinator: str | None = flag(
        "auto|HOST:PORT", "auto under SLURM or on a TPU pod; else host 0's address"
    )
    hosts: int | None = flag("N", "the number of processes")
    host: int | None = flag("I", "this one's number, from 0")


def add_allow(parser: argparse.ArgumentParser) -> None:
    """Declares the flag that overrules refusals."""
    parser.add_argument(
        "--allow", metavar="NAME", help=ALLOW_HELP, **_BY_TYPE["Sequence[str]"]
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    """Declares the flag that prints the result as JSON."""
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="print JSON"
    )


def to_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that are set, with both budget flags as one argument."""
    options = dict(options)
    if (delta := options.pop("budget_delta")) is not None:
        if options["budget"] is None:
            raise SettingsError("--budget-delta goes with --budget.")
        options["budget"] = ldp.accounting.Budget(options["budget"], delta)
    return {name: value for name, value in options.items() if value is not None}


def show(*lines: str) -> None:
    """Prints results. They may hold names from a file, which must not drive the terminal."""
    print(*map(printable, lines), sep="\n")
