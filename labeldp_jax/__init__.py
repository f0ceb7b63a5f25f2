"""Trains models in JAX with label differential privacy: features are public, labels are secret.

Names are imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from labeldp_jax._version import __version__
from labeldp_jax.runtime import forks  # It must be there before any fork.

if TYPE_CHECKING:
    from labeldp_jax import (
        accounting,
        audit,
        augment,
        data,
        errors,
        features,
        learners,
        mechanisms,
        methods,
        models,
        randomness,
        training,
    )
    from labeldp_jax.accounting import Guarantee
    from labeldp_jax.app.comparison import compare
    from labeldp_jax.app.estimator import LabelDPClassifier, LabelDPRegressor
    from labeldp_jax.app.evaluating import evaluate
    from labeldp_jax.app.evaluation import Evaluation
    from labeldp_jax.app.exchange.answering import answer
    from labeldp_jax.app.fitting import fit
    from labeldp_jax.app.generating import generate
    from labeldp_jax.app.handover.correcting import correct
    from labeldp_jax.app.handover.objective import objective
    from labeldp_jax.app.handover.randomizing import randomize
    from labeldp_jax.app.process import setup
    from labeldp_jax.app.result import Result, load
    from labeldp_jax.app.vote_analysis import account
    from labeldp_jax.mechanisms import posterior, posterior_loss
    from labeldp_jax.private_labels import PrivateLabels
    from labeldp_jax.randomness import secret_key

_HOMES = {
    "Evaluation": "app.evaluation",
    "Guarantee": "accounting",
    "LabelDPClassifier": "app.estimator",
    "LabelDPRegressor": "app.estimator",
    "PrivateLabels": "private_labels",
    "randomize": "app.handover.randomizing",
    "Result": "app.result",
    "account": "app.vote_analysis",
    "answer": "app.exchange.answering",
    "compare": "app.comparison",
    "correct": "app.handover.correcting",
    "evaluate": "app.evaluating",
    "fit": "app.fitting",
    "generate": "app.generating",
    "load": "app.result",
    "objective": "app.handover.objective",
    "posterior": "mechanisms",
    "posterior_loss": "mechanisms",
    "secret_key": "randomness",
    "setup": "app.process",
}

__all__ = [
    "Evaluation",
    "Guarantee",
    "LabelDPClassifier",
    "LabelDPRegressor",
    "PrivateLabels",
    "Result",
    "__version__",
    "account",
    "accounting",
    "answer",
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
    "learners",
    "load",
    "mechanisms",
    "methods",
    "models",
    "objective",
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
