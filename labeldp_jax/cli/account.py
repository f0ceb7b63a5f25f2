"""Compute the privacy cost of PATE's queries from a file of votes."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags
from labeldp_jax.errors import SettingsError, StorageError
from labeldp_jax.options import flag


@dataclasses.dataclass
class _Queries:
    """The queries and their aggregator."""

    votes: str = flag("FILE.npy", "a row of counts a query", required=True)
    delta: float = flag("D", required=True)
    aggregator: str | None = flag(
        "A",
        "gnmax, lnmax, confident, margin or interactive "
        "(default: confident with a threshold, else gnmax)",
    )
    threshold: float | None = flag("T", "in votes")
    sigma1: float | None = flag("S", "the noise of the threshold check")
    sigma2: float = flag("S", "the noise of an answer", required=True)
    max_answers: int | None = flag("N", "the cap, if one was fixed")
    answered: str | None = flag("FILE.npy", "which queries were answered")
    student: str | None = flag("FILE.npy", "for interactive: its probabilities")
    plot: str | None = flag("FILE.png", "epsilon against queries; private")


@dataclasses.dataclass
class _Release:
    """Release an epsilon that may be published."""

    release_order: float | None = flag("A", "the Renyi order; fix it in advance")
    beta: float | None = flag("B", "default: 0.4 / order")
    sigma_ss: float | None = flag("S", "default: sqrt(2 order)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags."""
    flags.add_options(parser, _Queries, _Release)
    flags.add_json(parser)


def _lines(summary: dict[str, Any]) -> list[str]:
    """Returns an analysis's summary in words."""
    rounded = ldp.accounting.rounded_up
    lines = [
        "{queries} queries of {teachers} teachers, at most {max_answers} answers, "
        "delta {delta:g}".format(**summary),
        f"worst case:      epsilon = {rounded(summary['worst_case_epsilon'])}",
        f"data-dependent:  epsilon = {rounded(summary['data_dependent_epsilon'])}, "
        f"{summary['expected_answered']:.1f} answers  (PRIVATE: do not publish)",
    ]
    if "moments_epsilon" in summary:
        lines.append(
            f"2017 moments:    epsilon = {rounded(summary['moments_epsilon'])}  (PRIVATE)"
        )
    if released := summary.get("released"):
        lines.append(
            f"released:        epsilon = {released['epsilon']:g}, a noisy estimate that may "
            f"be published; it raises the worst case to {rounded(released['worst_case_epsilon'])}"
        )
    return [
        *lines,
        "These cover one row, in the answers alone: not groups, nor labels held out.",
    ]


def _check_plot(plot: Path, inputs: list[str | None]) -> None:
    """Raises unless `plot` names a PNG file that this command may write."""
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
    plot: str | None,
    as_json: bool,
    release_order: float | None,
    beta: float | None,
    sigma_ss: float | None,
    **aggregator: Any,
) -> None:
    """Prints the epsilon of the queries in a file of votes."""
    if release_order is None and (beta, sigma_ss) != (None, None):
        raise SettingsError("--beta and --sigma-ss go with --release-order.")
    if plot is not None:
        _check_plot(Path(plot), [votes, answered, student])
    counts = ldp.data.read_votes(votes)
    analysis = ldp.account(
        counts,
        ldp.mechanisms.build_aggregator(**aggregator, teachers=int(counts[0].sum())),
        delta=delta,
        max_answers=max_answers,
        answered=answered and ldp.data.read_array(answered),
        student=student and ldp.data.read_array(student),
    )
    summary = analysis.summary()
    if plot is not None:
        analysis.save_plot(Path(plot))
    if release_order is not None:
        released = analysis.release(
            ldp.secret_key(), order=release_order, beta=beta, sigma_ss=sigma_ss
        )
        summary["released"] = released._asdict()
    print(json.dumps(summary, indent=2) if as_json else "\n".join(_lines(summary)))
