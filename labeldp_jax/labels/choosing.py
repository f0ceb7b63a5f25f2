"""Builds a label space from the user's arguments, or from a saved model."""

from collections.abc import Mapping, Sequence
from typing import Any

from labeldp_jax import data
from labeldp_jax.data.pairs import Pairing
from labeldp_jax.errors import SettingsError
from labeldp_jax.labels.base import LabelSpace
from labeldp_jax.labels.classes import ClassSpace
from labeldp_jax.labels.numbers import NumberSpace
from labeldp_jax.labels.pairs import PairSpace


def chosen(
    *,
    classes: data.Classes | None = None,
    range: Sequence[float] | None = None,
    loss: str | None = None,
    pair: Sequence[str] | bool | None = None,
    chosen: str | None = None,
    rejected: str | None = None,
) -> LabelSpace | None:
    """Returns the space that these arguments of `fit` name; None if they leave it open."""
    pairing = Pairing.of(pair, chosen, rejected, classes)
    if range is not None:
        if classes is not None or pairing is not None:
            raise SettingsError(
                "A range is for labels that are numbers, not classes or preferences."
            )
        return NumberSpace.of(range, loss)
    if loss is not None:
        raise SettingsError("loss is for labels that are numbers; give their --range.")
    if pairing is not None:
        return PairSpace.of(pairing)
    return None if classes is None else ClassSpace(data.class_values(classes))


def restored(described: Mapping[str, Any]) -> LabelSpace:
    """Returns the space that gave this `describe`."""
    if described.get("range") is not None:
        return NumberSpace.of(described["range"], described["loss"])
    if described.get("pair") is not None:
        return PairSpace.of(Pairing.restore(described["pair"]))
    return ClassSpace(data.class_values(described["classes"]))
