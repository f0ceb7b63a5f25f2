"""Train a classifier with label differential privacy."""

import argparse
import json
from typing import Any

import labeldp_jax as ldp
from labeldp_jax.cli import flags


def add_arguments(parser: argparse.ArgumentParser, *, is_audit: bool = False) -> None:
    """Declares the flags. Most are the arguments of `fit`."""
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        default="digits",
        metavar="SRC",
        help=f"{flags.SOURCES} (default: digits)",
    )
    add("--test", metavar="SRC", help="public test data (default: the source's own)")
    add("--classes", type=flags.classes, metavar="N|a,b,c", help="the public class set")

    add(
        "--public",
        metavar="SRC",
        help="public features, for a method that protects records",
    )

    add("--image-size", type=int, metavar="PIXELS", help="for a folder of images")

    add = flags.add_table(parser)
    add(
        "--ignore",
        type=flags.names,
        action="extend",
        default=[],
        metavar="A,B",
        help="not features",
    )
    add(
        "--categorical",
        type=flags.names,
        action="extend",
        default=[],
        metavar="A,B",
        help="codes, not numbers",
    )
    add(
        "--manifest",
        metavar="FILE",
        help="of a randomized table, if it is not beside it",
    )

    add = parser.add_argument_group("privacy").add_argument
    add("--epsilon", type=float, metavar="E", help="the most to spend")
    add("--delta", type=float, metavar="D", help="default: 0, pure DP")
    add(
        "--method",
        metavar="M",
        help="auto (default), alibi, rr, subset, lp-mst, cluster-prior, cluster-counts, "
        "label-sums, pate, pate-fm, dp-sgd, pd-sgd or none",
    )
    add(
        "--mechanism",
        metavar="M",
        help="for alibi: laplace (default), gaussian, rr or subset",
    )
    add("--stages", type=int, metavar="N", help="for lp-mst (default: 2)")
    add("--noise-seed", type=int, metavar="N", help="repeatable noise: NOT private")

    add = parser.add_argument_group("training (defaults follow the data)").add_argument
    add("--model", metavar="M", help="linear, mlp, cnn, resnet18 or wrn-DEPTH-WIDTH")
    add(
        "--encoder",
        metavar="E",
        help="patches, kernel, whiten, standardize, scattering, bytes or none",
    )
    add("--effort", metavar="normal|high", help="high buys accuracy with time")
    add(
        "--post-processing",
        metavar="P",
        help="posterior, debiased, uniform-prior, softmax, min-max, projection or argmax",
    )
    add("--optimizer", metavar="adamw|sgd", help="default: adamw")
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N")
    add("--learning-rate", type=float, metavar="X")
    add("--weight-decay", type=float, metavar="X")
    add("--ema-decay", type=float, metavar="X")
    add("--flip", action=argparse.BooleanOptionalAction, help="mirror images at random")
    add("--crop", type=int, metavar="PIXELS", help="shift images at random")
    add(
        "--bfloat16",
        action=argparse.BooleanOptionalAction,
        help="default: for convolutions on an accelerator",
    )
    add("--mixup", type=float, metavar="ALPHA")
    add("--validation-fraction", type=float, metavar="X", help="share of rows held out")
    add(
        "--patience",
        type=int,
        metavar="N",
        help="stop after N epochs without a new best",
    )
    add("--seed", type=int, default=0, metavar="N", help="fixes all but the noise")

    add = parser.add_argument_group(
        "pate and pate-fm (defaults follow the budget)"
    ).add_argument
    add("--teachers", type=int, metavar="N")
    add(
        "--aggregator",
        metavar="A",
        help="gnmax, lnmax, confident, margin or interactive",
    )
    add("--threshold", type=float, metavar="T", help="in votes; for pd-sgd, in batches")
    add("--sigma1", type=float, metavar="S", help="the noise of the threshold check")
    add("--sigma2", type=float, metavar="S", help="the noise of an answer")
    add("--max-queries", type=int, metavar="N")
    add("--max-answers", type=int, metavar="N")
    add("--rounds", type=int, metavar="N", help="for interactive (default: 2)")
    add("--teacher-model", metavar="M", help="--model names the student")
    add(
        "--teacher-epsilon",
        type=float,
        metavar="E",
        help="for pate: train teachers by DP-SGD",
    )
    add("--teacher-epochs", type=int, metavar="N")
    add(
        "--votes",
        metavar="FILE.npy",
        help="counts from your own teachers, a row for each of --data",
    )
    add(
        "--preset",
        metavar="P",
        help="for pate-fm: small (default), cifar10 or cifar100",
    )
    add("--teacher-steps", type=int, metavar="N", help="for pate-fm")
    add("--steps", type=int, metavar="N", help="for pate-fm: the student's")
    add("--unlabelled-ratio", type=int, metavar="N", help="for pate-fm")

    add = parser.add_argument_group("dp-sgd").add_argument
    add("--protect", metavar="record|label", help="default: record")
    add("--clip-norm", type=float, metavar="X")
    add("--noise-multiplier", type=float, metavar="X", help="default: from --epsilon")
    add("--microbatch-size", type=int, metavar="N")

    add = parser.add_argument_group("pd-sgd (tuned unless given)").add_argument
    add("--sigma", type=float, metavar="X", help="the noise on a gradient")
    add("--gamma", type=float, metavar="X", help="the tolerance of the test")
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="the accuracy that tuning may give up",
    )
    add(
        "--rejection",
        type=float,
        metavar="X",
        help="the share of steps that it should reject",
    )

    flags.add_ledger(parser)
    flags.add_hosts(parser)
    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        required=not is_audit,
        metavar="DIR",
        help="model and report; safe to share",
    )
    add("--private-dir", metavar="DIR", help="checkpoints (default: DIR.private)")
    add("--json", dest="as_json", action="store_true", help="print the report as JSON")


def _summary(result: "ldp.Result") -> list[str]:
    report = result.report
    method = report["method"]
    if "reason" in report["chosen"]:
        method += " chose {method}: {reason}".format(**report["chosen"])
    lines = [f"method:     {method}", f"guarantee:  {result.guarantee}"]
    lines += [
        f"and also:   {ldp.Guarantee(**other)}" for other in report["other_guarantees"]
    ]
    if "teachers" in report["chosen"]:
        lines.append(
            "teachers:   {teachers}, who gave {answers} answers".format(
                **report["chosen"]
            )
        )
    if report["test_accuracy"] is not None:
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
        lines.append(f"test:       {', '.join(scores)}")
    elif report["validation"] and report["validation"]["accuracy"] is not None:
        lines.append(
            "held out:   accuracy about {accuracy:.1%} (95% interval {low:.1%} to "
            "{high:.1%}, {rows} rows)".format(**report["validation"])
        )
    return lines


def run(*, data: str, label: str | None, as_json: bool, **options: Any) -> None:
    """Fits and prints."""
    result = ldp.fit(data, label, progress=True, **flags.given(options))
    if as_json:
        print(json.dumps(result.report, indent=2))
    else:
        print(*_summary(result), f"saved:      {options['out']}", sep="\n")
