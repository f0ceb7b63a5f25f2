"""Flags that several commands share."""

import argparse
import csv
import dataclasses
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.errors import SettingsError, printable
from labeldp_jax.options import ALLOW_HELP

SOURCES = (
    "a table, a folder of images, an .npz file, digits, fashion_mnist or tfds:NAME"
)


def names(text: str) -> list[str]:
    """Splits at commas. As in a CSV file, double quotes keep a name with one whole."""
    try:
        cells = next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:  # The quotes are then part of a name.
        cells = text.split(",")
    return [name.strip() for name in cells or [""]]


def classes(text: str) -> int | list[int] | list[str]:
    """Reads a count, or a list of numbers or names. Numbers such as 01 keep their spelling."""
    given = names(text)
    try:
        numbers = [int(name) for name in given]
    except ValueError:
        return given
    if len(numbers) == 1:
        return numbers[0]
    return numbers if [*map(str, numbers)] == given else given


def ends(text: str) -> tuple[float, float]:
    """Reads a range."""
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
}


def add_options(parser: argparse.ArgumentParser, options: type) -> None:
    """Declares a flag for each setting that this class of `labeldp_jax.options` adds."""
    group = parser.add_argument_group(str(options.__doc__).rstrip("."))
    for field in dataclasses.fields(options):
        if field.metadata and field.name in options.__annotations__:
            described = {name: value for name, value in field.metadata.items() if value}
            how = _BY_TYPE[str(field.type).partition(" |")[0]]
            group.add_argument(f"--{field.name.replace('_', '-')}", **described, **how)


def add_table(parser: argparse.ArgumentParser, *, has_id: bool = True) -> Any:
    """Declares the columns that have a role, and returns the group's `add_argument`."""
    add = parser.add_argument_group("tables").add_argument
    add("--label", metavar="COLUMN", help="default: label, target, class or y")
    add(
        "--allow-unlabelled",
        action="store_true",
        help="take rows with an empty label as unlabelled",
    )
    if has_id:
        add("--id", metavar="COLUMN", help="names each row")
    add(
        "--group",
        metavar="COLUMN",
        help="names each row's person, who is then protected",
    )
    add(
        "--max-rows-per-group",
        type=int,
        metavar="N",
        help="labelled rows of a person (default: 1)",
    )
    return add


def add_other_labels(parser: argparse.ArgumentParser) -> Any:
    """Declares the labels that are not classes, and returns the group's `add_argument`."""
    add = parser.add_argument_group("numbers and preferences").add_argument
    add("--range", type=ends, metavar="LOW,HIGH", help="the public bounds of a number")
    add(
        "--pair", type=names, metavar="A,B", help="the label names the preferred column"
    )
    add("--chosen", metavar="COLUMN", help="the preferred items, in place of a label")
    add("--rejected", metavar="COLUMN", help="and the others")
    return add


def add_ledger(parser: argparse.ArgumentParser) -> None:
    """Declares the ledger and its budget."""
    add = parser.add_argument_group("spending across runs").add_argument
    add(
        "--ledger",
        metavar="FILE",
        help="adds up releases, and refuses to pass its budget",
    )
    add("--budget", type=float, metavar="E", help="the total epsilon of a new ledger")
    add(
        "--budget-delta",
        type=float,
        metavar="D",
        help="and its total delta (default: 0)",
    )
    add(
        "--composition",
        metavar="sum|gaussian",
        help="how a new ledger adds up (default: gaussian if its first release is)",
    )


def add_allow(parser: argparse.ArgumentParser) -> None:
    """Declares the flag that overrules refusals."""
    parser.add_argument(
        "--allow", metavar="NAME", help=ALLOW_HELP, **_BY_TYPE["Sequence[str]"]
    )


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """Declares the flags that `main` joins other hosts by."""
    add = parser.add_argument_group("several hosts").add_argument
    add(
        "--coordinator",
        metavar="auto|HOST:PORT",
        help="auto under SLURM or on a TPU pod; else host 0's address",
    )
    add("--hosts", type=int, metavar="N", help="the number of processes")
    add("--host", type=int, metavar="I", help="this one's number, from 0")


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that were given, with both budget flags as one argument."""
    options = dict(options)
    if (delta := options.pop("budget_delta")) is not None:
        if options["budget"] is None:
            raise SettingsError("--budget-delta goes with --budget.")
        options["budget"] = ldp.accounting.Budget(options["budget"], delta)
    return {name: value for name, value in options.items() if value is not None}


def show(*lines: str) -> None:
    """Prints results. They may hold names from a file, which must not drive the terminal."""
    print(*map(printable, lines), sep="\n")
