"""The only holder of a run's true labels and of its noise key.

Whatever reads a label pays for its row first, and the vault refuses what the run's
promise does not cover.
"""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from labeldp_jax import accounting, array_ops, errors, mechanisms, randomness
from labeldp_jax.app.run.allowance import Cost, Promise
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.features import Encoder

Claim = Callable[[str, np.ndarray | None], None]
"""Gets a release's name, first with None and then with what was drawn. It raises if that
draw is not the one that a ledger file paid for."""

Draw = Callable[[jax.Array], np.ndarray | jax.Array]


class Records(NamedTuple):
    """What a run keeps secret, in canonical order.

    Attributes:
      labels: The true labels, or the votes of teachers that were trained elsewhere.
      features: The features, if they are private too.
      places: Each row's place in the input, which can tell its label.
    """

    labels: np.ndarray
    features: np.ndarray | None = None
    places: np.ndarray | None = None


class Vault:
    """Draws, charges and stores a run's releases.

    Args:
      promise: What the run's plan promised.
      releases: The names of all that it may draw. They are part of a private folder's
        identity, so that no resume draws a second set beside the first.
    """

    def __init__(
        self,
        records: Records,
        promise: Promise,
        releases: Sequence[str],
        noise_key: jax.Array,
        workspace: RunStore | None = None,
        claim: Claim = lambda *_: None,
    ) -> None:
        if promise.guarantee.protects == "record" and records.features is None:
            raise RuntimeError(
                "A record cannot be protected while its features are public."
            )
        self._records = records
        self._promise = promise
        self._undrawn = set(releases)
        self._noise_key = noise_key
        self._workspace = workspace or RunStore()
        self._claim = claim
        # Rows that have paid for the same releases share an account.
        self._accounts = [Cost((), apart=True)]
        self._account_of = np.zeros(len(records.labels), np.int32)

    @property
    def guarantee(self) -> accounting.Guarantee:
        """What holds for everything that was drawn here."""
        stated = self._promise.guarantee
        is_secret = stated.secret_noise and randomness.is_secret(self._noise_key)
        return dataclasses.replace(stated, secret_noise=is_secret)

    @property
    def costs(self) -> list[Cost]:
        """What the rows have paid so far: one cost for each set that has paid alike."""
        return self._in_use(self._accounts, self._account_of)

    @staticmethod
    def _in_use(accounts: list[Cost], account_of: np.ndarray) -> list[Cost]:
        used = np.flatnonzero(np.bincount(account_of))
        return [accounts[number] for number in used if accounts[number].charges]

    def release(
        self,
        name: str,
        mechanism: mechanisms.Randomizer
        | mechanisms.NumberRandomizer
        | mechanisms.Totals
        | mechanisms.GridCounts,
        rows: np.ndarray | None = None,
        *public: np.ndarray,
        about: Mapping[str, object] | None = None,
    ) -> np.ndarray:
        """Charges `rows`, draws their release once in the life of the run, and stores it.

        Args:
          name: Tells this release from the run's others.
          rows: Indices that were chosen without labels; by default, all.
          *public: The mechanism's further inputs, with a row for each of `rows`: a prior,
            clusters or features.
          about: More of what a resume must find unchanged.

        Raises:
          BudgetExceededError: before any draw, if a row would pay more than was promised.
        """

        def draw(key: jax.Array, labels: np.ndarray) -> np.ndarray | jax.Array:
            if mechanisms.is_local(mechanism):
                return mechanisms.randomize_rows(mechanism, key, labels, *public)
            # Its fields go into the report, so it must not keep what it has seen.
            central = cast(mechanisms.Totals, copy.copy(mechanism))
            return central.release(key, labels, *public)

        return self._release(name, mechanism, rows, draw, about or {})

    def release_sums(
        self,
        name: str,
        mechanism: mechanisms.Sums,
        rows: np.ndarray | None,
        summands: Callable[[np.ndarray], Iterable[mechanisms.Summand]],
    ) -> np.ndarray:
        """As `release`, for the sums of what `summands` makes of each label by itself."""

        def draw(key: jax.Array, labels: np.ndarray) -> np.ndarray:
            return mechanism.release(key, summands(labels))

        return self._release(name, mechanism, rows, draw, {})

    def _release(
        self,
        name: str,
        mechanism: mechanisms.Mechanism,
        rows: np.ndarray | None,
        draw: Callable[[jax.Array, np.ndarray], np.ndarray | jax.Array],
        about: Mapping[str, object],
    ) -> np.ndarray:
        if self._promise.guarantee.protects == "record":
            raise RuntimeError("A mechanism on labels does not protect records.")
        access = self.open(Cost.of(mechanism), rows)
        described = mechanisms.describe(mechanism)
        if rows is not None:
            described["rows"] = array_ops.digest(rows)
        return access.draw(
            name, {**described, **about}, lambda key: draw(key, access.labels(rows))
        )

    def open(self, cost: Cost | None, rows: np.ndarray | None = None) -> "Access":
        """Charges `rows` for a mechanism of many steps, such as PATE, and lets it read them.

        The cost is taken on trust, as a randomizer's event is. Only a method without a
        guarantee may give None.
        """
        is_read = np.ones(len(self._account_of), bool)
        if rows is not None:
            times = np.bincount(rows, minlength=len(is_read))
            if len(times) > len(is_read) or times.max() > 1:
                raise RuntimeError("A release must name each of its rows once.")
            is_read = times > 0
        if cost is not None and cost.charges:
            self._charge(cost, is_read)
        elif self._promise.guarantee.epsilon is not None:
            raise RuntimeError("Labels under a guarantee cannot be read for free.")
        return Access(self, is_read)

    def _charge(self, cost: Cost, is_read: np.ndarray) -> None:
        accounts = [*self._accounts, *(before.then(cost) for before in self._accounts)]
        account_of = np.where(
            is_read, self._account_of + len(self._accounts), self._account_of
        )
        self._promise.check_covers(*self._in_use(accounts, account_of))
        # Keeping only the accounts in use stops their number from doubling each time.
        is_used = np.bincount(account_of, minlength=len(accounts)) > 0
        self._accounts = [accounts[number] for number in np.flatnonzero(is_used)]
        self._account_of = (is_used.cumsum(dtype=np.int32) - 1)[account_of]

    def _draw_once(
        self, name: str, about: Mapping[str, object], draw: Draw
    ) -> np.ndarray:
        if name not in self._undrawn:
            raise RuntimeError(
                f"The release {name!r} was not planned, or is drawn twice."
            )
        self._undrawn.remove(name)
        text = np.frombuffer(json.dumps(about, sort_keys=True).encode(), np.uint8)
        if not np.array_equal(
            self._workspace.once(f"{name}-about", lambda: text), text
        ):
            raise errors.StorageError(
                "The private folder holds a release with other noise than this run "
                "would use. Resume with the mechanism and version that began it."
            )

        def fresh() -> np.ndarray | jax.Array:
            self._claim(name, None)
            return draw(randomness.named_key(self._noise_key, name))

        release = self._workspace.once(name, fresh)
        self._claim(name, release)
        return release


class Access:
    """Rows that have been paid for. It is for a mechanism, and never for a learner."""

    def __init__(self, vault: Vault, is_paid: np.ndarray) -> None:
        self._vault = vault
        self._records = vault._records
        self._is_paid = is_paid

    def _paid(self, rows: np.ndarray | None) -> np.ndarray | slice:
        wanted = slice(None) if rows is None else rows
        if not self._is_paid[wanted].all():
            raise RuntimeError("These rows have not been paid for.")
        return wanted

    def labels(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns the true labels of `rows`, which may have any shape; by default, all."""
        return self._records.labels[self._paid(rows)]

    def features(self, pool: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns the features of `rows`. Unless they are private, they are the public `pool`'s."""
        self._paid(rows)
        x = pool if self._records.features is None else self._records.features
        return x if rows is None else array_ops.take(x, rows)

    def encoded(
        self,
        encoder: Encoder,
        pool: np.ndarray,
        rows: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns those features under the encoder that gave `pool`. None is cached."""
        x = self.features(pool, rows)
        return np.asarray(x if self._records.features is None else encoder(x))

    def in_input_order(self, values: np.ndarray) -> np.ndarray:
        """Returns a value for each row, in the order in which the rows came."""
        places = self._records.places
        return values if places is None else values[np.argsort(places)]

    def key(self, name: str) -> jax.Array:
        """Returns secret randomness for what is never published, such as teachers."""
        return randomness.named_key(self._vault._noise_key, name)

    def draw(self, name: str, about: Mapping[str, object], draw: Draw) -> np.ndarray:
        """Returns `draw(secret key)`, or what it gave in an earlier attempt at the run.

        `about` describes the noise. A stored release that another version drew with other
        noise is refused, since the charge would misprice it.
        """
        return self._vault._draw_once(name, about, draw)
