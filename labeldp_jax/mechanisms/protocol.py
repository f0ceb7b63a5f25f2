"""The protocols of label randomizers, and of central mechanisms that release totals."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeGuard, runtime_checkable

import jax
import numpy as np

from labeldp_jax import errors
from labeldp_jax.accounting import Event
from labeldp_jax.base import Json
from labeldp_jax.mechanisms.numbers import NumberRandomizer

MAX_CLASSES = 65_536
_CELLS_PER_DRAW = 2**21


class Mechanism(Protocol):
    """Any mechanism that states its privacy cost."""

    @property
    def event(self) -> Event:
        """The cost of one release when one label is replaced."""


class Likelihood(Protocol):
    """The part of a `Randomizer` that learning needs."""

    def log_likelihood(self, release: Any) -> jax.Array:
        """Returns log P(release | class), [rows, classes], up to a row's constant."""


@runtime_checkable
class Randomizer(Protocol):
    """The protocol of a label randomizer, which adds noise to each label independently.

    Any object with these four members will do: the number of classes, the privacy cost,
    a sampler and its likelihood. Two more methods are used where they exist:

    - `unbiased_one_hot(release)`: float[rows, classes] whose mean is the one-hot
      label. It gives the accuracy estimate and the debiased loss.
    - `noisy_one_hot(key, release)`: the one-hot label plus noise, for the
      post-processings that need it. Its key is public.
    """

    @property
    def num_classes(self) -> int:
        """The size of the public class set."""

    @property
    def event(self) -> Event:
        """The privacy cost of one call of `randomize`, when one label is replaced."""

    def randomize(self, key: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns the noisy labels, [rows, ...], of int[rows] labels.

        It must be pure, and treat each row independently.
        """

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        """Returns log P(release | class), [rows, classes], up to a row's constant."""


@runtime_checkable
class Totals(Protocol):
    """The protocol of a central mechanism that releases noisy per-class totals over many rows.

    Any object with these five members works as `mechanism=` in `fit`, and in
    `audit.mechanism`. Its noise should have mean 0, since a model is fitted to match
    the totals.
    """

    @property
    def over(self) -> str:
        """What is added up: rows in "clusters", or the rows' "features"."""

    @property
    def num_classes(self) -> int:
        """The size of the public class set."""

    @property
    def event(self) -> Event:
        """The privacy cost of one call of `release`, when one label is replaced."""

    @property
    def variance(self) -> float:
        """The variance of the noise on one total."""

    def release(self, key: jax.Array, labels: Any, public: Any) -> Any:
        """Returns the noisy totals, [totals, classes], of int[rows] labels. It must be pure.

        Over clusters, `public` is int[rows] of each row's cluster, and there is a total for
        each. Over features it is float[rows, totals], whose rows have a length of at most 1.
        """


def is_local(mechanism: object) -> TypeGuard[Randomizer | NumberRandomizer]:
    """Tells whether it gives every row noise of its own."""
    return isinstance(mechanism, Randomizer | NumberRandomizer)


def _check_classes(mechanism: Randomizer | Totals, num_classes: int | None) -> None:
    if num_classes not in (None, mechanism.num_classes):
        raise errors.SettingsError(
            f"The mechanism has {mechanism.num_classes} classes and the data have {num_classes}."
        )


def checked_randomizer(mechanism: object, num_classes: int | None = None) -> Randomizer:
    """Returns `mechanism` if it is a `Randomizer`, of so many classes."""
    if not isinstance(mechanism, Randomizer):
        raise errors.SettingsError(
            "A mechanism needs num_classes, event, randomize and log_likelihood; "
            f"got {mechanism!r}."
        )
    _check_classes(mechanism, num_classes)
    return mechanism


def checked_totals(mechanism: Totals, num_classes: int | None = None) -> Totals:
    """Returns `mechanism` if its fields make sense, for so many classes."""
    if isinstance(mechanism, Randomizer):
        raise errors.SettingsError(
            "A mechanism releases either totals or each label. Drop release or randomize."
        )
    if mechanism.over not in ("clusters", "features"):
        raise errors.SettingsError(
            f"Totals are over clusters or features, not {mechanism.over!r}."
        )
    errors.non_negative("variance", mechanism.variance)
    _check_classes(mechanism, num_classes)
    return mechanism


def check_totals_shape(mechanism: Totals, release: np.ndarray, totals: int) -> None:
    """Raises unless `release` has so many totals of each class."""
    if release.shape != (wanted := (totals, mechanism.num_classes)):
        raise errors.SettingsError(
            f"The mechanism must release totals of shape {wanted}, but gave {release.shape}."
        )


def describe(mechanism: Mechanism) -> Json:
    """Returns its class, its numeric fields, any grid and prior, and its event as JSON."""
    fields: dict[str, object] = (
        getattr(mechanism, "__dict__", {})
        if dataclasses.is_dataclass(mechanism)
        else {}
    )
    numbers = {name: v for name, v in fields.items() if type(v) in (int, float)}
    lists = {name: [*v] for name, v in fields.items() if isinstance(v, tuple)}
    return {
        "name": type(mechanism).__name__,
        **numbers,
        **(lists if isinstance(mechanism, NumberRandomizer) else {}),
        **dataclasses.asdict(mechanism.event),
    }


def _compiled(mechanism: Randomizer | NumberRandomizer) -> Callable[..., jax.Array]:
    return jax.jit(lambda *arguments: mechanism.randomize(*arguments))


_compiled_once: Callable[..., Callable[..., jax.Array]] = functools.lru_cache(8)(
    _compiled
)


def randomize_rows(
    mechanism: Randomizer | NumberRandomizer, key: jax.Array, *inputs: np.ndarray
) -> np.ndarray:
    """Randomizes any number of labels, with any prior, in chunks that each have their own key."""
    # A user's own mechanism may change between calls, or have no hash.
    is_ours = type(mechanism).__module__.startswith(f"{__package__}.")
    randomize = (_compiled_once if is_ours else _compiled)(mechanism)
    size = max(1, _CELLS_PER_DRAW // getattr(mechanism, "num_classes", 1))
    chunks = [
        randomize(
            jax.random.fold_in(key, start), *(a[start : start + size] for a in inputs)
        )
        for start in range(0, max(len(inputs[0]), 1), size)
    ]
    return np.concatenate(chunks)


def check_fields(mechanism: Any, scale: str) -> None:
    """Checks a frozen mechanism's class count and its positive field `scale`."""
    classes = errors.integer("num_classes", mechanism.num_classes, 2, MAX_CLASSES)
    object.__setattr__(mechanism, "num_classes", classes)
    value = errors.positive(scale, getattr(mechanism, scale))
    object.__setattr__(mechanism, scale, value)


def sum_to_one(estimates: jax.Array) -> jax.Array:
    """Shifts unbiased one-hot estimates to sum to 1, which lowers their variance."""
    return estimates - (estimates.sum(-1, keepdims=True) - 1) / estimates.shape[-1]
