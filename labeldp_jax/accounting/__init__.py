"""Privacy accounting: events describe noisy releases, and ledgers and accountants add them up."""

from typing import TYPE_CHECKING

from labeldp_jax._exports import lazy
from labeldp_jax.accounting.guarantee import Guarantee, rounded_up

# These need JAX, and a saved model's guarantee does not.
if TYPE_CHECKING:
    from labeldp_jax.accounting.accountant import Account, Accountant
    from labeldp_jax.accounting.composition import calibrate_sampled
    from labeldp_jax.accounting.events import (
        DpEvent,
        Event,
        GaussianEvent,
        SampledGaussianEvent,
    )
    from labeldp_jax.accounting.gaussian import calibrate_gaussian
    from labeldp_jax.accounting.ledger import Budget, Ledger
    from labeldp_jax.accounting.private_cost import PrivateCost
else:
    __getattr__ = lazy(
        __name__,
        Account="accounting.accountant",
        Accountant="accounting.accountant",
        Budget="accounting.ledger",
        DpEvent="accounting.events",
        Event="accounting.events",
        GaussianEvent="accounting.events",
        Ledger="accounting.ledger",
        PrivateCost="accounting.private_cost",
        SampledGaussianEvent="accounting.events",
        calibrate_gaussian="accounting.gaussian",
        calibrate_sampled="accounting.composition",
    )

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
