"""Parses the command line, runs the command, and reports errors."""

import argparse
import contextlib
import gc
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import labeldp_jax as ldp
from labeldp_jax._version import __version__
from labeldp_jax.cli import (
    account,
    answer,
    audit,
    evaluate,
    generate,
    ledger,
    predict,
    randomize,
    train,
)
from labeldp_jax.errors import LabelDPError, WaitingError, printable


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working when a later version adds a flag.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        if message.endswith("expected one argument"):
            message += "; write one that begins with a dash as --flag=VALUE"
        self.exit(2, f"labeldp: error: {message}. See '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="labeldp", description="Train models on secret labels.")
    parser.add_argument("--version", action="version", version=f"labeldp {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = (
        train,
        predict,
        evaluate,
        randomize,
        answer,
        ledger,
        account,
        audit,
        generate,
    )
    for command in modules:
        name = command.__name__.rpartition(".")[2]
        summary = str(command.__doc__)
        subparser = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _with_ranges_joined(words: Sequence[str]) -> list[str]:
    """Writes --range -5,5 as --range=-5,5, which argparse would else take for two flags."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--range"] and "," in word:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"labeldp: warning: {printable(str(message))}", file=sys.stderr)


def _set_up(arguments: dict[str, Any]) -> contextlib.AbstractContextManager[object]:
    """Sets the process up, and silences the results of all hosts but the first."""
    if arguments["run"] is predict.run and importlib.util.find_spec("jax") is None:
        return contextlib.nullcontext()
    from labeldp_jax.runtime import hosts

    ldp.setup()
    host_flags = [
        arguments.pop(name, None) for name in ("coordinator", "hosts", "host")
    ]
    if host_flags == [None] * 3:
        return contextlib.nullcontext()
    hosts.join(host_flags[0] or "", *host_flags[1:])
    # The collectives' library greets on standard output, which must hold results alone.
    results = os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace")
    os.dup2(2, 1)
    return contextlib.redirect_stdout(results if hosts.is_leader() else io.StringIO())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command.

    Returns:
      0; or 1 for a failed audit, 2 for bad input, 3 while it waits for an answer, and 130 if it
      was interrupted.
    """
    words = _with_ranges_joined(sys.argv[1:] if argv is None else argv)
    arguments = vars(_parser().parse_args(words))
    # Only `generate`, and `evaluate` without a folder, keep no noise to resume from.
    resumes = arguments["run"] is not generate.run and (
        arguments["run"] is not evaluate.run
        or any(map(arguments.get, ("out", "private_dir")))
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show must not fail a finished release.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            with _set_up(arguments):
                status = arguments.pop("run")(**arguments)
    except WaitingError as error:
        print(f"labeldp: waiting: {printable(str(error))}", file=sys.stderr)
        return 3
    except LabelDPError as error:
        print(f"labeldp: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        advice = (
            "run the same command to go on"
            if resumes
            else "a new run spends epsilon again"
        )
        print(f"labeldp: interrupted; {advice}.", file=sys.stderr)
        return 130
    return status or 0


def command() -> int:
    """Runs `main` in a process of its own, whose garbage collector it may tune.

    The libraries make a million lasting objects as they load. By default those are walked
    again and again, and once more at the end, which adds a tenth to a short run.
    """
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    return status
