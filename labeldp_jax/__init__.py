"""Trains models in JAX with label differential privacy: features are public, labels are secret.

Names are imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from labeldp_jax._version import __version__

if TYPE_CHECKING:
    from labeldp_jax import (
        accounting,
        audit,
        augment,
        data,
        errors,
        features,
        mechanisms,
        methods,
        models,
        randomness,
        training,
    )
    from labeldp_jax.accounting import Guarantee
    from labeldp_jax.api.comparison import compare
    from labeldp_jax.api.evaluating import evaluate
    from labeldp_jax.api.evaluation import Evaluation
    from labeldp_jax.api.fitting import fit
    from labeldp_jax.api.result import Result, load
    from labeldp_jax.estimator import LabelDPClassifier, LabelDPRegressor
    from labeldp_jax.handover.correcting import correct
    from labeldp_jax.handover.randomizing import randomize
    from labeldp_jax.mechanisms import posterior, posterior_loss
    from labeldp_jax.methods import account
    from labeldp_jax.randomness import secret_key
    from labeldp_jax.text.generating import generate
    from labeldp_jax.training.process import setup

_HOMES = {
    "Evaluation": "api.evaluation",
    "Guarantee": "accounting",
    "LabelDPClassifier": "estimator",
    "LabelDPRegressor": "estimator",
    "randomize": "handover.randomizing",
    "Result": "api.result",
    "account": "methods",
    "compare": "api.comparison",
    "correct": "handover.correcting",
    "evaluate": "api.evaluating",
    "fit": "api.fitting",
    "generate": "text.generating",
    "load": "api.result",
    "posterior": "mechanisms",
    "posterior_loss": "mechanisms",
    "secret_key": "randomness",
    "setup": "training.process",
}

__all__ = [
    "Evaluation",
    "Guarantee",
    "LabelDPClassifier",
    "LabelDPRegressor",
    "Result",
    "__version__",
    "account",
    "accounting",
    "audit",
    "augment",
    "compare",
    "correct",
    "data",
    "errors",
    "evaluate",
    "features",
    "fit",
    "generate",
    "load",
    "mechanisms",
    "methods",
    "models",
    "posterior",
    "posterior_loss",
    "randomize",
    "randomness",
    "secret_key",
    "setup",
    "training",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
