"""Carries a plan out: charges the ledger file, fills the vault, and runs the method."""

import dataclasses
import json
import secrets
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import accounting, data, learners, randomness, runs, storage, training
from labeldp_jax.api.inputs import Inputs
from labeldp_jax.api.settings import Settings
from labeldp_jax.data.tables import files
from labeldp_jax.methods.base import Outcome, Plan
from labeldp_jax.runs import caps
from labeldp_jax.runs.ledger_file import LedgerFile, balance
from labeldp_jax.runs.people import People
from labeldp_jax.runs.vault import Claim
from labeldp_jax.runtime import hosts


def about_people(
    group: object, groups: np.ndarray | None, rows: np.ndarray
) -> dict[str, Any]:
    """Returns what a ledger keeps of a grouping. `group` is a name, a Series or an array."""
    name = group if isinstance(group, str) else getattr(group, "name", None)
    name = files.key(name) if isinstance(name, str) else None
    if groups is None:
        return {"group": name}
    people = People.of(name, groups, rows)._asdict()
    del people["name"]
    return {"group": name, "people": people}


class Bill(NamedTuple):
    """A run's privacy cost, with its ledger file and the details to record there."""

    book: LedgerFile
    cost: accounting.Guarantee
    about: dict[str, Any]

    @classmethod
    def of_run(
        cls,
        book: LedgerFile,
        settings: Settings,
        plan: Plan,
        given: Inputs,
        group: object,
    ) -> "Bill":
        """Describes the run. `group` is the user's argument."""
        about = {
            "command": "train",
            "method": settings.method,
            "mu": plan.promise.mu,
            **about_people(group, given.groups, given.comparable()["features"]),
        }
        is_secret = settings.noise_seed is None
        return cls(
            book,
            dataclasses.replace(plan.promise.guarantee, secret_noise=is_secret),
            about,
        )

    def check(self) -> None:
        """Raises if the ledger would refuse it, and writes nothing."""
        self.book.priced("this run", self.cost, self.about)

    def pay(
        self, workspace: storage.Workspace, progress: training.Progress
    ) -> tuple[Claim, dict[str, Any]]:
        """Charges the ledger, and returns its totals too. A resume is charged once."""

        def token(kept_as: str) -> np.ndarray:
            return workspace.once(
                kept_as, lambda: np.frombuffer(secrets.token_bytes(8), np.uint8)
            )

        name = token("name").tobytes().hex()
        salt = token("salt")

        def charge() -> dict[str, np.ndarray]:
            text = json.dumps(self.book.charge(name, self.cost, self.about))
            return {"json": np.frombuffer(text.encode(), np.uint8)}

        charged: Any = hosts.by_leader(charge)
        spent = json.loads(charged["json"].tobytes())
        progress.say(f"ledger: {balance(spent)}")

        def claim(release_name: str, release: np.ndarray | None) -> None:
            mark = None if release is None else storage.digest(salt, release)[:16]
            hosts.by_leader(lambda: self.book.claim(name, release_name, mark))

        return claim, spent


def _note_overlaps(
    given: Inputs, workspace: storage.Workspace, progress: training.Progress
) -> None:
    """Notes in the private folder any public rows that repeat private ones.

    A warning would reveal something about the private records.
    """
    if not given.hides_features or (given.test is None and given.public is None):
        return
    progress.say(
        "public rows that repeat private ones are not protected; any such overlap is "
        "noted in the private folder alone"
    )
    if workspace.folder and (found := given.overlaps()):
        text = "".join(f"{line}\n" for line in found)
        storage.write_bytes(
            workspace.folder / "warnings.txt", text.encode(), private=True
        )


def _order(key: jax.Array, given: Inputs, cap: int | None) -> np.ndarray:
    """Returns the rows to use, in an order that says nothing of the input's."""
    order = data.canonical_order(
        randomness.named_key(key, "order"), given.x, given.terms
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
    bill: Bill | None,
    workspace: storage.Workspace,
    progress: training.Progress,
) -> tuple[Outcome, accounting.Guarantee, dict[str, Any] | None]:
    """Returns what the method made, the guarantee of all that it drew, and a ledger's totals."""
    hosts.by_leader(lambda: _note_overlaps(given, workspace, progress))
    claim, spent = bill.pay(workspace, progress) if bill else (lambda *_: None, None)
    noise_seed = settings.noise_seed
    if noise_seed is None and not plan.releases and given.manifest is None:
        noise_seed = settings.seed  # A run with nothing to hide can repeat exactly.
    # The workspace has checked that all hosts have the same data and settings.
    noise_key = hosts.leaders_key(randomness.noise_key(noise_seed))
    order = workspace.once(
        "order", lambda: _order(noise_key, given, settings.max_rows_per_group)
    )
    x = storage.take(given.x, order)
    y = given.y[order]
    terms = None if given.terms is None else given.terms[order]

    pool = x
    if given.hides_features:
        blank = np.zeros((1, *x.shape[1:]), x.dtype)
        pool = blank if given.public is None else given.public
    key = jax.random.key(settings.seed)
    if given.manifest is not None:
        context = learners.Context(
            pool, len(x), key, workspace, progress, handed_over=y, terms=terms
        )
        empty = runs.Vault(runs.Records(y[:0]), runs.Promise(), (), noise_key)
        return plan.run(context, empty), given.manifest.guarantee, spent
    context = learners.Context(pool, len(x), key, workspace, progress, terms=terms)
    records = runs.Records(y, x if given.hides_features else None, order)
    vault = runs.Vault(
        records, plan.promise, plan.releases, noise_key, workspace, claim
    )
    return plan.run(context, vault), vault.guarantee, spent
