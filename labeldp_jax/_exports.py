"""Lazy exports (PEP 562), by which a package lists a name without importing its module."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy(package: str, **homes: str) -> Callable[[str], Any]:
    """Returns a package's `__getattr__`. `homes` has each name's module, within labeldp_jax."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"labeldp_jax.{homes[name]}"), name)

    return get
