"""Links, which turn a model's own outputs into the one output that stands for a number."""

from typing import NamedTuple

import numpy as np

from labeldp_jax.base import Json
from labeldp_jax.labels.families import FAMILIES, Array, Family

_LARGEST_LOGIT = 30.0
_MIN_MEAN = 1e-4


class Affine(NamedTuple):
    """The link of a model that was trained to predict standardised labels."""

    shift: float
    scale: float

    @classmethod
    def standardising(cls, family: Family, mean: float, variance: float) -> "Affine":
        """Returns the link for labels of this mean and variance, on the scale from 0 to 1."""
        centre = np.clip([mean], _MIN_MEAN, 1)
        scale = np.sqrt(variance) / family.slope(centre)
        return cls(family.output(centre).item(), scale.clip(max=1).item())

    def __call__(self, outputs: Array) -> Array:
        return self.shift + self.scale * outputs


class TwoPart(NamedTuple):
    """The link of a classifier of whether a label is above zero: its chance, times an amount.

    Attributes:
      amount: The mean of the labels that are above zero, scaled as labels are.
      loss: The name of the family whose output the product becomes.
    """

    amount: float
    loss: str

    def __call__(self, outputs: Array) -> Array:
        against = (outputs[:, :1] - outputs[:, 1:]).clip(max=_LARGEST_LOGIT)
        chances = 1 / (1 + outputs.__array_namespace__().exp(against))
        return FAMILIES[self.loss].output(self.amount * chances)


Link = Affine | TwoPart

_KINDS: dict[str, type[Link]] = {"affine": Affine, "two-part": TwoPart}


def describe(link: Link) -> Json:
    """Returns a link's stored form."""
    kind = next(name for name, kind in _KINDS.items() if isinstance(link, kind))
    return {"kind": kind, **link._asdict()}


def restore(description: Json) -> Link:
    """Undoes `describe`."""
    fields = dict(description)
    return _KINDS[fields.pop("kind")](**fields)
