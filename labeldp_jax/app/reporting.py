"""A run's report and its privacy statement, all of which is published."""

import dataclasses
import importlib.metadata
import math
import platform
import time

import numpy as np

from labeldp_jax import accounting, labels, metrics, storage
from labeldp_jax._version import __version__
from labeldp_jax.app.exchange import asking
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.plans.base import Outcome, Plan
from labeldp_jax.app.run import history, ledger_file, people, statement
from labeldp_jax.app.settings import Settings
from labeldp_jax.base import Json
from labeldp_jax.runtime import devices


def versions() -> dict[str, str]:
    """Returns the versions of the packages that affect the noise or the model."""
    packages = {"labeldp_jax": __version__, "python": platform.python_version()}
    for name in ("jax", "flax", "optax", "numpy", "dp-accounting"):
        packages[name] = importlib.metadata.version(name)
    return packages | {"backend": devices.platform()}


def test_scores(inputs: Inputs, logits: np.ndarray) -> Json:
    """Returns the report's fields on the test rows, corrected if their labels are noisy."""
    test, space = inputs.test, inputs.space
    assert test is not None
    y = test.y
    if inputs.exposure is not None and test.exposures is not None:
        logits = logits + inputs.exposure.offsets(test.exposures)[:, None]
    if test.manifest is None:
        scores = space.score(logits, y)
        quality = space.quality(metrics.Exact(y), logits, "public test", math.inf)
    else:
        persons = people.at_the_cap(len(y), test.manifest.max_rows_per_group)
        scores, quality = space.score_release(logits, y, "randomized test", persons)
        quality["guarantee"] = dataclasses.asdict(test.manifest.guarantee)
    return {**dict.fromkeys(labels.SCORES), **scores, "test_quality": quality}


def concerns(
    guarantee: accounting.Guarantee, settings: Settings, inputs: Inputs
) -> list[str]:
    """Returns the warnings, from public facts, that the guarantee means less than it seems to."""
    if guarantee.delta is None:
        return []
    delta, rows = max(guarantee.delta, settings.delta or 0), len(inputs.x)
    if delta < 1 / rows:
        return []
    return [
        f"delta {delta:g} is at least 1/rows ({1 / rows:.3g}), which allows some labels to be "
        "published outright. Use a much smaller one."
    ]


def _accuracy_of(quality: Json | None) -> Json | None:
    """Returns the report's `validation`, which is a flat form of a part of its `quality`."""
    if quality is None or (accuracy := quality.get("accuracy")) is None:
        return None
    return {
        "accuracy": accuracy["value"],
        "low": accuracy["low"],
        "high": accuracy["high"],
        "rows": quality["rows"],
        "loss": quality["log_loss"]["value"],
    }


def build(
    settings: Settings,
    inputs: Inputs,
    plan: Plan,
    outcome: Outcome,
    guarantee: accounting.Guarantee,
    ledger: Json | None,
    start: float,
) -> Json:
    """Scores any test data, and describes the run that began at the clock's `start`."""
    scores = dict.fromkeys([*labels.SCORES, "test_quality"])
    if inputs.test is not None:
        logits = outcome.predictor.logits(
            inputs.test.x, inputs.test.sparse_x, cache=storage.cached
        )
        scores = test_scores(inputs, logits)
    seconds = round(time.perf_counter() - start, 2)
    secrecy = {"secret_noise": guarantee.secret_noise}
    return {
        **storage.header("report"),
        "date": history.today(),
        "data": inputs.origin.name,
        "label": inputs.origin.label,
        "method": settings.method,
        "guarantee": dataclasses.asdict(guarantee),
        "other_guarantees": [
            dataclasses.asdict(other) | secrecy for other in plan.other_guarantees
        ],
        "ledger": ledger,
        **scores,
        # A private record can take any time to read or to train on.
        "seconds": None if inputs.hides_features else seconds,
        "rows": inputs.info(settings.max_rows_per_group).rows,
        **inputs.space.describe(),
        "columns": inputs.schema and {f.name: f.kind for f in inputs.schema.fields},
        "weighted_by": {
            name: inputs.weight_columns.get(name) for name in inputs.weighted_by
        },
        "pretrained": inputs.embedder and inputs.embedder.describe(),
        "columns_read": inputs.schema and dict(inputs.schema.readings),
        "settings": settings.describe(),
        "versions": versions(),
        "validation": _accuracy_of(outcome.quality),
        "quality": outcome.quality,
        "unscored": outcome.unscored,
        "chosen": outcome.chosen,
        "history": outcome.history or [],
    }


def _unprotected(report: Json, guarantee: accounting.Guarantee) -> list[str]:
    """Returns sentences on what this run's guarantee leaves open."""
    gaps = []
    if guarantee.protects in ("label", "user-labels"):
        columns = statement.listed(list(report.get("columns") or ()))
        named = f" These columns were used: {columns}." if columns else ""
        gaps.append(
            "The features. The model may reveal any of them, and can hold some as they "
            f"are, such as the names of categories.{named}"
        )
    for name, column in report.get("weighted_by", {}).items():
        named = f", from {statement.listed([column])}" if column else ""
        gaps.append(f"The {name} of each row{named}, which was taken as public.")
    if report.get("exchange"):
        gaps.append(asking.REVEALS)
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


def _facts(report: Json) -> dict[str, str | None]:
    """Returns what identifies the run. The reports of earlier versions lack some of it."""
    choices = report.get("chosen", {})
    methods = dict.fromkeys(filter(None, [report.get("method"), choices.get("method")]))
    method = ", which chose ".join(statement.listed([name]) for name in methods)
    if "guarantee_from" in choices:
        method += f", on labels randomized by {statement.listed([choices['mechanism']['name']])}"
    secret = statement.secret(report["label"]) if "label" in report else None
    if columns := (report.get("pair") or {}).get("columns"):
        secret = f"which of the items in {statement.listed(columns)} was preferred"
    model = (
        [*choices["weights"]]
        if "weights" in choices
        else [choices.get("model", {}).get("kind")]
    )
    encoder = (report.get("pretrained") or {}).get("name") or choices.get("encoder")
    on_encoder = f", on the encoder {statement.listed([encoder])}" if encoder else ""
    return {
        "Date": report.get("date"),
        "Data": statement.source(report["data"]) if "data" in report else None,
        "Secret": secret,
        "Method": method,
        "Model": model[0]
        and statement.listed(model) + on_encoder * (encoder != "none"),
    }


def statement_of(report: Json, guarantee: accounting.Guarantee) -> str:
    """Returns the privacy statement of the run that `report` describes."""
    choices = report.get("chosen", {})
    is_on_release = "guarantee_from" in choices
    trusted = (
        "Whoever trained the model or held its data saw the true labels, and whoever can "
        "read its private folder can learn of them. Whoever receives the model need not be "
        "trusted with them."
    )
    subject = "a trained model with its report and its plot, and all that anyone computes from them"
    if is_on_release:
        trusted = statement.ON_A_RELEASE
    elif report.get("exchange"):
        trusted = (
            "Only the holder of the labels saw them, and added the noise. The guarantee is that "
            "of the requests, and holds if the holder answered them as asked. The holder's own "
            "ledger and statement have the total."
        )
    elif choices.get("votes_given"):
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
