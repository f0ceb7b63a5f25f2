"""Descriptions of releases, under the neighbouring relation of their ledger."""

import dataclasses
from typing import Protocol, runtime_checkable

from labeldp_jax import errors


@dataclasses.dataclass(frozen=True)
class DpEvent:
    """Any (epsilon, delta)-DP release; pure when `delta` is 0."""

    epsilon: float
    delta: float = 0.0

    def __post_init__(self) -> None:
        epsilon = errors.non_negative("epsilon", self.epsilon)
        object.__setattr__(self, "epsilon", epsilon)
        object.__setattr__(self, "delta", errors.fraction("delta", self.delta))


@dataclasses.dataclass(frozen=True)
class GaussianEvent:
    """Gaussian noise on a vector that a neighbour moves by `l2_sensitivity`."""

    stddev: float
    l2_sensitivity: float

    def __post_init__(self) -> None:
        for name in ("stddev", "l2_sensitivity"):
            object.__setattr__(self, name, errors.positive(name, getattr(self, name)))

    @property
    def mu(self) -> float:
        """The sensitivity over the noise."""
        return self.l2_sensitivity / self.stddev


@dataclasses.dataclass(frozen=True)
class SampledGaussianEvent:
    """Gaussian noise on a sum over a secret Poisson sample, to which a row adds length 1.

    Attributes:
      rate: Each row's chance of being in the sample.
      replaces: Whether a neighbour replaces a row, or else adds or removes one.
    """

    noise_multiplier: float
    rate: float
    replaces: bool

    def __post_init__(self) -> None:
        for name in ("noise_multiplier", "rate"):
            object.__setattr__(self, name, errors.positive(name, getattr(self, name)))
        if self.rate > 1:
            raise errors.SettingsError(f"rate must be at most 1, got {self.rate:g}.")

    @property
    def mu(self) -> float:
        """The sensitivity over the noise, if the row were in every sample."""
        return (2 if self.replaces else 1) / self.noise_multiplier


Event = DpEvent | GaussianEvent | SampledGaussianEvent

Charges = list[tuple[Event, int]]
"""Events, each with its number of repeats."""


@runtime_checkable
class Priced(Protocol):
    """The part of an aggregator that states its cost."""

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the worst-case cost of so many queries and teachers' answers."""


def charges_of(aggregator: Priced, queries: int, answers: int) -> Charges:
    """Returns an aggregator's charges, checked, and without those that never occur."""
    if not isinstance(aggregator, Priced) or isinstance(aggregator, type):
        raise errors.SettingsError(
            f"Cannot price {type(aggregator).__name__}: give an aggregator from "
            "labeldp_jax.mechanisms, or an object with a method charges(queries, answers)."
        )
    stated = aggregator.charges(queries, answers)
    try:
        pairs = [(event, count) for event, count in stated]
    except (TypeError, ValueError):
        pairs = None
    if pairs is None or not all(isinstance(event, Event) for event, _ in pairs):
        raise errors.SettingsError(
            f"Cannot price {stated!r}: charges must return a list of (event, count), "
            "with events from labeldp_jax.accounting."
        )
    counted = [(event, errors.integer("A charge's count", n, 0)) for event, n in pairs]
    return [(event, count) for event, count in counted if count]
