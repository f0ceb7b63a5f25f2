"""The canary audit: it plants wrong labels, trains once, and guesses which were planted."""

import math
from typing import Any

import numpy as np

from labeldp_jax import errors
from labeldp_jax.audit import bounds, verdict
from labeldp_jax.audit.subject import Subject, Train


def candidates(
    rng: np.random.Generator, labels: np.ndarray, num_classes: int
) -> np.ndarray:
    """Returns [2, rows] of distinct wrong classes; with two classes, the true one first."""
    if num_classes == 2:
        return np.stack([labels, 1 - labels])
    first = rng.integers(1, num_classes, len(labels))
    second = rng.integers(1, num_classes - 1, len(labels))
    return (labels + np.stack([first, second + (second >= first)])) % num_classes


def canaries(
    x: object,
    y: object = None,
    *,
    count: int | None = None,
    confidence: float = 0.95,
    train: Train | None = None,
    **options: Any,
) -> verdict.EpsilonAudit:
    """Measures a lower bound on a training procedure's label epsilon, by planting wrong labels.

    A fair coin gives each of some rows, the canaries, one of two wrong labels; with two classes,
    either label. One model is trained, and the attacker guesses the coins from its
    probabilities. The result is private, because the audit reads the true labels.

    Args:
      x: The features, as in `fit`. `y` is the labels, likewise.
      count: The number of canaries; by default 1,000, or a tenth of the rows if that is fewer.
      confidence: The probability with which the bound holds.
      train: Your own training function, from features and class indices to a model that gives
        probabilities. Its claim is `epsilon` and `delta`, or the model's `guarantee`; if it
        has both, the stronger is tested.
      **options: The arguments of `fit`. The findings go to the private folder.
    """
    subject = Subject.of(x, y, train, options)
    inputs = subject.given
    rng = subject.rng
    rows = len(inputs.x)
    num_classes = inputs.space.outputs
    count = errors.integer(
        "count", max(min(1000, rows // 10), 1) if count is None else count, 1, rows
    )
    errors.positive("confidence", errors.fraction("confidence", confidence))
    planned = subject.guarantee(rows)

    planted = rng.permutation(rows)[:count]
    coins = rng.integers(2, size=count)
    pairs = candidates(rng, inputs.y[planted], num_classes)
    labels = inputs.y.copy()
    labels[planted] = pairs[coins, np.arange(count)]
    with subject.store(audit="canaries", count=count) as store:
        log_p = subject.log_probabilities(
            labels, np.arange(rows)[None], planted, store, together=False
        )
        first, second = np.exp(log_p[0, np.arange(count), pairs].astype(float))
        # A model prefers the true class anyway, so what tells is leaning unusually far from it.
        evidence = second - np.median(second) if num_classes == 2 else second - first
        claims = map(verdict.label_claim, (planned, *subject.stated))
        claim = min(
            claims, key=lambda claim: math.inf if claim[0] is None else claim[0]
        )
        audit = verdict.EpsilonAudit(
            *claim, confidence, count, *bounds.surest_guesses(evidence, coins)
        )
        subject.file("canaries", audit)
    return audit
