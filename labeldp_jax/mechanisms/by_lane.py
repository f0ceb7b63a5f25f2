"""The randomizers of a sweep as one, which under vmap acts as each lane's own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from labeldp_jax.accounting import Event, records
from labeldp_jax.errors import SettingsError
from labeldp_jax.mechanisms.protocol import Randomizer, describe
from labeldp_jax.mechanisms.subset import SubsetSelection


def kind(mechanism: Randomizer) -> str:
    """Returns its class, its numbers and its cost as text, in which 2 is 2.0."""
    described = sorted(describe(mechanism).items())
    return str([(name, float(v) if type(v) is int else v) for name, v in described])


def _variants(mechanism: Randomizer, event: Event | None) -> Iterator[Randomizer]:
    """Yields the mechanism, and those of its class that may have the cost `event`."""
    yield mechanism
    if not dataclasses.is_dataclass(mechanism):
        return
    fields = {f.name: getattr(mechanism, f.name) for f in dataclasses.fields(mechanism)}
    if not all(type(value) in (int, float) for value in fields.values()):
        return  # Another field might hold what followed from the old epsilon.
    names = [n for n in ("epsilon", "stddev") if n in fields and hasattr(event, n)]
    noise = {name: getattr(event, name) for name in names}
    with contextlib.suppress(SettingsError):
        yield dataclasses.replace(mechanism, **noise)  # type: ignore[type-var]
    if isinstance(mechanism, SubsetSelection):
        yield dataclasses.replace(mechanism, **noise, size=0)


def variant_of(mechanism: Randomizer, digest: str, event: Event | None) -> Randomizer:
    """Returns `mechanism` at the noise of the lane that paid `event`, whose `kind` has `digest`."""
    if digest == records.NONE and event == mechanism.event:
        return mechanism
    for variant in _variants(mechanism, event):
        if records.digest(kind(variant)) == digest:
            return variant
    raise SettingsError(
        f"A lane that paid {event} was not made by {mechanism} at another epsilon or "
        "stddev. Stack the states of one kind of mechanism, and step them with that."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class ByLane:
    """What learning needs of a `Randomizer`, from the one where bool[variants] `is_own` holds."""

    variants: tuple[Randomizer, ...]
    is_own: jax.Array

    def _own(self, result: Callable[..., jax.Array]) -> jax.Array:
        chosen = jnp.asarray(jnp.nan)
        for position, variant in enumerate(self.variants):
            chosen = jnp.where(self.is_own[position], result(variant), chosen)
        return chosen

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        return self._own(lambda variant: variant.log_likelihood(release))

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        return self._own(lambda variant: variant.unbiased_one_hot(release))

    def noisy_one_hot(self, key: jax.Array, release: jax.Array) -> jax.Array:
        return self._own(lambda variant: variant.noisy_one_hot(key, release))
