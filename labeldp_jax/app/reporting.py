"""Builds `report.json`, all of which is published."""

import dataclasses
import importlib.metadata
import math
import platform
import time
from typing import Any

import numpy as np

from labeldp_jax import accounting, labels, metrics, storage
from labeldp_jax._version import __version__
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.plans.base import Outcome, Plan
from labeldp_jax.app.run import history, ledger_file, statement
from labeldp_jax.app.settings import Settings
from labeldp_jax.runtime import devices


def versions() -> dict[str, str]:
    """Returns the versions of the packages that affect the noise or the model."""
    found = {"labeldp_jax": __version__, "python": platform.python_version()}
    for name in ("jax", "flax", "optax", "numpy", "dp-accounting"):
        found[name] = importlib.metadata.version(name)
    return found | {"backend": devices.platform()}


def test_scores(given: Inputs, logits: np.ndarray) -> dict[str, Any]:
    """Returns the report's fields on the test rows, corrected if their labels are noisy."""
    assert given.test is not None
    y, space = given.test[1], given.space
    if given.test_manifest is None:
        scores = space.score(logits, y)
        quality = space.quality(metrics.Exact(y), logits, "public test", math.inf)
    else:
        scores, quality = space.score_release(logits, y, "randomized test")
        quality["guarantee"] = dataclasses.asdict(given.test_manifest.guarantee)
    return {**dict.fromkeys(labels.SCORES), **scores, "test_quality": quality}


def concerns(
    guarantee: accounting.Guarantee, settings: Settings, given: Inputs
) -> list[str]:
    """Returns the warnings, from public facts, that the guarantee means less than it seems to."""
    if guarantee.delta is None:
        return []
    delta, rows = max(guarantee.delta, settings.delta or 0), len(given.x)
    if delta < 1 / rows:
        return []
    return [
        f"delta {delta:g} is at least 1/rows ({1 / rows:.3g}), which allows some labels to be "
        "published outright. Use a much smaller one."
    ]


def build(
    settings: Settings,
    given: Inputs,
    plan: Plan,
    outcome: Outcome,
    guarantee: accounting.Guarantee,
    ledger: dict[str, Any] | None,
    start: float,
) -> dict[str, Any]:
    """Scores any test data, and describes the run that began at the clock's `start`."""
    scores = dict.fromkeys([*labels.SCORES, "test_quality"])
    if given.test is not None:
        logits = outcome.predictor.logits(
            given.test[0], given.test_sparse_x, cache=storage.cached
        )
        scores = test_scores(given, logits)
    seconds = round(time.perf_counter() - start, 2)
    secrecy = {"secret_noise": guarantee.secret_noise}
    return {
        **storage.header("report"),
        "date": history.today(),
        "data": given.origin.name,
        "label": given.origin.label,
        "method": settings.method,
        "guarantee": dataclasses.asdict(guarantee),
        "other_guarantees": [
            dataclasses.asdict(other) | secrecy for other in plan.other_guarantees
        ],
        "ledger": ledger,
        **scores,
        # A private record can take any time to read or to train on.
        "seconds": None if given.hides_features else seconds,
        "rows": given.info(settings.max_rows_per_group).rows,
        **given.space.describe(),
        "columns": given.schema and {f.name: f.kind for f in given.schema.fields},
        "pretrained": given.embedder and given.embedder.describe(),
        "columns_read": given.schema and dict(given.schema.readings),
        "settings": settings.describe(),
        "versions": versions(),
        "validation": outcome.validation,
        "quality": outcome.quality,
        "chosen": outcome.chosen,
        "history": outcome.history or [],
    }


def _unprotected(report: dict[str, Any], guarantee: accounting.Guarantee) -> list[str]:
    gaps = []
    if guarantee.protects in ("label", "user-labels"):
        columns = statement.listed(list(report.get("columns") or ()))
        named = f" These columns were used: {columns}." if columns else ""
        gaps.append(
            "The features. The model may reveal any of them, and can hold some as they "
            f"are, such as the names of categories.{named}"
        )
    if report.get("pair"):
        gaps.append(statement.PAIRS)
    if pretrained := report.get("pretrained"):
        name = statement.listed([pretrained["name"] or "a function of the trainer's"])
        gaps.append(
            f"Whatever the encoder ({name}) was trained on or depends on. Nothing has checked "
            "that it was made without these secrets."
        )
    if released := (report.get("test_quality") or {}).get("guarantee"):
        gaps.append(
            "The test labels, beyond the guarantee of their own release: "
            f"{accounting.Guarantee(**released)}. If a label is in two releases, their "
            "epsilons add up."
        )
    elif any(report.get(name) is not None for name in labels.SCORES):
        gaps.append("The test rows and their labels, which were declared public.")
    return gaps


def _facts(report: dict[str, Any]) -> dict[str, str | None]:
    """Returns what identifies the run. The reports of earlier versions lack some of it."""
    chosen = report.get("chosen", {})
    methods = dict.fromkeys(filter(None, [report.get("method"), chosen.get("method")]))
    method = ", which chose ".join(statement.listed([name]) for name in methods)
    if "guarantee_from" in chosen:
        method += f", on labels randomized by {statement.listed([chosen['mechanism']['name']])}"
    secret = statement.secret(report["label"]) if "label" in report else None
    if columns := (report.get("pair") or {}).get("columns"):
        secret = f"which of the items in {statement.listed(columns)} was preferred"
    model = (
        [*chosen["weights"]]
        if "weights" in chosen
        else [chosen.get("model", {}).get("kind")]
    )
    encoder = (report.get("pretrained") or {}).get("name") or chosen.get("encoder")
    on_encoder = f", on the encoder {statement.listed([encoder])}" if encoder else ""
    return {
        "Date": report.get("date"),
        "Data": statement.source(report["data"]) if "data" in report else None,
        "Secret": secret,
        "Method": method,
        "Model": model[0]
        and statement.listed(model) + on_encoder * (encoder != "none"),
    }


def statement_of(report: dict[str, Any], guarantee: accounting.Guarantee) -> str:
    """Returns the privacy statement of the run that `report` describes."""
    chosen = report.get("chosen", {})
    is_on_release = "guarantee_from" in chosen
    trusted = (
        "Whoever trained the model or held its data saw the true labels, and whoever can "
        "read its private folder can learn of them. Whoever receives the model need not be "
        "trusted with them."
    )
    subject = "a trained model with its report and its plot, and all that anyone computes from them"
    if is_on_release:
        trusted = statement.ON_A_RELEASE
    elif chosen.get("votes_given"):
        subject += (
            ". It was trained on the votes of teachers that were trained elsewhere, so the "
            "protected rows are the teachers' training rows"
        )
        trusted = (
            "Whoever trained the teachers saw the true labels, and had to give each row to "
            "one teacher alone. That was not checked, and the guarantee rests on it. Whoever "
            "trained this model saw the exact votes."
        )
    others = (accounting.Guarantee(**g) for g in report.get("other_guarantees", ()))
    return statement.page(
        f"{subject}. It does not cover the run's private folder, which must not be shared",
        guarantee,
        facts=_facts(report),
        allowed=report.get("allowed", ()),
        warnings=report.get("warnings", ()),
        trusted=trusted,
        unprotected=_unprotected(report, guarantee),
        balance=report.get("ledger") and ledger_file.balance(report["ledger"]),
        is_free=is_on_release,
        others=[*others],
    )
