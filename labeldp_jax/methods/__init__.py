"""Private training methods, each as an `init` and pure steps for a training loop of your own."""

import importlib
from typing import Any

from labeldp_jax._moved import METHODS_NAMES, keep_old_modules
from labeldp_jax.methods.alibi.step import Alibi, AlibiState, alibi
from labeldp_jax.methods.dp_sgd.step import DpSgd
from labeldp_jax.methods.dp_sgd.trainable import DpSgdMethod, DpSgdState, dp_sgd
from labeldp_jax.methods.pate.analysis import VoteAnalysis, account
from labeldp_jax.methods.pate.trainable import PateMethod, PateState, StudentState, pate
from labeldp_jax.methods.pate_fm.trainable import pate_fm
from labeldp_jax.methods.pd_sgd.step import PdSgd
from labeldp_jax.methods.pd_sgd.trainable import PdSgdMethod, PdSgdState, pd_sgd

__all__ = [
    "Alibi",
    "AlibiState",
    "Comparison",
    "DpSgd",
    "DpSgdMethod",
    "DpSgdState",
    "FunctionModel",
    "Generation",
    "LlamaModel",
    "Manifest",
    "PateMethod",
    "PateState",
    "PdSgd",
    "PdSgdMethod",
    "PdSgdState",
    "Prompt",
    "Release",
    "StudentState",
    "VoteAnalysis",
    "alibi",
    "dp_sgd",
    "pate",
    "pate_fm",
    "pd_sgd",
]

keep_old_modules()


def __getattr__(name: str) -> Any:
    """Serves the public names that are defined beside or above this package."""
    if name not in METHODS_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"labeldp_jax.{METHODS_NAMES[name]}"), name)
