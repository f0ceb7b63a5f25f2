"""A private run: the steps that every command takes around its draws of noise.

`fit`, `evaluate`, `randomize`, `generate` and the estimators all describe their cost as a
`PrivateRun`, check it, open their folders and pay. Only paying gives the `PaidRun` that draws.
"""

import contextlib
import dataclasses
import json
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from labeldp_jax import accounting, array_ops, errors, randomness
from labeldp_jax.app.run import folders
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.app.run.history import Entry, History
from labeldp_jax.app.run.ids import Ids
from labeldp_jax.app.run.labels import Claim, Records, RunLabels
from labeldp_jax.app.run.ledger_file import LedgerFile, balance
from labeldp_jax.app.run.store import RunStore, open_store
from labeldp_jax.base import Json, Progress, Store
from labeldp_jax.runtime import hosts


def _no_claim(name: str, release: np.ndarray | None) -> None:
    """The `Claim` of a run that no copy of a private folder could draw for again."""


@dataclasses.dataclass(frozen=True)
class PaidRun:
    """A run whose cost has been charged, and which may therefore draw noise.

    Attributes:
      totals: What a ledger file has spent with this run, and its budget. They may be shared.
    """

    _run: "PrivateRun"
    _store: Store
    _claim: Claim = _no_claim
    totals: Json | None = None

    def labels(self, records: Records, releases: Sequence[str] | None) -> RunLabels:
        """Puts `records` behind the guarantee that was paid for. `releases` names all draws."""
        run = self._run
        return RunLabels(
            records, run.planned, releases, run.noise_key, self._store, self._claim
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivateRun:
    """One command's privacy cost, and the places in which it is recorded.

    Attributes:
      command: Its name, as in `labeldp train`.
      planned: The guarantee, which is fixed before any noise is drawn.
      noise_key: The root of all the run's secret randomness.
      history: What this machine has released of the same labels.
      details: Further fields for the run's entry in the ledger file.
      ids: The rows that the ledger file charges, if they are known.
    """

    command: str
    planned: PlannedGuarantee
    noise_key: jax.Array = dataclasses.field(repr=False)
    history: History
    ledger_file: LedgerFile | None = None
    details: Json = dataclasses.field(default_factory=dict)
    ids: Ids | None = None
    progress: Progress = dataclasses.field(default_factory=Progress)

    @property
    def guarantee(self) -> accounting.Guarantee:
        """The planned guarantee, marked as not secret if the noise comes from a seed."""
        planned = self.planned.guarantee
        is_secret = planned.secret_noise and randomness.is_secret(self.noise_key)
        return dataclasses.replace(planned, secret_noise=is_secret)

    @property
    def ledger_fields(self) -> Json:
        """What the run's entry in the ledger file holds beside the guarantee."""
        return {"command": self.command, **self.details, "label": self.history.label}

    def check(
        self,
        unprotected: Sequence[str] = (),
        remedy: str = "",
        *,
        may_be_paid: bool = False,
    ) -> list[str]:
        """Raises if the ledger file would refuse the run, and returns its warnings.

        It writes nothing.

        Args:
          unprotected: The columns that the run reads without protection.
          remedy: The flag that leaves one of them out, if there is one.
          may_be_paid: Whether the run may resume or repeat one that was charged. Its cost
            is then checked only when it pays.
        """
        if self.ledger_file is None or not hosts.is_leader():
            return []
        self.ledger_file.check_columns(unprotected, remedy)
        if not may_be_paid:
            self.ledger_file.priced(
                "this run", self.guarantee, self.ledger_fields, self.ids
            )
        return self.ledger_file.exposures(self.history.label)

    def pay(self, store: RunStore | None = None) -> PaidRun:
        """Charges any ledger file, and records the run in the history.

        Args:
          store: Keeps the name of the charge, so that a resumed run pays only once.
        """
        store = store or RunStore(is_alone=True)
        name = _stored_token(store, "name").tobytes().hex()
        paid = PaidRun(self, store)
        if self.ledger_file is not None:
            paid = self._charge(self.ledger_file, name, store)
        store.by_leader(lambda: self._record(name))
        return paid

    def pay_for_export(self, name: str) -> PaidRun:
        """Charges any ledger file under `name`, unless it has that charge. Hold `locked`.

        The caller records an export in the history, together with its noisy labels.
        """
        if (ledger_file := self.ledger_file) is not None:
            ledger_file.record(name, self.guarantee, self.ledger_fields, self.ids)
        return PaidRun(self, Store())

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which no other run writes to the ledger file."""
        if self.ledger_file is None:
            return contextlib.nullcontext()
        return self.ledger_file.locked()

    def _charge(self, ledger_file: LedgerFile, name: str, store: RunStore) -> PaidRun:
        salt = _stored_token(store, "salt")

        def charge() -> dict[str, np.ndarray]:
            totals = ledger_file.charge(
                name, self.guarantee, self.ledger_fields, self.ids
            )
            return {"json": np.frombuffer(json.dumps(totals).encode(), np.uint8)}

        def claim(release_name: str, release: np.ndarray | None) -> None:
            digest = None if release is None else array_ops.digest(salt, release)[:16]
            store.by_leader(lambda: ledger_file.claim(name, release_name, digest))

        charged = store.by_leader(charge)
        assert charged is not None
        totals = json.loads(charged["json"].tobytes())
        self.progress.say(f"ledger: {balance(totals)}")
        return PaidRun(self, store, claim, totals)

    def _record(self, name: str) -> None:
        """Adds the run to the history, or warns: no refusal rests on such an entry alone."""
        entry = Entry(name, self.command, self.guarantee, self.history.label)
        try:
            self.history.record(entry)
        except errors.StorageError as error:
            warnings.warn(
                f"Later totals will leave this release out. {error}", stacklevel=2
            )
        self.history.say_total(entry, self.progress)


def _stored_token(store: Store, name: str) -> np.ndarray:
    """Returns uint8[8] of random bytes, which a resumed run finds again."""
    return store.once(name, lambda: np.frombuffer(secrets.token_bytes(8), np.uint8))


def warn(concerns: Iterable[str]) -> None:
    """Issues a `PrivacyWarning` for each concern, at the line that called the command."""
    for concern in concerns:
        warnings.warn(concern, errors.PrivacyWarning, stacklevel=3)


@contextlib.contextmanager
def open_folders(
    out: folders.PathLike | None,
    check_out: Callable[[Path], None],
    private: Path | None,
    identity: Mapping[str, object],
    *,
    is_alone: bool = False,
) -> Iterator[RunStore]:
    """Reserves the shared folder and opens the private one, until the result is written.

    Args:
      check_out: Raises if the result cannot be written to `out`.
      identity: The settings and the digests of data that a resumed run must find unchanged.
      is_alone: Whether this host makes the run without any others of its job.
    """
    with contextlib.ExitStack() as held:
        if out is not None:
            reserved = folders.reserved(Path(out), lambda: check_out(Path(out)))
            if is_alone:
                held.enter_context(reserved)
            else:
                hosts.by_leader(lambda: held.enter_context(reserved))
        yield held.enter_context(open_store(private, identity, is_alone=is_alone))
