"""Compute the privacy cost of PATE's queries from a file of votes."""

import argparse
import json
from pathlib import Path
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.errors import SettingsError, StorageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags."""
    add = parser.add_argument
    add("--votes", required=True, metavar="FILE.npy", help="a row of counts a query")
    add("--delta", required=True, type=float, metavar="D")
    add(
        "--aggregator",
        metavar="A",
        help="gnmax, lnmax, confident, margin or interactive "
        "(default: confident with a threshold, else gnmax)",
    )
    add("--threshold", type=float, metavar="T", help="in votes")
    add("--sigma1", type=float, metavar="S", help="the noise of the threshold check")
    add(
        "--sigma2",
        required=True,
        type=float,
        metavar="S",
        help="the noise of an answer",
    )
    add("--max-answers", type=int, metavar="N", help="the cap, if one was fixed")
    add("--answered", metavar="FILE.npy", help="which queries were answered")
    add("--student", metavar="FILE.npy", help="for interactive: its probabilities")
    add(
        "--plot", type=Path, metavar="FILE.png", help="epsilon against queries; private"
    )
    add("--json", dest="as_json", action="store_true", help="print JSON")

    add = parser.add_argument_group(
        "release an epsilon that may be published"
    ).add_argument
    add(
        "--release-order",
        type=float,
        metavar="A",
        help="the Renyi order; fix it in advance",
    )
    add("--beta", type=float, metavar="B", help="default: 0.4 / order")
    add("--sigma-ss", type=float, metavar="S", help="default: sqrt(2 order)")


def _lines(found: dict[str, Any]) -> list[str]:
    def up(epsilon: float) -> str:
        return ldp.accounting.rounded_up(epsilon)

    lines = [
        "{queries} queries of {teachers} teachers, at most {max_answers} answers, "
        "delta {delta:g}".format(**found),
        f"worst case:      epsilon = {up(found['worst_case_epsilon'])}",
        f"data-dependent:  epsilon = {up(found['data_dependent_epsilon'])}, "
        f"{found['expected_answered']:.1f} answers  (PRIVATE: do not publish)",
    ]
    if "moments_epsilon" in found:
        lines.append(
            f"2017 moments:    epsilon = {up(found['moments_epsilon'])}  (PRIVATE)"
        )
    if released := found.get("released"):
        lines.append(
            f"released:        epsilon = {released['epsilon']:g}, a noisy estimate that may "
            f"be published; it raises the worst case to {up(released['worst_case_epsilon'])}"
        )
    return [
        *lines,
        "These cover one row, in the answers alone: not groups, nor labels held out.",
    ]


def _check_plot(plot: Path, inputs: list[str | None]) -> None:
    from labeldp_jax import storage

    if plot.suffix.lower() != ".png":
        raise StorageError(f"The plot is a PNG image; name it {plot.stem}.png.")
    storage.check_replaceable(plot, inputs, lambda p: storage.is_figure(p, "account"))


def run(
    *,
    votes: str,
    delta: float,
    max_answers: int | None,
    answered: str | None,
    student: str | None,
    plot: Path | None,
    as_json: bool,
    release_order: float | None,
    beta: float | None,
    sigma_ss: float | None,
    **rule: Any,
) -> None:
    """Reads, prices and prints."""
    if release_order is None and (beta, sigma_ss) != (None, None):
        raise SettingsError("--beta and --sigma-ss go with --release-order.")
    if plot is not None:
        _check_plot(plot, [votes, answered, student])
    counts = ldp.data.read_votes(votes)
    analysis = ldp.account(
        counts,
        ldp.mechanisms.build_aggregator(**rule, teachers=int(counts[0].sum())),
        delta=delta,
        max_answers=max_answers,
        answered=answered and ldp.data.read_array(answered),
        student=student and ldp.data.read_array(student),
    )
    found = analysis.summary()
    if plot is not None:
        analysis.save_plot(plot)
    if release_order is not None:
        options = {"order": release_order, "beta": beta, "sigma_ss": sigma_ss}
        found["released"] = analysis.release(ldp.secret_key(), **options)._asdict()  # type: ignore[arg-type]
    print(json.dumps(found, indent=2) if as_json else "\n".join(_lines(found)))
