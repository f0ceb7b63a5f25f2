"""Networks by name, and the description of one in a saved model."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax import nnx

from labeldp_jax.errors import SettingsError
from labeldp_jax.models.resnets import ResNet18, WideResNet
from labeldp_jax.models.small import CNN, MLP, Linear

_KINDS: dict[str, Any] = {
    "linear": Linear,
    "mlp": MLP,
    "cnn": CNN,
    "resnet18": ResNet18,
    "wrn": WideResNet,
}


class Adapter(nn.Module):
    """A linen module that stands for a model of another kind."""

    def describe(self) -> dict[str, str | float]:
        """Returns the names of the user's `class`, or of their `init` and `apply`.

        A number under `constants` stands for the arrays that it does not save.
        """
        raise NotImplementedError


def name_of(function: Callable[..., object]) -> str:
    """Returns a name for a class, function or other callable that is alike in every run."""
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__qualname__", type(function).__qualname__)


def build(name: str, num_classes: int) -> nn.Module:
    """Returns `linear`, `mlp`, `cnn`, `resnet18` or `wrn-DEPTH-WIDTH`."""
    if match := re.fullmatch(r"wrn-(\d+)-(\d+)", name):
        return WideResNet(num_classes, int(match[1]), int(match[2]))
    if name == "wrn" or name not in _KINDS:
        raise SettingsError(
            f"Unknown model {name!r}; use linear, mlp, cnn, resnet18 or wrn-DEPTH-WIDTH."
        )
    return _KINDS[name](num_classes)


def describe(model: nn.Module) -> dict[str, Any]:
    """Returns JSON from which `restore` rebuilds a built-in network."""
    for kind, cls in _KINDS.items():
        if type(model) is cls:
            names = {f.name for f in dataclasses.fields(model)} - {"parent", "name"}
            return {"kind": kind, **{n: getattr(model, n) for n in sorted(names)}}
    if isinstance(model, Adapter):
        return {"kind": "custom", **model.describe()}
    own = model.nnx_class if isinstance(model, nnx.bridge.ToLinen) else type(model)
    return {"kind": "custom", "class": name_of(own)}


def restore(description: dict[str, Any], own: nn.Module | None = None) -> nn.Module:
    """Returns the network that `describe` described; a custom one must be `own`."""
    fields = dict(description)
    kind = fields.pop("kind")
    if kind != "custom":
        frozen = {n: tuple(v) if isinstance(v, list) else v for n, v in fields.items()}
        return _KINDS[kind](**frozen)
    if own is None:
        form = "{class}(...)" if "class" in fields else "({init}, {apply})"
        raise SettingsError(
            "This model was trained with your own module; load it from Python with "
            f"labeldp_jax.load(path, model={form.format_map(fields)})."
        )
    constants = fields.get("constants", 0.0), describe(own).get("constants", 0.0)
    if not math.isclose(*constants, rel_tol=1e-4, abs_tol=1e-3):
        raise SettingsError(
            "The module's constant arrays, which are not saved, differ from those that "
            "it was trained with. Build it with the same arguments and seed."
        )
    return own
