"""Privacy accounting: events describe noisy releases, and ledgers and accountants add them up."""

from labeldp_jax.accounting.accountant import Account, Accountant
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
from labeldp_jax.accounting.private_cost import PrivateCost

__all__ = [
    "Account",
    "Accountant",
    "Budget",
    "DpEvent",
    "GaussianEvent",
    "Ledger",
    "PrivateCost",
    "SampledGaussianEvent",
    "calibrate_gaussian",
    "calibrate_sampled",
]
