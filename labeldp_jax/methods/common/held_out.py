"""The rows that a central method keeps out of its totals or teachers, to score itself."""

import math
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax import accounting, mechanisms, storage
from labeldp_jax.api.settings import Settings
from labeldp_jax.learners import choosing as learner
from labeldp_jax.learners import defaults
from labeldp_jax.learners.predictor import Network
from labeldp_jax.runs.job import Facts, Job

_FRACTION = 0.03
_WIDEST_USEFUL_MARGIN = 0.1


class HeldOut(NamedTuple):
    """How many rows, and what randomizes their labels.

    Nothing else may read those labels; their release then costs nothing on top.
    """

    fraction: float
    rows: int
    mechanism: Any

    def promised(self, empty: accounting.Ledger) -> list[accounting.Ledger]:
        """Returns the ledger that these rows will have, if there are any."""
        return [empty.add(self.mechanism.event, secret_noise=True)] if self.rows else []

    def release(
        self, job: Job, rows: np.ndarray, empty: accounting.Ledger
    ) -> tuple[learner.Validation | None, list[accounting.Ledger]]:
        """Randomizes the labels of `rows`."""
        if not len(rows):
            return None, []
        release, ledger = job.release(
            self.mechanism, empty, rows=rows, name="validation"
        )
        return learner.Validation(rows, release, self.mechanism), [ledger]

    def report(
        self, job: Job, rows: np.ndarray, empty: accounting.Ledger, network: Network
    ) -> tuple[dict[str, Any] | None, list[accounting.Ledger]]:
        """Releases `rows`, and returns the report's `validation` of `network`."""
        validation, ledgers = self.release(job, rows, empty)
        return validation and validation.report(
            network.logits(storage.take(job.x, rows), cache=True)
        ), ledgers


def of_fraction(fraction: float, settings: Settings, facts: Facts) -> HeldOut:
    """Holds out so many, at the run's epsilon."""
    subset = mechanisms.SubsetSelection(
        epsilon=settings.needed_epsilon, num_classes=facts.num_classes
    )
    return HeldOut(fraction, int(fraction * facts.rows), subset)


def plan(settings: Settings, facts: Facts, *, by_default: bool = True) -> HeldOut:
    """Holds out what the user asks; or else 3%, if that gives a useful estimate."""
    if (fraction := settings.recipe.get("validation_fraction")) is None and by_default:
        usual = of_fraction(_FRACTION, settings, facts)
        margin = 1.96 * math.sqrt(
            defaults.score_variance(usual.mechanism) / max(usual.rows, 1)
        )
        fraction = _FRACTION * (margin <= _WIDEST_USEFUL_MARGIN and usual.rows >= 100)
    return of_fraction(fraction, settings, facts) if fraction else HeldOut(0.0, 0, None)
