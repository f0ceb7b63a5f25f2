"""The privacy ledger: an immutable record of releases, with an optional budget."""

import contextlib
import dataclasses
import functools
import math
import secrets
import typing
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors
from labeldp_jax.accounting import composition, foreign, lanes, records, traces
from labeldp_jax.accounting.events import DpEvent, Event
from labeldp_jax.accounting.gaussian import MIN_DELTA, check_delta
from labeldp_jax.accounting.guarantee import Guarantee, Neighbours, Unit
from labeldp_jax.accounting.moved_vote import MovedVoteEvent

if TYPE_CHECKING:
    import dp_accounting

# A kind comes before any that it is a case of.
_EVENTS = {kind.__name__: kind for kind in (MovedVoteEvent, *typing.get_args(Event))}


@dataclasses.dataclass(frozen=True)
class Budget:
    """A privacy budget: the largest (epsilon, delta) that a ledger or accountant may spend."""

    epsilon: float
    delta: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", errors.positive("epsilon", self.epsilon))
        object.__setattr__(self, "delta", errors.fraction("delta", self.delta))
        check_delta(self.delta)


def stored_budget(epsilon: float, delta: float) -> Budget:
    """Returns a budget from a file. A delta finer than our noise becomes the finest that holds."""
    return Budget(epsilon, max(delta, MIN_DELTA) if delta > 0 else delta)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """An immutable record of the noisy releases of one data set, which gives their guarantee.

    It can be passed through jit and saved in checkpoints. As a pytree it has one leaf,
    an array that encodes its fields, so a restored ledger states what was saved,
    whatever the template held. If that array has leading axes, as in a stack of states,
    the ledger is the total of its lanes, in which copies of one run count once.

    Pure events at delta 0, and Gaussian events alone, may be chosen after seeing
    earlier releases. For other mixtures, fix the list of events beforehand.

    >>> from labeldp_jax.accounting import DpEvent
    >>> ledger = Ledger("label", "replace-one", budget=Budget(1.0))
    >>> ledger.add(DpEvent(0.25), count=3, secret_noise=True).guarantee().epsilon
    0.75

    Attributes:
      protects: What may differ between neighbouring data sets.
      neighbours: How it may differ. Each event must hold under this relation.
      budget: If given, `add` refuses to pass it.
      entries: Each event with its number of repeats.
      secret_noise: Whether every release so far used a secret key.
    """

    protects: Unit
    neighbours: Neighbours
    budget: Budget | None = None
    entries: tuple[tuple[Event, int], ...] = ()
    secret_noise: bool = True
    _mark: records.Mark | None = dataclasses.field(
        default=records.Mark(), kw_only=True, compare=False, repr=False
    )

    # These are not fields. The functions below the class set them.
    _leaf = None  # The array that it was unflattened from.
    _static = None  # What the tree's structure says that this array holds.
    _charged_in = None  # A weak reference to the trace in which it was added to.

    def __post_init__(self) -> None:
        for name, kind in (("protects", Unit), ("neighbours", Neighbours)):
            if getattr(self, name) not in (choices := typing.get_args(kind)):
                raise errors.SettingsError(
                    f"{name} must be one of {choices}, got {getattr(self, name)!r}."
                )
        if self.protects == "label" and self.neighbours != "replace-one":
            raise errors.SettingsError("A change of one label is 'replace-one'.")
        for event, count in self.entries:
            errors.integer("count", count, 1)
            if not isinstance(event, Event):
                raise errors.SettingsError(
                    f"Cannot price {event!r}; describe it as a labeldp_jax.accounting "
                    "DpEvent, GaussianEvent or SampledGaussianEvent."
                )
            if self.neighbours == "replace-one" and not getattr(
                event, "replaces", True
            ):
                raise errors.SettingsError(
                    "This event is priced for add-remove, not for replace-one."
                )
        if self.budget is not None:
            cost = composition.composed_epsilon(self.entries, self.budget.delta)
            if not cost <= self.budget.epsilon:
                raise errors.BudgetExceededError(
                    f"This would bring epsilon to {cost:.6g} at delta "
                    f"{self.budget.delta:g}, past the budget of {self.budget.epsilon:g}."
                )

    def __repr__(self) -> str:
        """Returns the fields. It never raises, so that a tree of norms can be printed."""
        try:
            shown = [f"{name}={value!r}" for name, value in _public(self).items()]
        except errors.StorageError:
            shown = ["<unreadable>"]
        return f"Ledger({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        """Returns the fields, and the leaf if it has the axes of a vmap."""
        if not _is_batched(self):
            return _fields(self)
        stored = _read(self._leaf, self)
        kinds = stored[1] if stored else _kinds(self)
        static = _Static(_plain(_fields(self)), kinds, False, None, False)
        return _fields(self) | {"_leaf": self._leaf, "_static": static}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_mark": None} | state)

    def add(
        self,
        event: "Event | dp_accounting.DpEvent",
        *,
        secret_noise: bool,
        count: int = 1,
    ) -> "Ledger":
        """Returns a ledger that also records `count` releases of `event`.

        Call it before you make those releases.

        The event may be one of dp-accounting's: Gaussian, Laplace, randomized response,
        Poisson-sampled Gaussian, no-op, or a composition of those. It is read under
        this ledger's `neighbours`, so for "replace-one" a sum has sensitivity 2.

        Raises:
          BudgetExceededError: if the total would pass the budget.
          SettingsError: under vmap, scan or the like, where one call stands for
            many releases. Call it outside, with their `count`.
        """
        charged_in = traces.check_charge()
        count = errors.integer("count", count, 1)
        if isinstance(event, Event):
            charges = [(event, 1)]
        else:
            charges = foreign.converted(event, self.neighbours)
        ledger = self
        for part, times in charges:
            ledger = charge(
                ledger, part, secret_noise=secret_noise, count=times * count
            )
            vars(ledger)["_charged_in"] = charged_in
            # Two calls are two releases. Compiled code cannot name each, so it names none.
            mark = None if charged_in else ledger._mark
            vars(ledger)["_mark"] = mark and mark._replace(run=secrets.token_hex(8))
        return ledger

    def add_all(
        self, charges: Iterable[tuple[Event, int]], *, secret_noise: bool
    ) -> "Ledger":
        """Returns a ledger that also records each (event, count) pair of `charges`."""
        ledger = self
        for event, count in charges:
            ledger = ledger.add(event, count=count, secret_noise=secret_noise)
        return ledger

    def guarantee(self, delta: float | None = None) -> Guarantee:
        """Returns the guarantee of all the recorded releases together.

        Args:
          delta: Defaults to the budget's, or else to what the events declare,
            which is 0 for pure ones. Gaussian events need a delta above that.
        """
        if isinstance(self._leaf, jax.core.Tracer) and _is_batched(self):
            raise errors.SettingsError(
                "Return the stack from jit or scan, and call guarantee outside."
            )
        least = composition.least_delta(self.entries)
        if delta is None:
            delta = least if self.budget is None else self.budget.delta
        delta = errors.fraction("delta", delta)
        if delta != least:
            check_delta(delta)
        if not all(isinstance(event, DpEvent) for event, _ in self.entries):
            check_delta(delta - least)  # What is left for the Gaussian noise.
        epsilon = composition.composed_epsilon(self.entries, delta)
        if not epsilon < math.inf:
            raise errors.SettingsError(
                f"These releases have no finite epsilon at delta {delta:g}; "
                f"give a delta above {least:g}."
            )
        return Guarantee(
            self.protects, self.neighbours, epsilon, delta, self.secret_noise
        )


_FIELDS = tuple(field.name for field in dataclasses.fields(Ledger))


def _read_on_first_use(name: str) -> None:
    """Makes a field of an unflattened ledger come from its leaf, when it is first used.

    So no step waits for its result. A ledger that has the field never gets here.
    """

    def read(ledger: Ledger) -> object:
        assert ledger._static is not None
        stored = _read(ledger._leaf, ledger._static.ledger)
        vars(ledger).update(_fields(stored[0] if stored else ledger._static.ledger))
        return vars(ledger)[name]

    field = functools.cached_property(read)
    field.__set_name__(Ledger, name)
    setattr(Ledger, name, field)


for _name in _FIELDS:
    _read_on_first_use(_name)


def charge(
    ledger: Ledger,
    event: Event,
    *,
    secret_noise: bool,
    count: int = 1,
    run: str | None = None,
    kind: str | None = None,
) -> Ledger:
    """Returns a ledger that also records `count` releases of `event`.

    Unlike `Ledger.add`, it trusts the caller that no JAX trace repeats the release.

    Args:
      run: For a ledger that goes into a state, a public name of the releases. A stack
        of states is charged for each different one.
      kind: The settings that made them; by default, the event. See `lane_kinds`.
    """
    count = errors.integer("count", count, 1)
    counts: dict[Event, int] = {}
    for known, n in (*ledger.entries, (event, count)):
        counts[known] = counts.get(known, 0) + n
    charged = dataclasses.replace(
        ledger,
        entries=tuple(counts.items()),
        secret_noise=ledger.secret_noise and bool(secret_noise),
    )
    vars(charged)["_charged_in"] = ledger._charged_in
    if run is not None:
        vars(charged)["_mark"] = records.Mark(
            kind=records.digest(repr(event) if kind is None else kind),
            run=records.digest(run),
            parent=_record(ledger).identity,
            text=records.digest(_record(charged).text),
            entry=list(counts).index(event),
            repeats=count,
        )
    leaf = ledger._leaf
    if isinstance(leaf, jax.core.Tracer):
        if _kinds(ledger):
            raise errors.SettingsError(
                "Return the stack from jit, and add to its ledger outside."
            )
        # Only the running program sees whether the leaf holds what was added to.
        leaf = records.rewritten(leaf, _record(ledger), _record(charged))
        vars(charged)["_leaf"] = leaf
    elif _holds_copies(ledger):
        copies = vars(ledger)["_leaf"].shape[:-1]
        vars(charged)["_leaf"] = jnp.tile(_write(charged), (*copies, 1))
    return charged


def blank(protects: Unit, neighbours: Neighbours) -> Ledger:
    """Returns the ledger of a template, which states nothing until one is restored into it."""
    zeros = jnp.zeros(records.BLOCK, jnp.uint8)
    return jax.tree.unflatten(jax.tree.structure(Ledger(protects, neighbours)), [zeros])


def stack(ledgers: Sequence[Ledger]) -> Ledger:
    """Returns the ledger whose lanes are `ledgers`, and whose fields are their total."""
    if any(isinstance(one._leaf, jax.core.Tracer) for one in ledgers):
        raise errors.SettingsError("Call stack outside jit, vmap and scan.")
    if any(map(_is_batched, ledgers)):
        raise errors.SettingsError("One of these is a stack already; unstack it first.")
    arrays = jax.tree.leaves(ledgers)
    if not any(map(np.any, jax.device_get(arrays))):  # A stack of templates is one too.
        return jax.tree.unflatten(jax.tree.structure(ledgers[0]), [jnp.stack(arrays)])
    length = max(len(_write(one)) for one in ledgers)
    leaf = np.stack([records.write(_record(one), length) for one in ledgers])
    _read(leaf, ledgers[0])  # It refuses lanes that have no total.
    structure = jax.tree.structure(_plain(_fields(ledgers[0])))
    return jax.tree.unflatten(structure, [jnp.asarray(leaf)])


def lane_kinds(ledger: Ledger) -> tuple[lanes.Kinds, jax.Array]:
    """Returns the kinds of run in a stack, and bool[kinds] that is true at this lane's.

    It is for a step under vmap. Both are empty unless the lanes differ in kind.
    """
    kinds = _kinds(ledger)
    if len(kinds) < 2:
        return (), jnp.zeros(0, bool)
    lanes.check_kinds(kinds)
    leaf = vars(ledger)["_leaf"]
    return kinds, jnp.stack([records.is_kind(leaf, kind) for kind, _ in kinds])


@dataclasses.dataclass(frozen=True)
class _Static:
    """A ledger's part of a tree's structure.

    Attributes:
      ledger: The fields, for traced code, which cannot read the leaf.
      kinds: If the fields are the total of several runs, the kinds of those.
      unsettled: Whether it was added to under a trace that it has not yet left.
      charged_in: That trace.
      traced: Whether this describes the result of a traced function, whose leaf
        need not be fetched to learn what it holds. Any other may be a template.
    """

    ledger: Ledger
    kinds: lanes.Kinds
    unsettled: bool
    charged_in: weakref.ref | None = dataclasses.field(compare=False)
    traced: bool = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        """Returns what JAX shows when two structures differ."""
        state = ", added to under a trace" if self.unsettled else ""
        return (
            f"<{self.ledger!r}{state}; to stack states whose ledgers differ, use "
            "labeldp_jax.methods.stack>"
        )


def _fields(ledger: Ledger) -> dict[str, Any]:
    return {name: getattr(ledger, name) for name in _FIELDS}


def _public(ledger: Ledger) -> dict[str, Any]:
    return {name: getattr(ledger, name) for name in _FIELDS if name != "_mark"}


def _kinds(ledger: Ledger) -> lanes.Kinds:
    return ledger._static.kinds if ledger._static else ()


def _holds_copies(ledger: Ledger) -> bool:
    """Tells whether the leaf has leading axes, and is not known to hold several runs."""
    if not _is_batched(ledger):
        return False
    stored = _read(ledger._leaf, ledger)
    return not (stored[1] if stored else _kinds(ledger))


def _is_batched(ledger: Ledger) -> bool:
    return getattr(ledger._leaf, "ndim", 0) > 1


def _is_donated(leaf: object) -> bool:
    return _is_concrete(leaf) and isinstance(leaf, jax.Array) and leaf.is_deleted()


def _is_concrete(leaf: object) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | list)
    return is_array and not isinstance(leaf, jax.core.Tracer)


def _record(ledger: Ledger) -> records.Record:
    entries = []
    for event, count in ledger.entries:
        kind = next(kind for kind in _EVENTS.values() if isinstance(event, kind))
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        numbers = {name: getattr(event, name) for name in names}
        entries.append([kind.__name__, numbers, count])
    budget = ledger.budget and dataclasses.asdict(ledger.budget)
    content = _public(ledger) | {"budget": budget, "entries": entries}
    return records.Record.of(content, ledger._mark)


def _write(ledger: Ledger) -> np.ndarray:
    return records.write(_record(ledger))


def _parsed(record: records.Record, expected: Ledger) -> Ledger:
    """Returns the ledger in a record. One that equals `expected` is not priced again."""
    if record.text == _record(expected).text:
        return _plain(_fields(expected), record.mark)
    stored = record.content()
    return Ledger(
        stored["protects"],
        stored["neighbours"],
        stored["budget"] and stored_budget(**stored["budget"]),
        tuple((_EVENTS[kind](**numbers), n) for kind, numbers, n in stored["entries"]),
        stored["secret_noise"],
        _mark=record.mark,
    )


def _read(
    leaf: jax.Array | np.ndarray | None, expected: Ledger
) -> tuple[Ledger, lanes.Kinds] | None:
    """Returns what `leaf` holds, if it has values: a ledger, or a total and its kinds of run.

    A total keeps the least budget of its lanes, though it may be past that.
    """
    if leaf is None or not _is_concrete(leaf) or _is_donated(leaf):
        return None
    stored = lanes.distinct(records.read(leaf))
    ledgers = [_parsed(record, expected) for record in stored]
    if len(ledgers) == 1:
        return ledgers[0], ()
    if len({(one.protects, one.neighbours) for one in ledgers}) > 1:
        raise errors.StorageError(
            "These ledgers protect different things, so they have no total."
        )
    runs = [lanes.Lane(r, one.entries) for r, one in zip(stored, ledgers, strict=True)]
    budgets = [one.budget for one in ledgers if one.budget]
    total = _fields(ledgers[0]) | {
        "budget": min(budgets, key=dataclasses.astuple, default=None),
        "entries": lanes.total(runs),
        "secret_noise": all(one.secret_noise for one in ledgers),
    }
    return _plain(total), tuple(dict.fromkeys(run.kind for run in runs))


def _flatten(ledger: Ledger) -> tuple[list[tuple[object, object]], _Static]:
    leaf = ledger._leaf
    if "_leaf" not in vars(ledger) or (_is_donated(leaf) and not _is_batched(ledger)):
        leaf = jax.device_put(_write(ledger))
    static = _Static(
        ledger._static.ledger if ledger._static else _plain(_fields(ledger)),
        _kinds(ledger),
        unsettled=ledger._charged_in is not None,
        charged_in=ledger._charged_in,
        traced=isinstance(leaf, jax.core.Tracer) or traces.is_jit_preparing_outputs(),
    )
    return [(jax.tree_util.GetAttrKey("record"), leaf)], static


def _plain(fields: Mapping[str, object], mark: records.Mark | None = None) -> Ledger:
    """Returns a ledger of these fields, without pricing them again."""
    plain = object.__new__(Ledger)
    vars(plain).update(fields, _mark=mark)
    return plain


def _unflatten(static: _Static, leaves: Iterable[jax.Array]) -> Ledger:
    (leaf,) = leaves
    if not static.traced:
        # JAX puts anything in a tree's leaves, so damage is reported on reading.
        with contextlib.suppress(errors.StorageError):
            if stored := _read(leaf, static.ledger):
                # Runs that differ only in their marks share their compiled code.
                plain = _plain(_fields(stored[0]))
                static = dataclasses.replace(static, ledger=plain, kinds=stored[1])
    charged_in = static.charged_in
    if charged_in and charged_in() not in list(traces.active()):
        # A compiled function does not run `add` again, so each caller is checked.
        charged_in = traces.check_charge()
    ledger = object.__new__(Ledger)
    vars(ledger).update(_leaf=leaf, _static=static, _charged_in=charged_in)
    return ledger


def _to_state_dict(ledger: Ledger) -> dict[str, jax.Array]:
    return {"record": jax.tree.leaves(ledger)[0]}


def _from_state_dict(template: Ledger, state: object) -> Ledger:
    if not (isinstance(state, dict) and "record" in state):
        raise errors.StorageError(
            "This checkpoint holds no ledger. Restore it into a template with "
            "ledger=None, and add its releases to a new Ledger."
        )
    return jax.tree.unflatten(jax.tree.structure(template), [state["record"]])


jax.tree_util.register_pytree_with_keys(Ledger, _flatten, _unflatten)
flax.serialization.register_serialization_state(
    Ledger, _to_state_dict, _from_state_dict
)
