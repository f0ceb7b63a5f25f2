"""The `PrivateLabels` of a run, which keep to its planned guarantee and store each release."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import accounting, array_ops, errors, randomness
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.base import Store
from labeldp_jax.features import Encoder
from labeldp_jax.private_labels import Draw, Events, PrivateLabels, check_unmixed

Claim = Callable[[str, np.ndarray | None], None]
"""Gets a release's name, first with None and then with what was drawn. It raises if that
draw is not the one that a ledger file paid for."""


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


class RunLabels(PrivateLabels):
    """Draws each release once in the life of a run, however often that is resumed.

    Args:
      planned: The guarantee that the run states. A release that would break it is refused.
      names: Those of all that it may draw. They are part of a private folder's identity,
        so that no resume draws a second set beside the first. If they are not known
        beforehand, None: releases are then stored by their number, to the same effect.
    """

    _copies_labels = False  # The run has made its own, in canonical order.

    def __init__(
        self,
        records: Records,
        planned: PlannedGuarantee,
        names: Sequence[str] | None,
        noise_key: jax.Array,
        store: Store | None = None,
        claim: Claim = lambda *_: None,
    ) -> None:
        if planned.guarantee.protects == "record" and records.features is None:
            raise RuntimeError(
                "A record cannot be protected while its features are public."
            )
        super().__init__(records.labels, noise_key)
        self._records = records
        self._planned = planned
        self._planned_names = names
        self._store = store or Store()
        self._claim = claim
        self._choices = 0

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the planned guarantee, which holds for all that may be drawn here."""
        stated = self._planned.guarantee
        is_secret = stated.secret_noise and randomness.is_secret(self._noise_key)
        return dataclasses.replace(stated, secret_noise=is_secret)

    def once(self, name: str, compute: Callable[[], ArrayLike]) -> np.ndarray:
        self._choices += 1
        is_named = self._planned_names is not None
        return self._store.once(
            name if is_named else f"choice-{self._choices}", compute
        )

    def open(
        self, events: Events | None, rows: np.ndarray | None = None
    ) -> "PaidRecords":
        """Charges `rows` for a mechanism of many steps, such as PATE, and lets it read them.

        The events are taken on trust, as a randomizer's is. Only a method without a
        guarantee may give None.
        """
        is_read = self._is_among(rows)
        if events is not None and events.charges:
            self._charge(events, is_read)
        elif self._planned.guarantee.epsilon is not None:
            raise RuntimeError("Labels under a guarantee cannot be read for free.")
        return PaidRecords(self, is_read)

    def _check_affordable(self, accounts: list[Events]) -> None:
        if self._planned_names is None:
            check_unmixed(accounts)
        self._planned.check_covers(*accounts)

    def _release(self, *arguments: Any) -> np.ndarray:
        if self._planned.guarantee.protects == "record":
            raise RuntimeError("A mechanism on labels does not protect records.")
        return super()._release(*arguments)

    def _draw(
        self, name: str, about: Mapping[str, object], draw: Callable[[], ArrayLike]
    ) -> np.ndarray:
        if self._planned_names is None:
            name, about = f"release-{len(self._names)}", {**about, "release": name}
        elif name not in self._planned_names:
            raise RuntimeError(
                f"The release {name!r} was not planned, or is drawn twice."
            )
        text = np.frombuffer(json.dumps(about, sort_keys=True).encode(), np.uint8)
        if not np.array_equal(self._store.once(f"{name}-about", lambda: text), text):
            raise errors.StorageError(
                "The private folder holds a release with other noise than this run "
                "would use. Resume with the mechanism and version that began it."
            )

        def fresh() -> ArrayLike:
            self._claim(name, None)
            return draw()

        release = self._store.once(name, fresh)
        self._claim(name, release)
        return release


class PaidRecords:
    """Rows that have been paid for. It is for a mechanism, and never for a learner."""

    def __init__(self, labels: RunLabels, is_paid: np.ndarray) -> None:
        self._owner = labels
        self._records = labels._records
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
        return randomness.named_key(self._owner._noise_key, name)

    def draw(self, name: str, about: Mapping[str, object], draw: Draw) -> np.ndarray:
        """Returns `draw(secret key)`, or what it gave in an earlier attempt at the run.

        `about` describes the noise. A stored release that another version drew with other
        noise is refused, since the charge would misprice it.
        """
        name = self._owner._new_name(name)
        return self._owner._draw(name, about, lambda: draw(self.key(name)))
