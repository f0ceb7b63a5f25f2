"""The registry of networks by name, and the description of one in a saved model."""

import dataclasses
import math
import re
from collections.abc import Callable

import flax.linen as nn

from labeldp_jax.base import Json
from labeldp_jax.errors import SettingsError
from labeldp_jax.models.adapter import Adapter, is_bridge, name_of
from labeldp_jax.models.additive import Additive
from labeldp_jax.models.fast_cnn import FastCNN
from labeldp_jax.models.resnets import ResNet18, WideResNet
from labeldp_jax.models.small import CNN, MLP, Linear

_KINDS: dict[str, Callable[..., nn.Module]] = {
    "linear": Linear,
    "mlp": MLP,
    "cnn": CNN,
    "fast-cnn": FastCNN,
    "resnet18": ResNet18,
    "wrn": WideResNet,
    "additive": Additive,
}


def build(name: str, num_classes: int) -> nn.Module:
    """Returns `linear`, `mlp`, `cnn`, `fast-cnn`, `resnet18` or `wrn-DEPTH-WIDTH`."""
    if match := re.fullmatch(r"wrn-(\d+)-(\d+)", name):
        return WideResNet(num_classes, int(match[1]), int(match[2]))
    if name in ("wrn", "additive") or name not in _KINDS:
        raise SettingsError(
            f"Unknown model {name!r}; use linear, mlp, cnn, fast-cnn, resnet18, "
            "wrn-DEPTH-WIDTH, trees or sparse-linear."
        )
    return _KINDS[name](num_classes)


def describe(model: nn.Module) -> Json:
    """Returns JSON from which `restore` rebuilds a built-in network."""
    for kind, cls in _KINDS.items():
        if type(model) is cls:
            names = {f.name for f in dataclasses.fields(model)} - {"parent", "name"}
            return {"kind": kind, **{n: getattr(model, n) for n in sorted(names)}}
    if isinstance(model, Adapter):
        return {"kind": "custom", **model.describe()}
    user_class = model.nnx_class if is_bridge(model) else type(model)
    return {"kind": "custom", "class": name_of(user_class)}


def restore(description: Json, user_model: nn.Module | None = None) -> nn.Module:
    """Returns the network that `describe` described; a custom one must be given."""
    fields = dict(description)
    kind = fields.pop("kind")
    if kind != "custom":
        frozen = {n: tuple(v) if isinstance(v, list) else v for n, v in fields.items()}
        return _KINDS[kind](**frozen)
    if user_model is None:
        form = "{class}(...)" if "class" in fields else "({init}, {apply})"
        raise SettingsError(
            "This model was trained with your own module; load it from Python with "
            f"labeldp_jax.load(path, model={form.format_map(fields)})."
        )
    constants = fields.get("constants", 0.0), describe(user_model).get("constants", 0.0)
    if not math.isclose(*constants, rel_tol=1e-4, abs_tol=1e-3):
        raise SettingsError(
            "The module's constant arrays, which are not saved, differ from those that "
            "it was trained with. Build it with the same arguments and seed."
        )
    return user_model
