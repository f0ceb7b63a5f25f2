"""Runs tests: whether values follow from their order, or from a key.

The values are int[rows] from 0 up, such as classes. A test counts how often neighbours differ,
as a share of how often they would in a random order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from labeldp_jax._exports import Deferred

if TYPE_CHECKING:
    from scipy import special
else:
    special = Deferred("scipy.special")


# Rows outside the commonest value. With fewer, a near match may be chance.
MIN_EVIDENCE = 10
COPY = 0.03  # For two even classes, this share of changes is an accuracy above 99%.

_SORTED = 0.25
_MIN_TIED = 2 / 3  # The share of rows that must repeat a key, for a lookup to matter.
_LONG_RUN = 0.2  # A share of one value's rows.
_RUN_BY_CHANCE, _MATCH_BY_CHANCE = 1e-12, 1e-6
_MAX_PERIOD, _PERIOD_ROWS = 64, 2**14


def has_evidence(values: np.ndarray) -> bool:
    """Tells whether enough rows differ from the commonest value for a test to mean anything."""
    return len(values) - np.bincount(values, minlength=1).max() >= MIN_EVIDENCE


def _chance_of_change(values: np.ndarray) -> float:
    """Returns the chance that two neighbours differ in a random order."""
    shares = np.bincount(values) / len(values)
    return float(1 - shares @ shares)


def has_few_changes(values: np.ndarray, share: float) -> bool:
    """Tells whether neighbours differ under `share` times as often as in a random order."""
    if not has_evidence(values):
        return False
    unavoidable = np.count_nonzero(np.bincount(values)) - 1
    changes = np.count_nonzero(np.diff(values)) - unavoidable
    expected = len(values) * _chance_of_change(values) - unavoidable
    return bool(expected >= MIN_EVIDENCE - 1 and changes <= share * expected)


def is_function(values: np.ndarray, keys: np.ndarray) -> bool:
    """Tells whether most rows share their key with another, and such rows have one value."""
    order = np.argsort(keys, kind="stable")
    values, keys = values[order], keys[order]
    is_tied = np.diff(keys) == 0
    tied = values[1:][is_tied]
    if len(tied) < _MIN_TIED * len(values) or not has_evidence(np.r_[values[:1], tied]):
        return False
    changes = np.count_nonzero(np.diff(values)[is_tied])
    return bool(changes <= COPY * len(tied) * _chance_of_change(tied))


def in_order_of(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the values, sorted by their keys."""
    return values[np.argsort(keys, kind="stable")]


def _has_long_run(values: np.ndarray) -> bool:
    """Tells whether many of one label's rows stand together, as they do when appended."""
    starts = np.r_[0, np.flatnonzero(np.diff(values)) + 1]
    lengths = np.diff(np.r_[starts, len(values)])
    counts = np.bincount(values)[values[starts]]
    log_chances = lengths * np.log(counts / len(values)) + np.log(len(values))
    is_long = lengths >= _LONG_RUN * counts
    return bool((is_long & (log_chances < np.log(_RUN_BY_CHANCE))).any())


def _is_periodic(values: np.ndarray) -> bool:
    """Tells whether the values repeat, as when each query lists its one click first."""
    values = values[:_PERIOD_ROWS]
    if not has_evidence(values):
        return False
    max_changes = COPY * _chance_of_change(values)
    periods = range(2, min(_MAX_PERIOD, len(values) // 10) + 1)
    return any(
        np.mean(values[period:] != values[:-period]) <= max_changes
        for period in periods
    )


def is_sorted(values: np.ndarray) -> bool:
    """Tells whether a row's place says much of its value."""
    return (
        has_few_changes(values, _SORTED)
        or _has_long_run(values)
        or _is_periodic(values)
    )


def is_relabelling(values: np.ndarray, keys: np.ndarray) -> bool:
    """Tells whether the keys part the rows exactly as the values do, and not by chance."""
    counts = np.bincount(values)
    kinds = np.count_nonzero(counts)
    pairs = np.unique(keys.astype(np.int64) * len(counts) + values)
    if not len(pairs) == len(np.unique(keys)) == kinds:
        return False
    log_orders = special.gammaln(len(values) + 1) - special.gammaln(counts + 1).sum()
    return bool(special.gammaln(kinds + 1) - log_orders < np.log(_MATCH_BY_CHANCE))
