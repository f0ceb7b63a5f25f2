"""Events: descriptions of noisy releases, from which their privacy cost is computed.

An event holds under the neighbouring relation of the ledger that it is added to.
"""

import dataclasses
from typing import Protocol, runtime_checkable

from labeldp_jax import errors


@dataclasses.dataclass(frozen=True)
class DpEvent:
    """Describes any release that is (epsilon, delta)-differentially private.

    With a `delta` of 0 it is pure differential privacy (DP).
    """

    epsilon: float
    delta: float = 0.0

    def __post_init__(self) -> None:
        epsilon = errors.non_negative("epsilon", self.epsilon)
        object.__setattr__(self, "epsilon", epsilon)
        object.__setattr__(self, "delta", errors.fraction("delta", self.delta))


@dataclasses.dataclass(frozen=True)
class GaussianEvent:
    """Describes one use of the Gaussian mechanism.

    Noise of standard deviation `stddev` is added to a vector that differs by at most
    `l2_sensitivity`, in L2 norm, between neighbouring data sets.
    """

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
    """Describes one use of the Poisson-subsampled Gaussian mechanism, such as a step of DP-SGD.

    Noise of standard deviation `noise_multiplier` is added to a sum over a secret
    sample of the rows, to which each row contributes a vector of L2 norm at most 1.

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
