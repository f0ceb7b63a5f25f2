"""The `PrivateLabels` of a party that has none: each release is a request to their holder."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import jax
import numpy as np

from labeldp_jax import accounting, errors, mechanisms
from labeldp_jax.app.exchange import messages
from labeldp_jax.app.exchange.messages import Query, Request
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.app.run.labels import Records, RunLabels
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.base import Json
from labeldp_jax.methods.banded_sums import BagTerms
from labeldp_jax.methods.cluster_counts import counter_for
from labeldp_jax.private_labels import Events

REVEALS = (
    "The requests, from the holder of the labels. They show which ids are in the data, as hashes "
    "that anyone who has an id can match, and which of them share a bag. Rows in a bag have "
    "similar features, or a similar prediction. For numbers, a request also shows the interval "
    "in which each bag's labels are expected."
)


def _not_askable() -> NoReturn:
    raise errors.SettingsError(
        "The holder of the labels answers only counts and sums in bags."
    )


class AskedLabels(RunLabels):
    """Finds each release among the answers in `folder`, or else asks for it and stops.

    Args:
      ids: uint64[rows] of hashes.
      described: The labels' `classes` or `range`.
    """

    is_remote = True

    def __init__(
        self,
        folder: Path,
        ids: np.ndarray,
        described: Json,
        planned: PlannedGuarantee,
        names: Sequence[str] | None,
        noise_key: jax.Array,
        store: RunStore,
    ) -> None:
        blank = Records(np.zeros(len(ids), np.int32))
        super().__init__(blank, planned, names, noise_key, store)
        self._folder, self._ids, self._described = folder, ids, described
        self._answers = [*messages.answers(folder)]
        self._queries: list[Query] = []
        self._may_wait = False
        self._is_secret = True

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the planned guarantee. Whether the noise was secret is the holder's word."""
        if self._queries:
            self._ask()
        return dataclasses.replace(
            self._planned.guarantee, secret_noise=self._is_secret
        )

    @contextlib.contextmanager
    def with_the_next(self) -> Iterator[None]:
        self._may_wait = True
        try:
            yield
        finally:
            self._may_wait = False

    def release(
        self,
        name: str,
        mechanism: mechanisms.Mechanism,
        rows: np.ndarray | None = None,
        *public: np.ndarray,
        above: float | None = None,
    ) -> np.ndarray:
        if not isinstance(mechanism, mechanisms.ClusterCounts) or rows is None or above:
            _not_askable()
        if type(mechanism) is not type(
            counter_for(mechanism.epsilon, mechanism.num_classes)
        ):
            _not_askable()
        (bags,) = public
        kind = messages.COUNTS if above is None else messages.COUNTS_ABOVE_ZERO
        terms = BagTerms(kind, bags, np.zeros(bags.max() + 1))
        shape = len(terms.lows), mechanism.num_classes
        return self._asked(name, mechanism, rows, terms, shape)

    def release_sums(
        self,
        name: str,
        mechanism: mechanisms.Sums,
        rows: np.ndarray | None,
        summands: Callable[[np.ndarray], Iterable[mechanisms.Summand]],
    ) -> np.ndarray:
        if not isinstance(mechanism, mechanisms.BoundedSums):
            _not_askable()
        if not isinstance(summands, BagTerms) or rows is None:
            _not_askable()
        return self._asked(name, mechanism, rows, summands, summands.lows.shape)

    def _asked(
        self,
        name: str,
        mechanism: mechanisms.ClusterCounts | mechanisms.BoundedSums,
        rows: np.ndarray,
        terms: BagTerms,
        shape: tuple[int, ...],
    ) -> np.ndarray:
        """Returns the answer to one query, which the private folder keeps from then on."""
        order = np.argsort(self._ids[rows])
        # Bags are numbered by their first ids. Their own numbers tell which of them are alike.
        firsts = np.unique(terms.bags[order], return_index=True)[1]
        numbers = firsts.argsort().argsort()
        query = Query(
            terms.kind,
            float(mechanism.epsilon),
            self._ids[rows][order],
            numbers[terms.bags[order]].astype(np.int32),
            terms.lows[firsts.argsort()].astype(float),
            float(terms.width),
        )
        digest = Request(self._described, ()).digest_of(query)
        answer = next((a for a in self._answers if digest in a.releases), None)
        if answer is None and self._store.get(name) is None:
            self._charge(Events.of(mechanism), self._is_among(rows))
            self._queries.append(query)
            return np.zeros(shape) if self._may_wait else self._ask()
        if self._queries and not self._may_wait:
            self._ask()

        def answered(*_: object) -> np.ndarray:
            assert answer is not None
            release = answer.releases[digest]
            if release.shape != shape or not np.isfinite(release).all():
                raise errors.DataError(
                    f"An answer in {self._folder} does not fit its request."
                )
            return release[numbers]

        secrecy = self._store.once(
            f"{name}-secret", lambda: [bool(answer and answer.secret_noise)]
        )
        self._is_secret &= bool(secrecy[0])
        return self._release(name, mechanism, rows, answered, (terms.bags,), None)

    def _ask(self) -> NoReturn:
        path = Request(self._described, tuple(self._queries)).write(self._folder)
        raise errors.WaitingError(
            f"Send {path} to the holder of the labels, who runs labeldp answer. It shows which "
            f"ids share a bag. Put the answer into {self._folder}, and repeat this call."
        )
