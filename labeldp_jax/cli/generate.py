"""Write synthetic text from sensitive records, by Hot PATE."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags
from labeldp_jax.options import flag

if TYPE_CHECKING:
    from labeldp_jax.methods.hot_pate.decoding import Token


@dataclasses.dataclass
class _Prompt:
    """Records and prompt."""

    records: str = flag("FILE", "a text a line, JSON Lines, or a table", required=True)
    encoding: str | None = flag("NAME", "of a text file, such as cp1252")
    column: str | None = flag("COLUMN", "of the texts (default: text)")
    user: str | None = flag("COLUMN", "names each record's user, who is then protected")
    model: str = flag(
        "NAME", "a Llama model: Hugging Face name or folder", required=True
    )
    template: str | None = flag("TEXT", "the public prompt, with {records} in it")
    start: str | None = flag("TEXT", "public text that each response begins with")
    chat: bool | None = flag(None, "use the model's chat template (default)")
    record_tokens: int | None = flag(
        "N", "the most of one teacher's records (default: 48)"
    )


@dataclasses.dataclass
class _Privacy:
    """Privacy."""

    epsilon: float = flag("E", "for all the texts together", required=True)
    delta: float | None = flag("D", "default: 0, which needs many more teachers")
    teachers: int = flag("N", required=True)
    aggregator: str | None = flag(
        "A", "plurality (default), homogeneous or heterogeneous"
    )
    noise: str | None = flag("gaussian|laplace", "default: gaussian, given a delta")
    threshold: float | None = flag("T", "in votes (default: from the noise)")
    on_fail: str | None = flag(
        "public|retry|stop", "default: take the public model's token"
    )
    max_attempts: int | None = flag("N", "default: one a token, or two with retries")
    max_hits: int | None = flag("N", "target charging: pay only for N overrulings")
    noise_seed: int | None = flag("N", "repeatable noise: NOT private")


@dataclasses.dataclass
class _Sharpening:
    """Each teacher's sharpening, which is free."""

    contrast: float | None = flag(
        "W", "favour what its records made likelier (default: 0.5; 0 is off)"
    )
    min_p: float | None = flag(
        "P", "drop tokens under P times its likeliest (default: 0.1; 0 is off)"
    )
    top_p: float | None = flag(
        "P", "keep its likeliest tokens up to mass P (default: 1, which is off)"
    )


@dataclasses.dataclass
class _Output:
    """Output."""

    max_tokens: int = flag("N", "in one text", required=True)
    texts: int | None = flag("N", "default: 1")
    temperature: float | None = flag("X", "default: 1")
    coordinated: bool | None = flag(None, "hot votes (default), or cold")
    seed: int | None = flag("N", "fixes the sampling, but not the noise")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags, which are the arguments of `generate`."""
    flags.add_options(parser, _Prompt, _Privacy, flags.Ledger, _Sharpening, _Output)
    flags.add_allow(parser)
    flags.add_json(parser)


def run(*, records: str, as_json: bool, **options: Any) -> None:
    """Streams the tokens to standard error, and prints the texts."""
    arguments = flags.to_arguments(options)
    unit = "hits" if "max_hits" in arguments else "attempts"

    def show(token: Token) -> None:
        source = "teachers" if token.is_private else "public  "
        print(
            f"{token.left:4} {unit} left  {source}  {token.text[-56:]!r}",
            file=sys.stderr,
            flush=True,
        )

    generation = ldp.generate(records, on_token=show, progress=True, **arguments)
    if as_json:
        print(json.dumps(generation.summary(), indent=2))
    else:
        flags.show(*"\n\n".join(generation.texts).expandtabs().split("\n"))
        share = "{private_tokens} of {tokens} tokens are the teachers'"
        print(share.format(**generation.summary()), file=sys.stderr)
        print(f"guarantee: {generation.guarantee}", file=sys.stderr)
