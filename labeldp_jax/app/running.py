"""Carries a plan out: charges the ledger file, fills the vault, and runs the method."""

import dataclasses
from typing import Any

import jax
import numpy as np

from labeldp_jax import (
    accounting,
    array_ops,
    randomness,
)
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.plans.base import Context, Outcome, Plan
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import bills, caps, history
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.app.run.labels import Records, RunLabels
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.app.settings import Settings
from labeldp_jax.base import Progress
from labeldp_jax.runtime import hosts


def bill_of(
    settings: Settings,
    plan: Plan,
    given: Inputs,
    book: LedgerFile | None,
    group: object,
    progress: ConsoleProgress,
) -> bills.Bill:
    """Describes the run's cost. `group` is the user's argument."""
    about = {"command": "train", "method": settings.method, "mu": plan.planned.mu}
    if book is not None:
        about |= bills.about_people(group, given.groups, given.comparable()["features"])
    past = history.History.of(
        given.x if given.table is None else given.table,
        given.y,
        given.space,
        given.origin.label,
        looks_back=progress.enabled and hosts.is_leader(),
    )
    guarantee = plan.planned.guarantee
    is_secret = guarantee.secret_noise and settings.noise_seed is None
    return bills.Bill(
        dataclasses.replace(guarantee, secret_noise=is_secret), about, past, book
    )


def _order(key: jax.Array, given: Inputs, cap: int | None) -> np.ndarray:
    """Returns the rows to use, in an order that says nothing of the input's."""
    order = array_ops.canonical_order(
        randomness.named_key(key, "order"), given.x, given.sparse_x
    )
    if given.groups is None:
        return order
    return order[
        caps.capped(randomness.named_key(key, "cap"), given.groups[order], cap or 1)
    ]


def run(
    settings: Settings,
    plan: Plan,
    given: Inputs,
    bill: bills.Bill | None,
    workspace: RunStore,
    progress: Progress,
) -> tuple[Outcome, accounting.Guarantee, dict[str, Any] | None]:
    """Returns what the method made, the guarantee of all that it drew, and a ledger's totals."""
    claim, spent = bill.pay(workspace, progress) if bill else (lambda *_: None, None)
    noise_seed = settings.noise_seed
    if noise_seed is None and plan.releases == () and given.manifest is None:
        noise_seed = settings.seed  # A run with nothing to hide can repeat exactly.
    # Each host has a key of its own, and only what the leader draws is kept or used.
    noise_key = randomness.noise_key(noise_seed)
    order = workspace.once(
        "order", lambda: _order(noise_key, given, settings.max_rows_per_group)
    )
    if given.groups is not None:
        progress.say(
            f"groups: {len(order):,} of the {len(given.y):,} labels are within the cap"
        )
    x = array_ops.take(given.x, order)
    y = given.y[order]
    sparse_x = None if given.sparse_x is None else given.sparse_x[order]

    pool = x
    if given.hides_features:
        blank = np.zeros((1, *x.shape[1:]), x.dtype)
        pool = blank if given.public is None else given.public
    key = jax.random.key(settings.seed)
    if given.manifest is not None:
        progress.say(given.manifest.paid)
        context = Context(
            pool, len(x), key, workspace, progress, handed_over=y, sparse_x=sparse_x
        )
        empty = RunLabels(Records(y[:0]), PlannedGuarantee(), (), noise_key)
        return plan.run(context, empty), given.manifest.guarantee, spent
    context = Context(pool, len(x), key, workspace, progress, sparse_x=sparse_x)
    records = Records(y, x if given.hides_features else None, order)
    vault = RunLabels(records, plan.planned, plan.releases, noise_key, workspace, claim)
    return plan.run(context, vault), vault.guarantee(), spent
