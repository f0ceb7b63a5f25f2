"""Charges a release to any ledger file, and records it in the history, before it is drawn."""

import json
import secrets
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax import accounting, array_ops, errors
from labeldp_jax.app.run import history
from labeldp_jax.app.run.labels import Claim
from labeldp_jax.app.run.ledger_file import LedgerFile, balance
from labeldp_jax.app.run.people import People
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.base import Progress
from labeldp_jax.data.tables import files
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
    """A run's privacy cost, and where it is recorded.

    Attributes:
      about: The details for the ledger, the `command` among them.
      past: The history of the run's labels.
    """

    cost: accounting.Guarantee
    about: dict[str, Any]
    past: history.History
    book: LedgerFile | None = None

    @property
    def _details(self) -> dict[str, Any]:
        return self.about | {"label": self.past.label}

    def check(
        self, columns: Sequence[str] = (), remedy: str = "", *, is_resume: bool = False
    ) -> list[str]:
        """Raises if the ledger would refuse it, and returns its warnings. It writes nothing.

        Args:
          columns: Those that the run reads without protection.
          remedy: The flag that leaves one of them out, if there is one.
          is_resume: Whether the run may have been charged already.
        """
        if self.book is None or not hosts.is_leader():
            return []
        self.book.check_columns(columns, remedy)
        if not is_resume:
            self.book.priced("this run", self.cost, self._details)
        return self.book.exposures(self.past.label)

    def pay(
        self, workspace: RunStore, progress: Progress
    ) -> tuple[Claim, dict[str, Any] | None]:
        """Records the cost, and returns any ledger's totals too. A resume is charged once."""

        def token(kept_as: str) -> np.ndarray:
            return workspace.once(
                kept_as, lambda: np.frombuffer(secrets.token_bytes(8), np.uint8)
            )

        name = token("name").tobytes().hex()
        if (book := self.book) is None:
            hosts.by_leader(lambda: self._remember(name, progress))
            return (lambda *_: None), None
        salt = token("salt")

        def charge() -> dict[str, np.ndarray]:
            text = json.dumps(book.charge(name, self.cost, self._details))
            return {"json": np.frombuffer(text.encode(), np.uint8)}

        charged: Any = hosts.by_leader(charge)
        spent = json.loads(charged["json"].tobytes())
        progress.say(f"ledger: {balance(spent)}")
        hosts.by_leader(lambda: self._remember(name, progress))

        def claim(release_name: str, release: np.ndarray | None) -> None:
            mark = None if release is None else array_ops.digest(salt, release)[:16]
            hosts.by_leader(lambda: book.claim(name, release_name, mark))

        return claim, spent

    def _remember(self, name: str, progress: Progress) -> None:
        """No refusal rests on such an entry alone, so a machine without a home folder goes on."""
        entry = history.Entry(name, self.about["command"], self.cost, self.past.label)
        try:
            self.past.record(entry)
        except errors.StorageError as error:
            warnings.warn(
                f"Later totals will leave this release out. {error}", stacklevel=2
            )
        self.past.say_total(entry, progress)
