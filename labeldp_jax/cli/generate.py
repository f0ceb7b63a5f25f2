"""Write synthetic text from sensitive records, by Hot PATE."""

import argparse
import json
import sys
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags, which are the arguments of `generate`."""
    add = parser.add_argument_group("records and prompt").add_argument
    add(
        "--records",
        required=True,
        metavar="FILE",
        help="a text a line, JSON Lines, or a table",
    )
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252")
    add("--column", metavar="COLUMN", help="of the texts (default: text)")
    add(
        "--user",
        metavar="COLUMN",
        help="names each record's user, who is then protected",
    )
    add(
        "--model",
        required=True,
        metavar="NAME",
        help="a Llama model: Hugging Face name or folder",
    )
    add("--template", metavar="TEXT", help="the public prompt, with {records} in it")
    add("--start", metavar="TEXT", help="public text that each response begins with")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the model's chat template (default)",
    )
    add(
        "--record-tokens",
        type=int,
        metavar="N",
        help="the most of one teacher's records (default: 48)",
    )

    add = parser.add_argument_group("privacy").add_argument
    add(
        "--epsilon",
        required=True,
        type=float,
        metavar="E",
        help="for all the texts together",
    )
    add(
        "--delta",
        type=float,
        metavar="D",
        help="default: 0, which needs many more teachers",
    )
    add("--teachers", required=True, type=int, metavar="N")
    add(
        "--aggregator",
        metavar="A",
        help="plurality (default), homogeneous or heterogeneous",
    )
    add("--noise", metavar="gaussian|laplace", help="default: gaussian, given a delta")
    add(
        "--threshold",
        type=float,
        metavar="T",
        help="in votes (default: from the noise)",
    )
    add(
        "--on-fail",
        metavar="public|retry|stop",
        help="default: take the public model's token",
    )
    add(
        "--max-attempts",
        type=int,
        metavar="N",
        help="default: one a token, or two with retries",
    )
    add(
        "--max-hits",
        type=int,
        metavar="N",
        help="target charging: pay only for N overrulings",
    )
    add("--noise-seed", type=int, metavar="N", help="repeatable noise: NOT private")
    flags.add_ledger(parser)
    flags.add_allow(parser)

    add = parser.add_argument_group(
        "each teacher's sharpening, which is free"
    ).add_argument
    add(
        "--contrast",
        type=float,
        metavar="W",
        help="favour what its records made likelier (default: 0.5; 0 is off)",
    )
    add(
        "--min-p",
        type=float,
        metavar="P",
        help="drop tokens under P times its likeliest (default: 0.1; 0 is off)",
    )
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="keep its likeliest tokens up to mass P (default: 1, which is off)",
    )

    add = parser.add_argument_group("output").add_argument
    add("--max-tokens", required=True, type=int, metavar="N", help="in one text")
    add("--texts", type=int, metavar="N", help="default: 1")
    add("--temperature", type=float, metavar="X", help="default: 1")
    add(
        "--coordinated",
        action=argparse.BooleanOptionalAction,
        help="hot votes (default), or cold",
    )
    add("--seed", type=int, metavar="N", help="fixes the sampling, but not the noise")
    add("--json", dest="as_json", action="store_true", help="print JSON")


def run(*, records: str, as_json: bool, **options: Any) -> None:
    """Streams the tokens to standard error, and prints the texts."""
    given = flags.given(options)
    unit = "hits" if "max_hits" in given else "attempts"

    def show(token: Any) -> None:
        source = "teachers" if token.is_private else "public  "
        print(
            f"{token.left:4} {unit} left  {source}  {token.text[-56:]!r}",
            file=sys.stderr,
            flush=True,
        )

    found = ldp.generate(records, on_token=show, progress=True, **given)
    if as_json:
        print(json.dumps(found.summary(), indent=2))
    else:
        flags.show(*"\n\n".join(found.texts).expandtabs().split("\n"))
        print(
            "{private_tokens} of {tokens} tokens are the teachers'".format(
                **found.summary()
            ),
            file=sys.stderr,
        )
        print(f"guarantee: {found.guarantee}", file=sys.stderr)
