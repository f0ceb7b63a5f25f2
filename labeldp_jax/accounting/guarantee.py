"""The privacy guarantee: the one object that states what a result protects."""

import dataclasses
import warnings
from typing import Literal

from labeldp_jax import errors

Unit = Literal["label", "user-labels", "record", "user"]
Neighbours = Literal["replace-one", "add-remove"]


def rounded_up(epsilon: float) -> str:
    """Returns `epsilon` in four digits, and never less than it is."""
    shown = float(f"{epsilon:.4g}")
    if shown < epsilon:
        shown += 10.0 ** (int(f"{shown:e}".split("e")[1]) - 3)
    return f"{shown:.4g}"


def warn_of_large_delta(delta: float, rows: int, *, stacklevel: int) -> None:
    """Warns if `delta` is at least 1/rows. `stacklevel` counts from the caller."""
    if delta >= 1 / rows:
        warnings.warn(
            f"delta {delta:g} is at least 1/rows ({1 / rows:.3g}), which allows whole "
            "rows to be published. Choose a smaller one.",
            errors.PrivacyWarning,
            stacklevel=stacklevel + 1,
        )


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """A differential privacy guarantee: what is protected, at which epsilon and delta.

    With the default fields it states that there is no guarantee.

    Attributes:
      protects: What may differ between neighbouring data sets.
      neighbours: How it may differ.
      epsilon: The bound on the privacy loss.
      delta: The additive slack in that bound; 0 is pure differential privacy.
      secret_noise: Whether all noise came from `secret_key`. If not, whoever
        guesses the seed can remove the noise, and the figures are for research.
    """

    protects: Unit | None = None
    neighbours: Neighbours | None = None
    epsilon: float | None = None
    delta: float | None = None
    secret_noise: bool = False

    def __str__(self) -> str:
        if self.epsilon is None:
            return "none: this result does not protect its training data"
        text = (
            f"epsilon = {rounded_up(self.epsilon)}, delta = {self.delta:.15g} "
            f"for each {self.protects} ({self.neighbours})"
        )
        if not self.secret_noise:
            text += "; the noise is NOT SECRET, so real data are not protected"
        return text
