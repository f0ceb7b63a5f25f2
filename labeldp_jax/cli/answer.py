"""Answer another party's requests with noisy counts or sums of your labels."""

import argparse
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags
from labeldp_jax.options import DECIMAL_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags, which are the arguments of `answer`."""
    add = parser.add_argument
    add("folder", metavar="DIR", help="holds the requests, and gets the answers")
    add("--data", required=True, metavar="SRC", help="a table of ids and labels")
    add("--id", required=True, metavar="COLUMN", help="names each row")
    add("--label", metavar="COLUMN", help="default: label, target, class or y")
    add("--classes", type=flags.classes, metavar="N|a,b,c", help="the public class set")
    add("--range", type=flags.ends, metavar="LOW,HIGH", help="the bounds of a number")
    add("--absent", metavar="LABEL", help="of every id that the table lacks")
    add("--group", metavar="COLUMN", help="names each row's person, who then pays")
    add("--ledger", required=True, metavar="FILE", help="bounds what each id pays")
    add("--budget", type=float, metavar="E", help="the total epsilon of a new ledger")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252")
    add("--decimal", metavar="MARK", help=DECIMAL_HELP)
    add("--noise-seed", type=int, metavar="N", help="repeatable noise: NOT private")
    flags.add_allow(parser)


def run(*, folder: str, data: str, **options: Any) -> None:
    """Answers the requests, and prints which files to send back."""
    answers = ldp.answer(folder, data, **options)
    for one in answers:
        again = ", which repeats an earlier answer" * one.is_repeated
        flags.show(f"send back:  {one.path}{again}", f"guarantee:  {one.guarantee}")
    if answers:
        flags.show(f"ledger:     {answers[-1].balance}")
    else:
        flags.show(f"{folder} holds no request that lacks an answer.")
