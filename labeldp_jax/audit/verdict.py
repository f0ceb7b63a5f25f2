"""An audit's verdict: a measured lower bound on epsilon, beside the claimed epsilon."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from labeldp_jax import accounting
from labeldp_jax.audit import bounds
from labeldp_jax.base import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def label_claim(guarantee: accounting.Guarantee) -> tuple[float | None, float]:
    """Returns the epsilon and delta that a guarantee gives one replaced label.

    Replacing a record is removing one and adding one, which costs twice.
    """
    epsilon, delta = guarantee.epsilon, guarantee.delta or 0.0
    if epsilon is None or guarantee.neighbours == "replace-one":
        return epsilon, delta
    delta *= 1 + math.exp(min(epsilon, 700))
    return (2 * epsilon, delta) if delta < 1 else (None, 0.0)


@dataclasses.dataclass(frozen=True)
class EpsilonAudit:
    """Holds the lower bound on epsilon that an attack measured, and the claim that it tested.

    Attributes:
      claimed_epsilon: The claim, for one replaced label; None if nothing is claimed.
      delta: The delta of the claim, which the bound allows for.
      confidence: The probability with which the bound holds.
      canaries: The number of secret random bits that the attacker could guess.
      guesses: How many it guessed, at each threshold.
      correct: How many of those guesses were right.
      independent: Whether each bit had its own release, and not one model for all.
      epsilon_lower_bound: The bound that follows from those guesses.
    """

    claimed_epsilon: float | None
    delta: float
    confidence: float
    canaries: int
    guesses: list[int]
    correct: list[int]
    independent: bool = False
    epsilon_lower_bound: float = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        lower_bound = (
            bounds.independent_bound if self.independent else bounds.epsilon_lower_bound
        )
        bound = lower_bound(
            self.guesses,
            self.correct,
            confidence=self.confidence,
            delta=self.delta,
            canaries=self.canaries,
        )
        object.__setattr__(self, "epsilon_lower_bound", bound)

    @property
    def violated(self) -> bool:
        """Whether the measured lower bound exceeds the claimed epsilon."""
        return (
            self.claimed_epsilon is not None
            and self.epsilon_lower_bound > self.claimed_epsilon
        )

    def __str__(self) -> str:
        shown = math.floor(1000 * self.epsilon_lower_bound) / 1000
        finding = (
            f"epsilon is at least {shown:g}, with {100 * self.confidence:g}% confidence"
        )
        if self.claimed_epsilon is None:
            return f"Nothing is claimed, and {finding}."
        claim = accounting.rounded_up(self.claimed_epsilon)
        perfect = dataclasses.replace(self, correct=self.guesses)
        if perfect.epsilon_lower_bound <= self.claimed_epsilon:
            return f"Too few canaries to test the claim of {claim}; {finding}."
        if self.violated:
            return f"VIOLATED: the claim is {claim}, but {finding}."
        return f"No violation: the claim is {claim}, and {finding}. That is no proof of privacy."

    def summary(self) -> Json:
        """Returns the findings and the verdict as a dictionary for JSON."""
        return dataclasses.asdict(self) | {
            "violated": self.violated,
            "verdict": str(self),
        }

    def plot(self) -> "Figure":
        """Plots the attacker's accuracy beside the highest that the claimed epsilon allows."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter, ScalarFormatter

        figure = Figure(figsize=(6, 3.8), layout="constrained")
        axes = figure.subplots()
        axes.plot(
            self.guesses, np.divide(self.correct, self.guesses), "o", label="measured"
        )
        lines = {
            "lower bound": (self.epsilon_lower_bound, "C0"),
            "claim": (self.claimed_epsilon, "C3"),
        }
        for name, (epsilon, colour) in lines.items():
            if epsilon is not None:
                axes.axhline(
                    special.expit(epsilon),
                    color=colour,
                    linestyle="--",
                    label=f"{name}: epsilon {epsilon:.3g}",
                )
        axes.axhline(0.5, color="grey", linestyle=":", label="chance")
        axes.set(
            xscale="log",
            xlabel=f"surest guesses, of {self.canaries:,}",
            ylabel="guessed right",
            ylim=(0, 1.03),
        )
        if not self.independent:  # The audit of a mechanism makes up its own labels.
            axes.set_title("Private: an audit reads the true labels")
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="lower right")
        return figure
