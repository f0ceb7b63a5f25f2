"""Show what a ledger has spent, on what, and what is left."""

import argparse
import json
from pathlib import Path

from labeldp_jax.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags."""
    parser.add_argument("path", type=Path, metavar="FILE", help="the ledger")
    flags.add_json(parser)


def run(*, path: Path, as_json: bool) -> None:
    """Prints the totals, and a line for each release."""
    from labeldp_jax.accounting import rounded_up
    from labeldp_jax.app.run.ledger_file import LedgerFile, balance

    summary = LedgerFile(path.resolve(), None).summary()
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    left = "left:   epsilon {left:.6g}".format(**summary)
    if summary["left_for_new_ids"] > summary["left"]:
        left += ", and {left_for_new_ids:.6g} for ids that are new".format(**summary)
    flags.show(f"spent:  {balance(summary)}", left)
    for release in summary["releases"]:
        cost = f"epsilon {rounded_up(release['epsilon'])}"
        cost += f", delta {rounded_up(release['delta'])}" * bool(release["delta"])
        payers = "everyone" if release["ids"] is None else f"{release['ids']:,} ids"
        what = " of ".join(filter(None, [release["command"], release["label"]]))
        flags.show(f"{release['date'][:10]}  {what}: {cost}, for {payers}")
