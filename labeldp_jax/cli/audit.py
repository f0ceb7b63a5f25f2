"""Attack a method, to check its claim. All that an audit finds is private."""

import argparse
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags, train
from labeldp_jax.errors import SettingsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares both audits, which take the flags of `train`."""
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="KIND")

    def kind(name: str, summary: str) -> Callable[..., argparse.Action]:
        subparser = kinds.add_parser(
            name, help=summary, description=f"{summary} {parser.description}"
        )
        add = subparser.add_argument_group("audit").add_argument
        add(
            "--train",
            dest="function",
            metavar="MODULE:FUNCTION",
            help="your own training, in place of a method",
        )
        train.add_arguments(subparser, is_audit=True)
        return add

    add = kind(
        "canaries", "Bound epsilon from below; exit with 1 if that passes the claim."
    )
    add("--count", type=int, metavar="N", help="of canaries (default: up to 1,000)")
    add("--confidence", type=float, metavar="X", help="default: 0.95")
    add = kind("membership", "Tell the training rows from others.")
    add(
        "--references", type=int, metavar="N", help="models to learn from (default: 16)"
    )
    add(
        "--rows",
        type=int,
        metavar="N",
        help="to use; a model gets half (default: up to 10,000)",
    )
    add("--canaries", type=int, metavar="N", help="attack only N mislabelled rows")


def _imported(name: str) -> Callable[..., object]:
    """Returns the function that MODULE:FUNCTION names."""
    module, _, function = name.partition(":")
    sys.path.append("")  # The current folder.
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"Cannot find {name} ({error}). Give it as MODULE:FUNCTION."
        ) from error
    finally:
        sys.path.remove("")


def run(
    *,
    kind: str,
    data: str,
    label: str | None,
    function: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Runs an audit and prints it. Returns 1 if it refutes the claimed epsilon, else 0."""
    from labeldp_jax.audit.subject import PRIVATE

    options = flags.to_arguments(options)
    audit = getattr(ldp.audit, kind)(
        data, label, train=function and _imported(function), progress=True, **options
    )
    print(
        json.dumps(audit.summary() | {"private": PRIVATE}, indent=2)
        if as_json
        else f"{audit}\nPRIVATE: {PRIVATE}"
    )
    return int(getattr(audit, "violated", False))
