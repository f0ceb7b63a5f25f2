"""The events of Google's dp-accounting, as our own.

Its Gaussian and Laplace events describe noise on a sum to which each row adds a vector
of norm at most 1. So a replaced row moves the sum by 2, as its PLD accountant assumes.
Its Renyi accountant takes 1 under every relation, and can state less than we do.
"""

import math
from typing import NoReturn

from labeldp_jax import errors
from labeldp_jax.accounting.events import (
    Charges,
    DpEvent,
    GaussianEvent,
    SampledGaussianEvent,
)
from labeldp_jax.accounting.guarantee import Neighbours


def _refuse(event: object, reason: str = "") -> NoReturn:
    raise errors.SettingsError(
        f"Cannot price {event!r}{reason}; describe it as a labeldp_jax.accounting "
        "DpEvent, GaussianEvent or SampledGaussianEvent."
    )


def _randomized_response(redraw: float, buckets: int) -> DpEvent:
    """Returns the cost of drawing a bucket uniformly with the chance `redraw`."""
    buckets = errors.integer("num_buckets", buckets, 2)
    if (redraw := errors.positive("noise_parameter", redraw)) > 1:
        raise errors.SettingsError(f"noise_parameter must be at most 1, got {redraw}.")
    return DpEvent(math.log1p(buckets * (1 - redraw) / redraw))


def converted(event: object, neighbours: Neighbours) -> Charges:
    """Returns what a `dp_accounting.DpEvent` costs under this relation, or raises."""
    import dp_accounting as dp

    if not type(event).__module__.startswith("dp_accounting."):
        _refuse(event)  # A subclass of theirs may stand for another mechanism.
    replaces = neighbours == "replace-one"
    sensitivity = 2 if replaces else 1
    match event:
        case dp.NoOpDpEvent():
            return []
        case dp.ComposedDpEvent():
            return [c for part in event.events for c in converted(part, neighbours)]
        case dp.SelfComposedDpEvent():
            times = errors.integer("count", event.count, 0)
            once = converted(event.event, neighbours)
            return [(part, count * times) for part, count in once if times]
        case dp.GaussianDpEvent():
            noise = errors.positive("noise_multiplier", event.noise_multiplier)
            return [(GaussianEvent(noise, sensitivity), 1)]
        case dp.LaplaceDpEvent():
            noise = errors.positive("noise_multiplier", event.noise_multiplier)
            return [(DpEvent(sensitivity / noise), 1)]
        case dp.RandomizedResponseDpEvent():
            if not replaces:
                _refuse(event, " for add-remove, since it shows that a row is there")
            return [(_randomized_response(event.noise_parameter, event.num_buckets), 1)]
        case dp.PoissonSampledDpEvent() if type(event.event) is dp.GaussianDpEvent:
            noise, rate = event.event.noise_multiplier, event.sampling_probability
            return [(SampledGaussianEvent(noise, rate, replaces), 1)] if rate else []
    _refuse(event)
