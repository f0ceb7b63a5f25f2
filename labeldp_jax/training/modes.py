"""Training and evaluation modes: how models are switched, and batch norms joined."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from labeldp_jax.errors import SettingsError

# Each known name, with its value in training.
SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def open_arguments(function: Callable[..., object], positional: int) -> list[str]:
    """Returns the names that are left once `positional` arguments are given."""
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.name
        for place, parameter in enumerate(parameters)
        if place >= positional or parameter.kind is parameter.KEYWORD_ONLY
    ]


def switches(
    function: Callable[..., object], train: bool, positional: int = 0
) -> dict[str, Any]:
    """Returns the keywords that set the mode of `function`, after its positional ones."""
    names = open_arguments(function, positional)
    return {name: value == train for name, value in SWITCHES.items() if name in names}


def norm_axes(norm: Any, axes: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the `axis_name` by which a linen or NNX batch norm spans `axes` too."""
    if norm.axis_index_groups is not None:
        raise SettingsError(
            "With axis_name, batch norm spans all devices. Remove its axis_index_groups."
        )
    own = norm.axis_name or ()
    own = tuple(own) if isinstance(own, tuple | list) else (own,)
    return tuple(dict.fromkeys(own + axes))


def check_unmasked(
    norm: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Raises if this call of a batch norm takes statistics under a mask."""
    given = args[1] if len(args) > 1 else kwargs.get("use_running_average")
    is_frozen = norm.use_running_average if given is None else given
    if kwargs.get("mask") is not None and not is_frozen:
        raise SettingsError(
            "Flax's BatchNorm weighs devices equally, however many rows its mask keeps "
            "on each. Use jit on a mesh, without axis_name."
        )
