"""Secret labels behind a privacy accountant, with parallel composition over disjoint rows.

Every method reads labels through `PrivateLabels`, where paying for a row and drawing its
noise are one call.
"""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, NamedTuple, NoReturn, Self, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import accounting, array_ops, errors, mechanisms, randomness
from labeldp_jax.accounting.ledger import charge
from labeldp_jax.base import Json
from labeldp_jax.runtime import hosts

Draw = Callable[[jax.Array], np.ndarray | jax.Array]
"""Maps a secret key to a release."""


class Events(NamedTuple):
    """The privacy events of all the releases that read one row.

    Attributes:
      charges: Each event, with its number of repeats.
      apart: Whether every row has noise of its own, which matters for group privacy.
    """

    charges: tuple[tuple[accounting.Event, int], ...]
    apart: bool = False

    @classmethod
    def of(cls, *used: mechanisms.Mechanism) -> "Events":
        """Returns the events of one release by each mechanism."""
        charges = tuple((mechanism.event, 1) for mechanism in used)
        return cls(charges, all(map(mechanisms.is_local, used)))

    def then(self, other: "Events") -> "Events":
        """Returns the events of both."""
        return Events(self.charges + other.charges, self.apart and other.apart)

    def is_only(self, kind: type) -> bool:
        """Tells whether all its events are of this kind."""
        return all(isinstance(event, kind) for event, _ in self.charges)


class PrivateLabels:
    """Holds secret labels, and charges each row for the noisy releases that read it.

    A changed label affects only the releases that its row was in, so the guarantee is
    that of the row that paid most. Two releases of disjoint rows at epsilon 1 cost 1.

    >>> labels = PrivateLabels(np.arange(100) % 2, randomness.secret_key())
    >>> rr = mechanisms.RandomizedResponse(epsilon=1.0, num_classes=2)
    >>> first = labels.release("first", rr, np.arange(50))
    >>> second = labels.release("second", rr, np.arange(50, 100))
    >>> print(labels.guarantee())
    epsilon = 1, delta = 0 for each label (replace-one)

    The rows of a release may be chosen by public features and by earlier releases, but
    never by the labels. Pure epsilons are simply added up, and a row can get pure or Gaussian
    noise but not both, since tighter sums need all releases to be fixed beforehand. It runs on
    the host, outside jit and vmap. A copy of it is the object itself, so no charge is lost.

    Args:
      labels: int[rows] of classes from 0, or float[rows] of numbers.
      noise_key: A fresh `secret_key()`. Any other key makes the releases repeatable and
        marks the guarantee as not secret.
      budget: If given, no row may pay more, and this is the guarantee. Give one if earlier
        releases decide how many more there are, or how much noise they get.

    Attributes:
      releases: What `release` and `release_sums` have returned, by name.
    """

    # A caller who reordered their array would move labels to rows that have not paid.
    _copies_labels: ClassVar[bool] = True
    # Another party answers, so a method should ask in few rounds, and only of whole bags.
    is_remote: ClassVar[bool] = False

    def __init__(
        self,
        labels: ArrayLike,
        noise_key: jax.Array,
        *,
        budget: accounting.Budget | None = None,
    ) -> None:
        self._labels = np.array(labels) if self._copies_labels else np.asarray(labels)
        self._noise_key = noise_key
        self._budget = budget
        self._names: set[str] = set()
        # Rows that were in the same releases share an account.
        self._accounts = [Events((), apart=True)]
        self._account_of = np.zeros(len(self._labels), np.int32)
        self.releases: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._labels)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise errors.SettingsError(
            "PrivateLabels cannot be pickled, since a copy would spend apart from it."
        )

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the budget if there is one, and else what the dearest row has paid so far.

        With other noise, a procedure that decides as it goes could have spent all of its
        budget. So what it happened to spend does not prove a smaller epsilon.

        Args:
          delta: Without a budget, the delta at which to price Gaussian noise.
        """
        if (budget := self._budget) is not None:
            if delta not in (None, budget.delta):
                raise errors.SettingsError(
                    "The budget has a delta; leave this one out."
                )
            is_secret = randomness.is_secret(self._noise_key)
            return accounting.Guarantee(
                "label", "replace-one", budget.epsilon, budget.delta, is_secret
            )
        each = [self._priced(events, delta) for events in self._accounts]
        dearest = max(each, key=lambda guarantee: guarantee.epsilon or 0.0)
        return dataclasses.replace(dearest, delta=max(one.delta or 0.0 for one in each))

    def release(
        self,
        name: str,
        mechanism: mechanisms.Randomizer
        | mechanisms.NumberRandomizer
        | mechanisms.Totals
        | mechanisms.GridCounts,
        rows: np.ndarray | None = None,
        *public: np.ndarray,
        above: float | None = None,
    ) -> np.ndarray:
        """Charges `rows` for the mechanism, and returns its release of their labels.

        Args:
          name: Tells this release from the others. A second call with the same name is a
            second release, with new noise and a new charge.
          mechanism: A randomizer, which gives [len(rows), ...], or a mechanism of totals.
          rows: int[n] of distinct rows; by default, all.
          *public: The mechanism's further inputs, each [n, ...]: a prior, clusters or
            features.
          above: For labels that are numbers and a mechanism of two classes: it gets the class 1
            for a label above this public value, and else 0.

        Raises:
          BudgetExceededError: before any noise is drawn, if a row would pass the budget.
        """
        num_classes = getattr(mechanism, "num_classes", None)
        if above is not None and (num_classes != 2 or np.ndim(above)):
            raise errors.SettingsError(
                "above is one number, for a mechanism of two classes."
            )
        if above is None and num_classes is not None:
            _check_classes(self._labels, num_classes)

        def draw(key: jax.Array, labels: np.ndarray) -> np.ndarray | jax.Array:
            if above is not None:
                labels = (labels > above).astype(np.int32)
            if mechanisms.is_local(mechanism):
                return mechanisms.randomize_rows(mechanism, key, labels, *public)
            # Its fields go into the report, so it must not keep what it has seen.
            central = cast(mechanisms.Totals, copy.copy(mechanism))
            return central.release(key, labels, *public)

        return self._release(name, mechanism, rows, draw, public, above)

    def release_sums(
        self,
        name: str,
        mechanism: mechanisms.Sums,
        rows: np.ndarray | None,
        summands: Callable[[np.ndarray], Iterable[mechanisms.Summand]],
    ) -> np.ndarray:
        """Charges `rows`, and returns float[sums] of noisy sums over their labels.

        `summands` maps their labels to `Summand`s, in which a row's value may depend on
        no label but its own.
        """

        def draw(key: jax.Array, labels: np.ndarray) -> np.ndarray:
            return mechanism.release(key, summands(labels))

        return self._release(name, mechanism, rows, draw, ())

    def once(self, name: str, compute: Callable[[], ArrayLike]) -> np.ndarray:
        """Returns `compute()`, a public choice that a release depends on, such as its rows.

        Under `fit` the choice is stored, so that a resumed run finds the same one.
        """
        return np.asarray(compute())

    def with_the_next(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for releases that nothing uses until a further one has been made.

        Another party can then be asked for them all in one round.
        """
        return contextlib.nullcontext()

    def _release(
        self,
        name: str,
        mechanism: mechanisms.Mechanism,
        rows: np.ndarray | None,
        draw: Callable[[jax.Array, np.ndarray], np.ndarray | jax.Array],
        public: tuple[np.ndarray, ...],
        above: float | None = None,
    ) -> np.ndarray:
        if self._labels.ndim != 1:
            raise errors.DataError(
                f"Give one label for each row; got the shape {self._labels.shape}. Each "
                "further column would be a further release."
            )
        rows = None if rows is None else np.array(rows)
        is_read = self._is_among(rows)
        public = tuple(map(np.asarray, public))
        described = _described(mechanism, rows, public)
        if above is not None:
            described["above"] = float(above)
        self._charge(Events.of(mechanism), is_read)
        name = self._new_name(name)
        # If a key is used again, one noise on two different totals would cancel.
        use = f"{name} {json.dumps(described, sort_keys=True)} {array_ops.digest(*public)}"
        key = randomness.named_key(self._noise_key, use)
        labels = self._labels if rows is None else self._labels[rows]
        self.releases[name] = self._draw(name, described, lambda: draw(key, labels))
        return self.releases[name]

    def _new_name(self, name: str) -> str:
        """Returns `name`, with a number after it if it was used before."""
        numbered = (f"{name} ({number})" for number in range(2, len(self._names) + 2))
        name = next(n for n in (name, *numbered) if n not in self._names)
        self._names.add(name)
        return name

    def _is_among(self, rows: np.ndarray | None) -> np.ndarray:
        """Returns bool[all rows]. A row that stood twice would move a total twice as far."""
        if rows is None:
            return np.ones(len(self), bool)
        is_valid = rows.ndim == 1 and rows.dtype.kind in "iu" and len(rows)
        if not is_valid or rows.min() < 0 or rows.max() >= len(self):
            raise errors.SettingsError(
                f"Give one or more rows, as a vector of integers below {len(self)}."
            )
        times = np.bincount(rows, minlength=len(self))
        if times.max() > 1:
            raise errors.SettingsError("A release must name each of its rows once.")
        return times > 0

    def _charge(self, events: Events, is_read: np.ndarray) -> None:
        accounts = [
            *self._accounts,
            *(before.then(events) for before in self._accounts),
        ]
        account_of = self._account_of + len(self._accounts) * is_read
        # Keeping only the accounts in use stops their number from doubling each time.
        is_used = np.bincount(account_of, minlength=len(accounts)) > 0
        accounts = [accounts[number] for number in np.flatnonzero(is_used)]
        self._check_affordable([events for events in accounts if events.charges])
        self._accounts = accounts
        self._account_of = (is_used.cumsum(dtype=np.int32) - 1)[account_of]

    def _priced(self, events: Events, delta: float | None) -> accounting.Guarantee:
        """Returns the guarantee of one account. Only Gaussian noise is priced at `delta`."""
        is_secret = randomness.is_secret(self._noise_key)
        ledger = accounting.Ledger("label", "replace-one", secret_noise=is_secret)
        for event, count in events.charges:
            ledger = charge(ledger, event, count=count, secret_noise=is_secret)
        return ledger.guarantee(None if events.is_only(accounting.DpEvent) else delta)

    def _check_affordable(self, accounts: list[Events]) -> None:
        """Raises if one of these accounts cannot be priced, or is past the budget."""
        hosts.check_alone("PrivateLabels")
        check_unmixed(accounts)
        if (budget := self._budget) is None:
            return
        for events in accounts:
            spent = self._priced(events, budget.delta)
            assert spent.epsilon is not None and spent.delta is not None
            if spent.epsilon > budget.epsilon or spent.delta > budget.delta:
                raise errors.BudgetExceededError(
                    f"This would bring epsilon to {spent.epsilon:.6g} at delta "
                    f"{spent.delta:g}, past the budget of {budget.epsilon:g} at {budget.delta:g}."
                )

    def _draw(
        self, name: str, about: Mapping[str, object], draw: Callable[[], ArrayLike]
    ) -> np.ndarray:
        """Returns a release that has been paid for. `about` describes its noise."""
        return np.asarray(draw())


def check_unmixed(accounts: list[Events]) -> None:
    """Raises unless each account has only pure or only Gaussian noise, which adds up adaptively."""
    for events in accounts:
        if not any(map(events.is_only, (accounting.DpEvent, accounting.GaussianEvent))):
            raise errors.SettingsError(
                "A row can get pure or Gaussian noise, but not both. A Ledger prices such a "
                "mixture, if it is fixed beforehand."
            )


def _described(
    mechanism: mechanisms.Mechanism,
    rows: np.ndarray | None,
    public: tuple[np.ndarray, ...],
) -> Json:
    """Returns a release's noise and rows as JSON, which a resumed run must find unchanged."""
    described = mechanisms.describe(mechanism)
    over = getattr(mechanism, "over", None)
    if rows is not None:
        described["rows"] = array_ops.digest(
            rows, *public if over == "clusters" else ()
        )
    if over == "features":
        described["columns"] = public[0].shape[1]
    return described


def _check_classes(labels: np.ndarray, num_classes: int) -> None:
    is_whole = labels.ndim == 1 and labels.dtype.kind in "iu" and len(labels)
    if not is_whole or labels.min() < 0 or labels.max() >= num_classes:
        raise errors.DataError(
            f"The labels must be a vector of integers from 0 to {num_classes - 1}."
        )
