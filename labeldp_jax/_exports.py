"""Lazy exports (PEP 562), and deferred imports, by which a saved model predicts without JAX."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from labeldp_jax.errors import SettingsError


def lazy(package: str, **homes: str) -> Callable[[str], Any]:
    """Returns a package's `__getattr__`. `homes` has each name's module, within labeldp_jax."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"labeldp_jax.{homes[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return get


class Deferred:
    """Stands for a module that needs JAX or is slow to import, until one of its names is used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools ask every global for these.
            raise AttributeError(name)
        try:
            return getattr(importlib.import_module(self._module), name)
        except ModuleNotFoundError as error:
            raise SettingsError(
                f"This needs the package {error.name}. Install labeldp-jax with all that it "
                "depends on."
            ) from error
