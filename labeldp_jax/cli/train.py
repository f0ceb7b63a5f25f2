"""Train a model with label differential privacy."""

import argparse
import json
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags
from labeldp_jax.options import WITH_FLAGS


def add_arguments(parser: argparse.ArgumentParser, *, is_audit: bool = False) -> None:
    """Declares the flags. Most are the arguments of `fit`."""
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        default="digits",
        metavar="SRC",
        help=f"{flags.SOURCES} (default: digits)",
    )
    add(
        "--test", metavar="SRC", help="public test data (default: a built-in set's own)"
    )
    add("--classes", type=flags.classes, metavar="N|a,b,c", help="the public class set")
    add(
        "--public",
        metavar="SRC",
        help="public features, for a method that protects records",
    )
    add(
        "--votes",
        metavar="FILE.npy",
        help="for pate: your own teachers' counts, a row for each of --data",
    )
    add(
        "--manifest",
        metavar="FILE",
        help="of a randomized table, if it is not beside it",
    )
    add("--test-manifest", metavar="FILE", help="the same for --test")
    flags.add_options(parser, flags.Table)
    if not is_audit:
        add(
            "--update",
            metavar="RUN",
            help="keep its releases, and pay only for new ids",
        )
        add(
            "--exchange",
            metavar="DIR",
            help="the labels are another party's, who answers there",
        )
        flags.add_options(parser, flags.OtherLabels, flags.Weights)
    flags.add_options(parser, *WITH_FLAGS, flags.Ledger, flags.Hosts)
    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        required=not is_audit,
        metavar="DIR",
        help="model and report; safe to share",
    )
    add("--private-dir", metavar="DIR", help="checkpoints (default: DIR.private)")
    add("--json", dest="as_json", action="store_true", help="print the report as JSON")


def _quality_lines(quality: dict[str, Any]) -> list[str]:
    """Returns an indented line for each estimate of a model's quality."""
    from labeldp_jax.metrics import in_words

    return [f"{'':12}{line}" for line in in_words(quality, is_brief=True)]


def _test_scores(report: dict[str, Any]) -> list[str]:
    """Returns the scores on the test rows in words, the most telling first."""
    if report["test_rmse"] is not None:
        errors = ["RMSE {test_rmse:,.5g}", "MAE {test_mae:,.5g}"]
        forms = ["R^2 {test_r2:.4f}"] * (report["test_r2"] is not None) + errors
        return [form.format(**report) for form in forms]
    if "pair" in report:
        form = "accuracy {test_accuracy:.2%}, log loss {test_log_loss:.4f}"
        return [form.format(**report)]
    scores = [
        f"log loss {report['test_log_loss']:.4f}",
        f"accuracy {report['test_accuracy']:.2%} (majority class "
        f"{report['test_majority_baseline']:.2%})",
    ]
    if report["test_auc"] is not None:
        scores.insert(0, f"AUC {report['test_auc']:.4f}")
    # Where one class is most of the rows, accuracy says little.
    if report["test_majority_baseline"] < 0.6:
        scores.insert(0, scores.pop())
    return scores


def _summary(result: "ldp.Result") -> list[str]:
    """Returns the lines that are printed after training."""
    from labeldp_jax.app.run.ledger_file import balance

    report = result.report
    method, choices = report["method"], report["chosen"]
    if "reason" in choices:
        method += " chose {method}: {reason}".format(**choices)
    lines = [f"method:     {method}", f"guarantee:  {result.guarantee}"]
    lines += [
        f"and also:   {ldp.Guarantee(**other)}" for other in report["other_guarantees"]
    ]
    if "teachers" in choices:
        lines.append(
            "teachers:   {teachers}, who gave {answers} answers".format(**choices)
        )
    if choices.get("signal") is False:
        lines.append("signal:     none was found, so it predicts nearly the base rate")
    if importance := choices.get("importance"):
        shares = [f"{name} {share:.0%}" for name, share in importance.items()]
        lines.append(f"rests on:   {', '.join(shares[:5])}")
    tested = report["test_quality"]
    if tested and tested["basis"] == "randomized test":
        lines.append("test:       its labels are randomized, which is corrected for")
        lines += _quality_lines(tested)
    elif tested:
        lines.append(f"test:       {', '.join(_test_scores(report))}")
    if quality := report["quality"]:
        lines.append("quality:    estimated on {rows:,} {basis} rows".format(**quality))
        lines += _quality_lines(quality)
    elif not tested:
        lines.append(f"quality:    not estimated, since {report['unscored']}")
        lines.append(f"{'':12}score it on other rows with evaluate")
    if report["ledger"]:
        lines.append(f"ledger:     {balance(report['ledger'])}")
    return lines


def run(*, data: str, label: str | None, as_json: bool, **options: Any) -> None:
    """Trains a model, and prints its summary or its report."""
    result = ldp.fit(data, label, progress=True, **flags.to_arguments(options))
    if as_json:
        print(json.dumps(result.report, indent=2))
    else:
        flags.show(*_summary(result), f"saved:      {options['out']}")
