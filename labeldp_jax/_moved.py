"""Keeps the import paths of version 0.1 working, for programs and for users' pickles."""

import functools
import importlib
import sys
import types

METHODS_NAMES = {
    "Comparison": "api.comparison",
    "FunctionModel": "text.language_models",
    "Generation": "text.generating",
    "LlamaModel": "text.llama_model",
    "Manifest": "handover.manifest",
    "Prompt": "text.language_models",
    "Release": "handover.randomizing",
    "Result": "api.result",
    "compare": "api.comparison",
    "fit": "api.fitting",
    "generate": "text.generating",
    "load": "api.result",
    "randomize": "handover.randomizing",
}

# The modules of the classes in a pickled result, estimator, state or release.
_MODULES = {
    "alibi_step": "methods.alibi.step",
    "comparison": "api.comparison",
    "handover": "handover",
    "handover.manifest": "handover.manifest",
    "handover.randomizing": "handover.randomizing",
    "network": "learners.predictor",
    "result": "api.result",
    "text": "text",
    "text.decoding": "text.decoding",
    "text.generating": "text.generating",
    "wrapping": "api.wrapping",
}


def _find(home: str, name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"labeldp_jax.{home}"), name)


def keep_old_modules() -> None:
    """Lets pickle find a class under the module that it had in version 0.1."""
    for old, home in _MODULES.items():
        module = types.ModuleType(f"labeldp_jax.methods.{old}")
        vars(module).update(__getattr__=functools.partial(_find, home), __path__=[])
        sys.modules[module.__name__] = module
