"""Training and evaluation modes: the arguments by which models are switched."""

import inspect
from collections.abc import Callable
from typing import Any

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
