"""The ledger file: what all runs on one data set have spent, against a budget."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterable
from pathlib import Path

from labeldp_jax import accounting, errors, storage
from labeldp_jax.accounting.ledger import stored_budget
from labeldp_jax.app.run import accounts
from labeldp_jax.app.run.folders import PathLike
from labeldp_jax.app.run.ids import Ids
from labeldp_jax.app.run.people import People
from labeldp_jax.base import Arrays, Json
from labeldp_jax.data.tables import files, giveaways
from labeldp_jax.refusals import NOTHING, Allowed

# The units that a guarantee for each unit also protects.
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

Entry = Json
"""One release in a ledger: its guarantee, and what tells it from others."""


def _ledger(contents: Json, events: Iterable[accounting.Event]) -> accounting.Ledger:
    """Returns the `Ledger` of a file's `contents`, with an event for each of its releases."""
    return accounting.Ledger(
        contents["protects"],
        contents["neighbours"],
        entries=tuple((event, 1) for event in events),
        secret_noise=all(e.get("secret_noise") for e in contents["releases"].values()),
    )


def _spent(contents: Json, entries: list[Entry], rule: str) -> accounting.Guarantee:
    """Returns the guarantee of releases that were each chosen after the earlier ones.

    Two rules are known to hold then: plain sums, and for Gaussian noise alone the sum of
    mu squared (Smith and Thakurta, 2022). Each may use up the whole delta, so a ledger that
    chose between them after seeing a result would hold only at twice its delta.
    """
    stated = [accounting.DpEvent(e["epsilon"], e["delta"]) for e in entries]
    summed = _ledger(contents, stated).guarantee()
    if rule != "gaussian" or len(entries) <= 1:
        return summed
    noises = [accounting.GaussianEvent(1.0, e["mu"]) for e in entries]
    composed = _ledger(contents, noises).guarantee(summed.delta)
    return min(summed, composed, key=lambda guarantee: guarantee.epsilon or 0.0)


def _total(spent: accounting.Guarantee) -> Json:
    return {name: getattr(spent, name) for name in ("epsilon", "delta", "secret_noise")}


def _secret_column(name: str, entry: Entry) -> str | None:
    """Returns a release's label column. Before version 3, only a series' name told it."""
    return entry.get("label", name.rpartition(" by ")[0] or None)


def _people(entry: Entry) -> People:
    return People(entry.get("group"), **entry.get("people") or {})


def hides_presence(entry: Entry) -> bool:
    """Tells whether a release was an answer that kept secret who is in the table."""
    return entry.get("absent") is not None


def _contradictions(charged: Entry, entry: Entry) -> list[str]:
    """Returns the fields in which `entry` is not the release that was `charged`."""
    exempt = [field for field in _SINCE_VERSION_2 if field not in charged]
    exempt.append("unprotected")
    if entry.get("command") == "train" and entry["epsilon"] <= charged["epsilon"]:
        exempt += ["epsilon", "group"]  # A resume may be described better than it was.
    return [f for f in entry if f not in exempt and charged.get(f) != entry[f]]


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

    def stored(self) -> Json:
        """Returns the file's contents, or nothing if the ledger is new."""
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

    def _read(self, guarantee: accounting.Guarantee) -> Json:
        """Returns the file's contents, or those of a new ledger in the guarantee's unit."""
        if not self.path.exists():
            if self.budget is None:
                raise errors.StorageError(
                    f"There is no ledger at {self.path}. To start one, give its "
                    "total, as in --budget 4."
                )
            unit = {"protects": guarantee.protects, "neighbours": guarantee.neighbours}
            return {**unit, "budget": dataclasses.asdict(self.budget), "releases": {}}
        contents = storage.read_json(self.path, "ledger")
        asked = self.budget and dataclasses.asdict(self.budget)
        if asked is not None and contents["budget"] != asked:
            raise errors.SettingsError(
                f"{self.path} has the budget {contents.get('budget')}, which cannot "
                "change. Leave out --budget."
            )
        return contents

    def _rule(self, contents: Json, entry: Entry) -> str:
        """Returns the ledger's rule. The user or else its first release fixes that for good."""
        entries = contents["releases"].values() or [entry]
        is_gaussian = all(other.get("mu") for other in entries)
        default = "gaussian" if is_gaussian else "sum"
        rule = contents.get("composition") or self.rule or default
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
        self,
        name: str,
        guarantee: accounting.Guarantee,
        fields: Json,
        ids: Ids | None = None,
    ) -> Json:
        """Returns the file's contents with the release `name` in them, writing nothing.

        A name that is there already is the same release, and costs nothing more.

        Args:
          fields: What the release's entry holds beside the guarantee.
          ids: The rows that pay for it; by default, everyone does.

        Raises:
          BudgetExceededError: if the total would pass the budget.
        """
        return self._priced(name, guarantee, fields, ids)[0]

    def _priced(
        self, name: str, guarantee: accounting.Guarantee, fields: Json, ids: Ids | None
    ) -> tuple[Json, Arrays | None]:
        """Returns what `priced` does, and any rows of the release that must be stored."""
        if guarantee.protects is None:
            raise errors.SettingsError(
                "A method without a guarantee cannot go in a ledger."
            )
        contents = self._read(guarantee)
        entry = dataclasses.asdict(guarantee) | fields
        try:
            self._check_unit(contents, name, entry)
            rule = self._rule(contents, entry)
            releases = contents["releases"]
            may_be_by_id = name not in releases or "ids" in releases[name]
            self._add(contents, name, entry)
            if ids is not None and ids.table is not None:
                releases[name]["has_fingerprints"] = True
            rows_of = accounts.stored(self.path, releases)
            if ids is not None and may_be_by_id:
                accounts.enter(contents, rows_of, name, ids)
            spent = _spent(contents, accounts.of_the_dearest(contents, rows_of), rule)
            checked, doubtful = spent, accounts.with_fingerprints(releases)
            # A partner sees a refusal, and fingerprints may follow the labels. So for an answer,
            # the releases that have them count for everyone.
            if doubtful and entry.get("command") == "answer":
                kept = {n: rows for n, rows in rows_of.items() if n not in doubtful}
                checked = _spent(
                    contents, accounts.of_the_dearest(contents, kept), rule
                )
            budget = stored_budget(**contents["budget"])
        except (KeyError, TypeError, AttributeError) as error:
            raise errors.StorageError(
                f"{self.path} is damaged ({error}). Restore a copy."
            ) from error
        epsilon, delta = checked.epsilon, checked.delta
        assert epsilon is not None and delta is not None
        if epsilon > budget.epsilon or delta > budget.delta:
            raise errors.BudgetExceededError(
                f"This would bring {self.path.name} to epsilon {epsilon:.6g} and "
                f"delta {delta:g}, past its budget of {budget.epsilon:g} and "
                f"{budget.delta:g}. Nothing was released."
            )
        total = _total(spent)
        contents |= storage.header("ledger") | {"composition": rule, "spent": total}
        return contents, None if ids is None else rows_of.get(name)

    def _check_unit(self, contents: Json, name: str, entry: Entry) -> None:
        """Raises unless the release protects what the ledger counts epsilon for."""
        unit, neighbours = contents["protects"], contents["neighbours"]
        if unit not in _COVERS[entry["protects"]] or neighbours != entry["neighbours"]:
            raise errors.SettingsError(
                f"{self.path} counts epsilon for each {unit} ({neighbours}), "
                "which this release does not protect."
            )
        others = [e for n, e in contents["releases"].items() if n != name]
        # The ids of any other release show who is in the table, and the total would pass that on.
        if any(hides_presence(other) != hides_presence(entry) for other in others):
            raise errors.SettingsError(
                f"Answers with --absent need a ledger of their own, and {self.path.name} would "
                "mix them with other releases."
            )
        if unit in accounts.OF_PEOPLE:
            self._check_people(_people(entry), map(_people, others))

    def _add(self, contents: Json, name: str, entry: Entry) -> None:
        """Puts `entry` into `contents`, or checks it against the one of that name."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        charged = contents["releases"].setdefault(name, {"date": now, **entry})
        if changed := _contradictions(charged, entry):
            raise errors.SettingsError(
                f"{self.path} has these rows under another {changed[0]} "
                f"({charged.get(changed[0])}). "
                "Repeat the settings; or leave out --id, and pay for a new release."
            )
        if "unprotected" in entry:  # A series may gain columns.
            columns = {*charged.get("unprotected", ()), *entry["unprotected"]}
            charged["unprotected"] = sorted(columns)

    def _check_people(self, people: People, earlier: Iterable[People]) -> None:
        """Raises unless all the releases mean the same by "a person"."""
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

    def write(self, contents: Json) -> None:
        """Stores the ledger. Hold the lock since it was read."""
        is_private = any(_people(entry).ids for entry in contents["releases"].values())
        storage.write_json(self.path, "ledger", contents, private=is_private)

    def record(
        self, name: str, guarantee: accounting.Guarantee, fields: Json, ids: Ids | None
    ) -> Json:
        """Stores what `priced` returns, and returns it too. Hold the lock."""
        contents, rows = self._priced(name, guarantee, fields, ids)
        if rows is not None:
            storage.write_arrays(accounts.path_of(self.path, name), rows, private=True)
        self.write(contents)
        return contents

    def charge(
        self,
        name: str,
        guarantee: accounting.Guarantee,
        fields: Json,
        ids: Ids | None = None,
    ) -> Json:
        """Records a release before it is drawn. Returns the totals, which may be shared."""
        with self.locked():
            return public_totals(self.record(name, guarantee, fields, ids))

    def summary(self) -> Json:
        """Returns the totals, the epsilon that is left, and who paid for each release."""
        contents = storage.read_json(self.path, "ledger")
        releases, rule = contents["releases"], contents.get("composition") or "sum"
        rows_of = accounts.stored(self.path, releases)
        spent = _spent(contents, accounts.of_the_dearest(contents, rows_of), rule)
        for_all = [entry for name, entry in releases.items() if name not in rows_of]
        budget = contents["budget"]["epsilon"]
        fields = "date", "command", "label", "epsilon", "delta"
        return {
            "protects": contents["protects"],
            "budget": contents["budget"],
            "spent": _total(spent),
            "left": max(budget - (spent.epsilon or 0.0), 0.0),
            "left_for_new_ids": budget
            - (_spent(contents, for_all, rule).epsilon or 0.0),
            "releases": [
                {field: entry.get(field) for field in fields}
                | {"ids": len(rows_of[name]["ids"]) if name in rows_of else None}
                for name, entry in releases.items()
            ],
        }

    def amend(self, name: str, **fields: object) -> None:
        """Sets fields, other than the cost, of the release `name`. Hold the lock."""
        contents = self.stored()
        contents["releases"][name] |= fields
        self.write(contents)

    def claim(self, name: str, release: str, digest: str | None) -> None:
        """Ties the charge `name` to one draw of its `release`, before anything uses that.

        Args:
          digest: Tells the draw from any other. None only asks whether one may be made.

        Raises:
          StorageError: if a copy of the run's private folder has made that draw.
        """
        with self.locked():
            contents = storage.read_json(self.path, "ledger")
            if name not in contents["releases"]:
                raise errors.StorageError(f"{self.path} has lost this run's charge.")
            digests = contents["releases"][name].setdefault("drawn", {})
            if digests.get(release, digest) != digest:
                raise errors.StorageError(
                    f"A copy of this private folder has drawn the noise that {self.path} "
                    "was charged for. Resume that copy; or choose a new private folder, "
                    "which spends epsilon again."
                )
            if digest is not None and release not in digests:
                digests[release] = digest
                self.write(contents)


def public_totals(contents: Json) -> Json:
    """Returns a ledger's unit, its budget and what is `spent`, in a form that may be shared.

    Fingerprints decide who pays for a release, and they cover columns that may follow the labels.
    So where they had a say, `spent` is a bound that holds whatever they said: the total if
    everyone had paid for every release, or else the budget.
    """
    totals = {field: contents[field] for field in ("protects", "spent", "budget")}
    entries = [*contents["releases"].values()]
    if len(entries) == 1 or not accounts.with_fingerprints(contents["releases"]):
        return totals
    most = _spent(contents, entries, contents["composition"])
    assert most.epsilon is not None and most.delta is not None
    budget = stored_budget(**contents["budget"])
    # A Gaussian epsilon holds only at its own delta.
    is_within = most.epsilon <= budget.epsilon and most.delta <= budget.delta
    bound = {
        "epsilon": most.epsilon if is_within else budget.epsilon,
        "delta": min(most.delta, budget.delta),
    }
    return totals | {"spent": totals["spent"] | bound, "is_bound": True}


def balance(totals: Json) -> str:
    """Returns what a ledger has spent, in words, from its `public_totals` or its summary."""
    spent, budget = totals["spent"], totals["budget"]
    text = f"epsilon {accounting.rounded_up(spent['epsilon'])} of {budget['epsilon']:g}"
    if spent["delta"]:
        text += f" at delta {accounting.rounded_up(spent['delta'])}"
    caveat = ", or less" if totals.get("is_bound") else ""
    if not spent["secret_noise"]:
        caveat += ", partly on noise that is not secret"
    return f"{text} is spent for each {totals['protects']}{caveat}"
