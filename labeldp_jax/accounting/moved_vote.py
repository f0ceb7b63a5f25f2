"""The event of Laplace noise on a histogram in which a neighbour moves one vote."""

import dataclasses
from collections.abc import Sequence

from labeldp_jax.accounting.events import DpEvent, Event


@dataclasses.dataclass(frozen=True)
class MovedVoteEvent(DpEvent):
    """A pure release that is two independent ones of half its epsilon.

    One count goes up and another goes down, and each has its own noise. At delta 0
    that costs `epsilon`, as any `DpEvent` does. At a delta, the halves cost less.
    """

    delta: float = dataclasses.field(default=0.0, init=False)


def halved(entries: Sequence[tuple[Event, int]]) -> tuple[tuple[Event, int], ...]:
    """Returns the entries with each `MovedVoteEvent` written as its two halves."""
    return tuple(
        (DpEvent(event.epsilon / 2), 2 * count)
        if isinstance(event, MovedVoteEvent)
        else (event, count)
        for event, count in entries
    )
