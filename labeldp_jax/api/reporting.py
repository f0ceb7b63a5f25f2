"""Builds `report.json`, all of which is published."""

import dataclasses
import importlib.metadata
import platform
import time
from typing import Any

import jax

from labeldp_jax import accounting, labels, storage
from labeldp_jax._version import __version__
from labeldp_jax.api.inputs import Inputs
from labeldp_jax.api.settings import Settings
from labeldp_jax.methods.base import Outcome, Plan


def versions() -> dict[str, str]:
    """Returns those of all that shapes the noise or the model."""
    found = {"labeldp_jax": __version__, "python": platform.python_version()}
    for name in ("jax", "flax", "optax", "numpy", "jax-privacy", "randomgen"):
        found[name] = importlib.metadata.version(name)
    return found | {"backend": jax.default_backend()}


def build(
    settings: Settings,
    given: Inputs,
    plan: Plan,
    outcome: Outcome,
    guarantee: accounting.Guarantee,
    start: float,
) -> dict[str, Any]:
    """Scores any test data, and describes the run that began at the clock's `start`."""
    scores = dict.fromkeys(labels.SCORES)
    if given.test is not None:
        x, y = given.test
        scores = given.space.score(
            outcome.predictor.logits(x, given.test_terms, cache=True), y
        )
    seconds = round(time.perf_counter() - start, 2)
    secrecy = {"secret_noise": guarantee.secret_noise}
    return {
        **storage.header("report"),
        "method": settings.method,
        "guarantee": dataclasses.asdict(guarantee),
        "other_guarantees": [
            dataclasses.asdict(other) | secrecy for other in plan.other_guarantees
        ],
        **scores,
        # A private record can take any time to read or to train on.
        "seconds": None if given.hides_features else seconds,
        "rows": given.facts(settings.max_rows_per_group).rows,
        "classes": given.space.values.tolist(),
        "columns": given.schema and {f.name: f.kind for f in given.schema.fields},
        "columns_read": given.schema and dict(given.schema.readings),
        "settings": settings.describe(),
        "versions": versions(),
        "validation": outcome.validation,
        "chosen": outcome.chosen,
        "history": outcome.history or [],
    }
