"""Events say what was released; a ledger prices them and states the guarantee."""

from labeldp_jax.accounting.composition import calibrate_sampled
from labeldp_jax.accounting.events import (
    DpEvent,
    Event,
    GaussianEvent,
    SampledGaussianEvent,
)
from labeldp_jax.accounting.gaussian import calibrate_gaussian
from labeldp_jax.accounting.guarantee import Guarantee, rounded_up
from labeldp_jax.accounting.ledger import Budget, Ledger

__all__ = [
    "Budget",
    "DpEvent",
    "GaussianEvent",
    "Ledger",
    "SampledGaussianEvent",
    "calibrate_gaussian",
    "calibrate_sampled",
]
