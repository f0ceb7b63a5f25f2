"""The privacy accountant: a filter whose state is arrays, for use in jit, scan and vmap."""

import dataclasses
import hashlib
import math
from fractions import Fraction
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from labeldp_jax import errors, randomness
from labeldp_jax.accounting import filters, units
from labeldp_jax.accounting.events import (
    Charges,
    DpEvent,
    Event,
    GaussianEvent,
    Priced,
    charges_of,
)
from labeldp_jax.accounting.guarantee import Guarantee, Neighbours, Unit
from labeldp_jax.accounting.ledger import Budget, Ledger

_FORMAT = "labeldp_jax.account 1"

# In float64, epsilon / n can be a last bit too large for n of them to fit. A price is
# read as the real number that it stands for, to within two such roundings.
_AS_MEANT = 1 - Fraction(1, 2**51)
_MOST_SPENT = 1 + 2**-48  # So an account can hold this much of its limit, rounded up.


class _HasEvent(Protocol):
    @property
    def event(self) -> Event: ...


class Answered(Protocol):
    """The part of `mechanisms.Answers` that decides their cost."""

    @property
    def from_teachers(self) -> ArrayLike: ...


Rule = Priced | _HasEvent | Event


class Account(NamedTuple):
    """The state of an `Accountant`: how much of its privacy budget is left.

    It is a pytree of four small arrays, which only the accountant's methods should
    read.

    Attributes:
      left: What remains of the budget, as an exact whole number of tiny units.
      overdrawn: Whether anything was spent that could not be afforded.
      secret_noise: Whether every release so far used a secret key.
      terms: A digest of the accountant's settings, which no other accountant accepts.
    """

    left: jax.Array
    overdrawn: jax.Array
    secret_noise: jax.Array
    terms: jax.Array


@dataclasses.dataclass(frozen=True)
class Accountant:
    """A privacy accountant that keeps a sequence of noisy releases within a fixed budget.

    It is a privacy filter: the guarantee holds even if each release, and the moment to
    stop, is chosen after seeing the earlier ones. Its state is an `Account`.

    Its methods are pure, and all but `guarantee` work under jit, scan and vmap. Under
    vmap each element of the batch is a separate account. The argument `rule` is what is
    being paid for: an aggregator, a randomizer or an event. Its cost is computed while
    JAX traces, so close over it or make it a static argument.

    >>> from labeldp_jax.accounting import DpEvent
    >>> accountant = Accountant("label", "replace-one", Budget(1.0))
    >>> def ask(spent, _):
    ...     go = accountant.can_afford(spent, DpEvent(0.3))
    ...     return accountant.spend(spent, DpEvent(0.3), where=go), go
    >>> spent, asked = jax.lax.scan(ask, accountant.init(), length=5)
    >>> asked.tolist(), accountant.guarantee(spent).epsilon
    ([True, True, True, False, False], 1.0)

    Attributes:
      protects: What may differ between neighbouring data sets.
      neighbours: How it may differ. Each rule's cost must hold under this relation.
      budget: The guarantee, which is fixed before anything is released.
      composition: What is added up. "pure" takes pure events, and is the default without
        a delta. "gaussian" takes Gaussian events, and is the default with one. "renyi"
        takes both, and sampled Gaussian events too.
      order: The order of Renyi DP for "renyi". By default it follows from the budget.
    """

    protects: Unit
    neighbours: Neighbours
    budget: Budget
    composition: filters.Composition | None = None
    order: float | None = None
    _filter: filters.Filter = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        Ledger(self.protects, self.neighbours)  # Its constructor checks these two.
        if not isinstance(self.budget, Budget):
            raise errors.SettingsError(
                f"budget must be a Budget(epsilon, delta), got {self.budget!r}."
            )
        name = self.composition or ("gaussian" if self.budget.delta else "pure")
        privacy_filter = filters.choose(name, self.budget, self.order)
        object.__setattr__(self, "composition", name)
        object.__setattr__(self, "order", getattr(privacy_filter, "order", None))
        object.__setattr__(self, "_filter", privacy_filter)

    @property
    def event(self) -> Event:
        """The whole budget as one event, which a `Ledger` can add to other releases.

        It covers everything that one account of this accountant can afford.
        """
        if isinstance(self._filter, filters.PureFilter):
            return DpEvent(self.budget.epsilon)
        if isinstance(self._filter, filters.GaussianFilter):
            return GaussianEvent(1.0, math.sqrt(self._filter.limit * _MOST_SPENT))
        return DpEvent(self.budget.epsilon, self.budget.delta)

    def init(self) -> Account:
        """Returns an account from which nothing has been spent."""
        return Account(
            left=jnp.asarray(units.digits(units.WHOLE)),
            overdrawn=jnp.zeros((), bool),
            secret_noise=jnp.ones((), bool),
            terms=jnp.asarray(self._terms()),
        )

    def can_afford(self, spent: Account, rule: Rule, *, count: int = 1) -> jax.Array:
        """Tells whether `count` more uses of `rule` fit, even if every query is answered."""
        _, dearest = self._prices(rule, count)
        return self._covers(spent, int(count) * dearest)

    def spend(
        self,
        spent: Account,
        rule: Rule,
        answers: Answered | None = None,
        *,
        key: jax.Array | None = None,
        where: ArrayLike = True,
        count: int | None = None,
    ) -> Account:
        """Charges one release to the account `spent`, and returns the new account.

        If `can_afford` would have refused it, the account is overdrawn for good, even
        where the answers came out cheaper.

        Args:
          answers: What an aggregator returned, for one query or a batch. Without them,
            every query is charged as answered.
          key: The key that drew the noise. Without it the noise counts as not secret.
          where: One boolean. If it is false nothing is charged, and you must drop the release.
          count: The number of uses, in place of `answers`; 1 by default.
        """
        where = check_where(where)
        if answers is None:
            count = errors.integer("count", 1 if count is None else count, 0, 2**31 - 1)
            answered = jnp.int32(count)
        elif count is None and isinstance(rule, Priced):
            from_teachers = check_answered(answers)
            count = from_teachers.size
            answered = from_teachers.sum(dtype=jnp.int32)
        else:
            raise errors.SettingsError(
                "Give answers only for an aggregator, and then leave out count."
            )
        cheapest, dearest = self._prices(rule, count)
        affordable = self._covers(spent, count * dearest)
        left = units.minus(spent.left, units.times(dearest, answered, count))
        left = units.minus(left, units.times(cheapest, count - answered, count))
        is_secret = isinstance(key, jax.Array) and randomness.is_secret(key)
        return Account(
            left=jnp.where(where & affordable, left, spent.left),
            overdrawn=spent.overdrawn | (where & ~affordable),
            secret_noise=spent.secret_noise & (~where | is_secret),
            terms=jnp.asarray(spent.terms),
        )

    def share_left(self, spent: Account) -> jax.Array:
        """Returns the share of the budget that remains, from 0 to 1, which is not an epsilon."""
        return jnp.where(self._covers(spent, 0), units.share(spent.left), 0)

    def guarantee(self, spent: Account) -> Guarantee:
        """Returns the guarantee, which is the whole budget however little of it was spent.

        With other noise the same procedure could have spent all of the budget, so the
        amount that happened to be spent does not prove a smaller epsilon.

        Raises:
          BudgetExceededError: if the account is overdrawn.
          SettingsError: if it is another accountant's, or a batch of accounts.
        """
        is_sound = self._covers(spent, 0)
        if any(isinstance(x, jax.core.Tracer) for x in (is_sound, *spent)):
            raise errors.SettingsError(
                "Return the account from jit, scan or vmap, and call guarantee outside."
            )
        if not is_sound:
            raise errors.BudgetExceededError(
                "This account is overdrawn, so its releases have no guarantee. "
                "Ask can_afford before each one, and pass the result to spend as where."
            )
        delta = 0.0 if self.composition == "pure" else self.budget.delta
        return Guarantee(
            self.protects,
            self.neighbours,
            self.budget.epsilon,
            delta,
            bool(spent.secret_noise),
        )

    def _terms(self) -> np.ndarray:
        """Returns a digest of the settings, int32[4]."""
        settings = (self.protects, self.neighbours, self.composition, self.order)
        text = " ".join(
            map(str, (_FORMAT, *settings, *dataclasses.astuple(self.budget)))
        )
        return np.frombuffer(hashlib.sha256(text.encode()).digest()[:16], "<i4")

    def _covers(self, spent: Account, price: int) -> jax.Array:
        """Tells whether `spent` can pay `price`. Raises if it is visibly another accountant's."""
        _check_form(spent)
        is_ours = (spent.terms == self._terms()).all()
        if not isinstance(is_ours, jax.core.Tracer) and not is_ours:
            raise errors.SettingsError(
                "This account was opened with another budget or other settings, or is "
                "damaged. Use an Accountant equal to the one that opened it."
            )
        return is_ours & ~spent.overdrawn & units.covers(spent.left, price)

    def _prices(self, rule: Rule, count: int) -> tuple[int, int]:
        """Returns the units for one use without an answer, and for one with it."""
        count = errors.integer("count", count, 0, 2**31 - 1)
        if not isinstance(rule, Priced):
            if not isinstance(rule, Event) and self.protects != "label":
                raise errors.SettingsError(
                    f"A mechanism's price is for one label, not one {self.protects}. "
                    "Give the event that holds for that unit."
                )
            price = self._units([(getattr(rule, "event", rule), 1)])  # type: ignore[list-item]
            return price, price
        unanswered = self._units(charges_of(rule, 1, 0))
        dearest = max(self._units(charges_of(rule, 1, 1)), unanswered)
        together = self._units(charges_of(rule, count, count)) if count else 0
        if together > count * dearest * (1 + 1e-12):
            raise errors.SettingsError(
                f"{type(rule).__name__} charges more for a batch than for its queries "
                "one by one. Spend the events of its charges instead."
            )
        # Abstaining reveals something about the votes too, so a rule that states no
        # cost for it pays as if it had answered.
        return unanswered or dearest, dearest

    def _units(self, charges: Charges) -> int:
        """Returns the cost of `charges` in units of the budget, rounded up."""
        # The ledger's constructor checks the events and their counts.
        Ledger(self.protects, self.neighbours, entries=tuple(charges))
        total = 0
        for event, count in charges:
            cost = self._filter.cost(event)
            share = Fraction(2)
            if math.isfinite(cost):
                share = Fraction(cost) * _AS_MEANT / Fraction(self._filter.limit)
            total += count * units.rounded_up(share)
        return total


def _check_form(spent: Account) -> None:
    expected = [((units.DIGITS,), "int32"), ((), "bool"), ((), "bool"), ((4,), "int32")]
    if not isinstance(spent, Account):
        raise errors.SettingsError(
            f"Expected an Account from Accountant.init, got {type(spent).__name__}."
        )
    if [(np.shape(x), str(getattr(x, "dtype", ""))) for x in spent] != expected:
        raise errors.SettingsError(
            "This is a batch of accounts, or a damaged one. Take one lane at a time; "
            "lanes that read the same data add up, and no lane's guarantee covers that."
        )


def check_where(where: ArrayLike) -> jax.Array:
    """Returns `where` as an array if it is one boolean."""
    where = jnp.asarray(where)
    if where.shape or where.dtype != bool:
        raise errors.SettingsError(
            f"where must be one boolean, got {where.dtype}{list(where.shape)}."
        )
    return where


def check_answered(answers: Answered) -> jax.Array:
    """Returns which queries the teachers answered, as bool[queries]."""
    answered = getattr(answers, "from_teachers", None)
    if answered is None or jnp.asarray(answered).dtype != bool:
        raise errors.SettingsError(
            "Give the Answers that aggregate returned, with booleans in from_teachers."
        )
    return jnp.asarray(answered).reshape(-1)
