"""People with several rows: caps their rows, and plans for a guarantee for each person."""

import dataclasses
from typing import Any

import jax
import numpy as np

from labeldp_jax import errors, randomness
from labeldp_jax.accounting.groups import row_epsilon
from labeldp_jax.api.settings import Settings
from labeldp_jax.methods import registry
from labeldp_jax.runs.job import Facts, Plan

MAX_ROWS = 1000


def check_cap(group: Any, cap: int | None) -> int | None:
    """Returns the most labelled rows of one person: by default 1, or None without groups."""
    if group is None and cap is not None:
        raise errors.SettingsError(
            "max_rows_per_group needs the column of the groups, as --group."
        )
    return (
        None
        if group is None
        else errors.integer(
            "max_rows_per_group", 1 if cap is None else cap, 1, MAX_ROWS
        )
    )


def capped(key: jax.Array, groups: np.ndarray, most: Any) -> np.ndarray:
    """Returns which rows stay: `most` of each group, one number or one for each row.

    The choice is secret and uniform. Taking the first rows would read the file's order.
    """
    order = randomness.permutation(key, len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(
        groups[order], groups[order]
    )
    return ranks < most


def plan(settings: Settings, facts: Facts) -> Plan:
    """Plans the method at the epsilon that one row may spend."""
    if (cap := settings.max_rows_per_group) is None:
        return registry.plan(settings, facts)
    epsilon = settings.needed_epsilon

    def at(delta: float | None) -> Plan:
        share = row_epsilon(
            epsilon, delta or 0.0, cap, apart=settings.is_gaussian_by_row
        )
        return registry.plan(
            dataclasses.replace(
                settings, epsilon=share, delta=delta, group_epsilon=epsilon
            ),
            facts,
        )

    found = at(settings.delta)
    # A method that leaves the delta unused may spend the larger, pure share.
    return found if found.guarantee.delta or not settings.delta else at(None)
