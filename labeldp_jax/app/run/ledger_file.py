"""The ledger file: what all runs on one data set have spent, against a budget."""

import contextlib
import dataclasses
import datetime
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from labeldp_jax import accounting, errors, storage
from labeldp_jax.accounting import composition
from labeldp_jax.accounting.gaussian import gaussian_epsilon
from labeldp_jax.accounting.ledger import stored_budget
from labeldp_jax.app.run.folders import PathLike
from labeldp_jax.app.run.people import People
from labeldp_jax.data.tables import files, giveaways
from labeldp_jax.refusals import NOTHING, Allowed

_COVERS = {
    "label": ("label",),
    "user-labels": ("label", "user-labels"),
    "record": ("label", "record"),
    "user": ("label", "user-labels", "record", "user"),
}
_SINCE_VERSION_2 = ("mu", "people", "label")
_COMPOSITIONS = ("sum", "gaussian")
EXPOSED = (
    "The secret column went out unprotected in a table of {}. Whoever has that table knows these "
    "labels."
)

Entry = dict[str, Any]
"""One release in a ledger: its guarantee, and what tells it from others."""


def _total(entries: Iterable[Entry], rule: str) -> tuple[float, float]:
    """Returns the epsilon and delta of runs that were each chosen after the earlier ones.

    Two rules are known to hold then: plain sums, and for Gaussian noise alone the sum of
    mu squared (Smith and Thakurta, 2022). Each may use up the whole delta, so a ledger that
    chose between them after seeing a result would hold only at twice its delta.
    """
    entries = [*entries]
    events = [(accounting.DpEvent(e["epsilon"], e["delta"]), 1) for e in entries]
    delta = composition.least_delta(events)
    epsilon = composition.composed_epsilon(events, delta)
    if len(entries) > 1 and rule == "gaussian":
        mu = math.hypot(*(entry["mu"] for entry in entries))
        epsilon = min(epsilon, gaussian_epsilon(mu, delta))
    return epsilon, delta


def _secret_column(name: str, entry: Entry) -> str | None:
    """Before version 3, only the name of a series, "LABEL by ID", told the column."""
    return entry.get("label", name.rpartition(" by ")[0] or None)


def _people(entry: Entry) -> People:
    return People(entry.get("group"), **entry.get("people") or {})


def _contradictions(known: Entry, entry: Entry) -> list[str]:
    """Returns the fields in which `entry` is not the release that was charged as `known`."""
    added = [field for field in _SINCE_VERSION_2 if field not in known]
    added.append("unprotected")
    if entry.get("command") == "train" and entry["epsilon"] <= known["epsilon"]:
        added += ["epsilon", "group"]  # A resume may be described better than it was.
    return [f for f in entry if f not in added and known.get(f) != entry[f]]


@dataclasses.dataclass(frozen=True)
class LedgerFile:
    """A ledger's path, and the settings that start it or that it must have.

    Attributes:
      rule: The user's `composition`.
    """

    path: Path
    budget: accounting.Budget | None
    rule: str | None = None
    allowed: Allowed = NOTHING

    @classmethod
    def at(
        cls,
        path: PathLike | None,
        budget: float | accounting.Budget | None,
        rule: str | None = None,
        allowed: Allowed = NOTHING,
    ) -> "LedgerFile | None":
        """Returns the user's ledger, if there is one."""
        if path is None:
            if budget is not None or rule is not None:
                setting = "composition" if budget is None else "budget"
                raise errors.SettingsError(
                    f"A {setting} needs a file to keep it in, as --ledger."
                )
            return None
        if rule not in (None, *_COMPOSITIONS):
            raise errors.SettingsError(
                f"composition must be sum or gaussian, got {rule!r}."
            )
        if not isinstance(budget, accounting.Budget | None):
            budget = accounting.Budget(budget)
        return cls(Path(path).resolve(), budget, rule, allowed)

    def stored(self) -> dict[str, Any]:
        """Returns the file's content, or nothing if the ledger is new."""
        return storage.read_json(self.path, "ledger") if self.path.exists() else {}

    def exports(self) -> dict[str, list[str]]:
        """Returns the name of each release, with the names of the exports that it paid for."""
        releases = self.stored().get("releases", {})
        return {name: entry.get("exports", [name]) for name, entry in releases.items()}

    def check_columns(self, columns: Iterable[str], remedy: str) -> None:
        """Raises if one of these unprotected columns was the secret of an earlier release."""
        releases = self.stored().get("releases", {})
        secret = {_secret_column(name, entry) for name, entry in releases.items()}
        for name in columns:
            if files.key(name) in secret:
                cause = (
                    f"is a secret of {self.path.name}, and would not be protected here"
                )
                giveaways.refuse_column(name, cause, remedy, self.allowed)

    def exposures(self, label: str | None) -> list[str]:
        """Returns a warning if an earlier table of this ledger had that column unprotected."""
        releases = self.stored().get("releases", {}).values()
        return [
            EXPOSED.format(entry["date"][:10])
            for entry in releases
            if label is not None and files.key(label) in entry.get("unprotected", ())
        ][:1]

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Waits for any other writer."""
        return storage.locked(Path(f"{self.path}.lock"))

    def _read(self, guarantee: accounting.Guarantee) -> dict[str, Any]:
        if not self.path.exists():
            if self.budget is None:
                raise errors.StorageError(
                    f"There is no ledger at {self.path}. To start one, give its "
                    "total, as in --budget 4."
                )
            unit = {"protects": guarantee.protects, "neighbours": guarantee.neighbours}
            return {**unit, "budget": dataclasses.asdict(self.budget), "releases": {}}
        book = storage.read_json(self.path, "ledger")
        if self.budget is not None and book["budget"] != dataclasses.asdict(
            self.budget
        ):
            raise errors.SettingsError(
                f"{self.path} has the budget {book.get('budget')}, which cannot "
                "change. Leave out --budget."
            )
        return book

    def _rule(self, book: dict[str, Any], entry: Entry) -> str:
        """Returns the ledger's rule. The user or else its first release fixes that for good."""
        is_gaussian = all(one.get("mu") for one in book["releases"].values() or [entry])
        rule = (
            book.get("composition")
            or self.rule
            or ("gaussian" if is_gaussian else "sum")
        )
        if self.rule not in (None, rule):
            raise errors.SettingsError(
                f"{self.path} has the composition {rule}, which cannot change. Leave out "
                "--composition."
            )
        if rule == "gaussian" and not (is_gaussian and entry.get("mu")):
            raise errors.SettingsError(
                f"{self.path} composes Gaussian noise alone, which costs less than the sum, and "
                "this release has other noise. To mix them, start a ledger with --composition sum."
            )
        return rule

    def priced(
        self, name: str, guarantee: accounting.Guarantee, about: dict[str, Any]
    ) -> dict[str, Any]:
        """Returns the ledger with the release `name` in it, writing nothing.

        A name that is there already is the same release, and costs nothing more.

        Raises:
          BudgetExceededError: if the total would pass the budget.
        """
        if guarantee.protects is None:
            raise errors.SettingsError(
                "A method without a guarantee cannot go in a ledger."
            )
        book = self._read(guarantee)
        entry = dataclasses.asdict(guarantee) | about
        try:
            if (
                book["protects"] not in _COVERS[guarantee.protects]
                or book["neighbours"] != guarantee.neighbours
            ):
                raise errors.SettingsError(
                    f"{self.path} counts epsilon for each {book['protects']} "
                    f"({book['neighbours']}), "
                    "which this release does not protect."
                )
            if book["protects"] in ("user-labels", "user"):
                others = [e for n, e in book["releases"].items() if n != name]
                self._check_people(_people(entry), map(_people, others))
            rule = self._rule(book, entry)
            today = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            known = book["releases"].setdefault(name, {"date": today, **entry})
            if changed := _contradictions(known, entry):
                raise errors.SettingsError(
                    f"{self.path} has these rows under another {changed[0]} "
                    f"({known.get(changed[0])}). "
                    "Repeat the settings; or leave out --id, and pay for a new release."
                )
            if "unprotected" in entry:  # A series may gain columns.
                known["unprotected"] = sorted(
                    {*known.get("unprotected", ()), *entry["unprotected"]}
                )
            epsilon, delta = _total(book["releases"].values(), rule)
            budget = stored_budget(**book["budget"])
        except (KeyError, TypeError, AttributeError) as error:
            raise errors.StorageError(
                f"{self.path} is damaged ({error}). Restore a copy."
            ) from error
        if epsilon > budget.epsilon or delta > budget.delta:
            raise errors.BudgetExceededError(
                f"This would bring {self.path.name} to epsilon {epsilon:.6g} and "
                f"delta {delta:g}, past "
                f"its budget of {budget.epsilon:g} and {budget.delta:g}. Nothing was released."
            )
        is_secret = all(
            release.get("secret_noise") for release in book["releases"].values()
        )
        spent = {"epsilon": epsilon, "delta": delta, "secret_noise": is_secret}
        fixed = {"composition": rule}
        return book | storage.header("ledger") | fixed | {"spent": spent}

    def _check_people(self, people: People, earlier: Iterable[People]) -> None:
        for other in earlier:
            if not other.is_known:
                self.allowed.refuse(
                    "same-people",
                    f"{self.path} has a release by groups that it kept no trace of. Its "
                    "total holds only if they were the same people as now.",
                    errors.SettingsError,
                )
            elif not people.agrees(other):
                first, second = (
                    p.name or "an array of groups" for p in (other, people)
                )
                raise errors.SettingsError(
                    f"{self.path} cannot count people by both {first} and {second}, whose "
                    "groups differ. Give the same groups; if they are the same people in "
                    "other rows, give them as a column or pandas Series of one name."
                )

    def write(self, book: dict[str, Any]) -> None:
        """Stores what `priced` returned. Hold the lock across both."""
        is_private = any(_people(entry).ids for entry in book["releases"].values())
        storage.write_json(self.path, "ledger", book, private=is_private)

    def charge(
        self, name: str, guarantee: accounting.Guarantee, about: dict[str, Any]
    ) -> dict[str, Any]:
        """Records a release before it is drawn. Returns the totals, which may be shared."""
        with self.locked():
            self.write(book := self.priced(name, guarantee, about))
        return {field: book[field] for field in ("protects", "spent", "budget")}

    def claim(self, name: str, release: str, mark: str | None) -> None:
        """Ties the charge `name` to one draw of its `release`, before anything uses that.

        Args:
          mark: Tells the draw from any other. None only asks whether one may be made.

        Raises:
          StorageError: if a copy of the run's private folder has made that draw.
        """
        with self.locked():
            book = storage.read_json(self.path, "ledger")
            if name not in book["releases"]:
                raise errors.StorageError(f"{self.path} has lost this run's charge.")
            marks = book["releases"][name].setdefault("drawn", {})
            if marks.get(release, mark) != mark:
                raise errors.StorageError(
                    f"A copy of this private folder has drawn the noise that {self.path} "
                    "was charged for. Resume that copy; or choose a new private folder, "
                    "which spends epsilon again."
                )
            if mark is not None and release not in marks:
                marks[release] = mark
                self.write(book)


def balance(book: dict[str, Any]) -> str:
    """Returns what a ledger has spent, in words."""
    spent, budget = book["spent"], book["budget"]
    text = f"epsilon {accounting.rounded_up(spent['epsilon'])} of {budget['epsilon']:g}"
    if spent["delta"]:
        text += f" at delta {accounting.rounded_up(spent['delta'])}"
    caveat = "" if spent["secret_noise"] else ", partly on noise that is not secret"
    return f"{text} is spent for each {book['protects']}{caveat}"
