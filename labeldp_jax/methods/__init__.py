"""Private training methods, each as an `init` and pure steps for a training loop of your own."""

import importlib
from typing import Any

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

# These read files or tables, so they are imported when they are first used.
_HOMES = {
    "Comparison": "api.comparison",
    "FunctionModel": "text.language_models",
    "Generation": "text.generating",
    "LlamaModel": "text.llama_model",
    "Manifest": "handover.manifest",
    "Prompt": "text.language_models",
    "Release": "handover.release",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"labeldp_jax.{_HOMES[name]}"), name)
