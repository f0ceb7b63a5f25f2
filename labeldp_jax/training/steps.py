"""Checkpoints and progress around a step that picks its own batches."""

import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from labeldp_jax import array_ops
from labeldp_jax.base import Progress, Store
from labeldp_jax.runtime import devices, hosts
from labeldp_jax.training import hooks

_State = TypeVar("_State")
_STRETCHES = 20


def run_steps(
    step: Callable[[_State, np.int32], tuple[_State, jax.Array | float]],
    state: _State,
    steps: int,
    *,
    team: devices.Team,
    workspace: Store | None = None,
    name: str = "checkpoint",
    progress: Progress | None = None,
) -> tuple[_State, dict[int, float]]:
    """Calls `step(state, number)` for each number, going on from any checkpoint.

    The state is kept on the devices of `team`, for which `step` is compiled.

    Returns:
      The last state; and for each checkpoint's step, the mean of what `step` has
      returned beside the state since the checkpoint before.
    """
    store = hooks.store(workspace)
    progress = hooks.progress(progress)
    ends = sorted({math.ceil(steps * (i + 1) / _STRETCHES) for i in range(_STRETCHES)})
    means: list[float] = []
    if (arrays := store.get(name)) is not None:
        means = arrays["means"].tolist()
        state = array_ops.unflatten(state, array_ops.under(arrays, "state"))
        progress.say(f"resuming after step {ends[len(means) - 1]}")
    state = team.copy(hosts.leaders(state))
    bounds = [0, *ends][len(means) :]
    with progress.bar("training", steps, bounds[0]) as advance:
        for start, end in itertools.pairwise(bounds):
            values = []
            for number in range(start, end):
                state, value = step(state, np.int32(number))
                values.append(value)
                advance()
            means.append(float(np.mean(jax.device_get(values))))
            store.put(
                name, array_ops.flatten({"state": state, "means": np.array(means)})
            )
            progress.status(f"step {end}/{steps}")
    return jax.device_get(state), dict(zip(ends, means, strict=True))
