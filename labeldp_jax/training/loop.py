"""Epochs, validation, early stopping and checkpoints around a trainer's step."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import chex
import jax
import numpy as np

from labeldp_jax import array_ops
from labeldp_jax.base import Progress, Store
from labeldp_jax.errors import SettingsError
from labeldp_jax.runtime import devices, hosts
from labeldp_jax.training import hooks, shapes
from labeldp_jax.training.adapters import Variables
from labeldp_jax.training.recipe import Recipe
from labeldp_jax.training.trainer import StepInfo, Trainer, TrainState

History = list[dict[str, Any]]
"""For each epoch: `epoch`, `train_loss`, and whatever validation returned."""


class _Averaged(Protocol):
    """A `TrainState`, or any pytree around one."""

    @property
    def average(self) -> Variables: ...


_State = TypeVar("_State", bound=_Averaged)

Step = Callable[[_State, Any, Any, Any], tuple[_State, StepInfo]]
"""Maps a state, the constants of its run, and a batch's inputs and targets to the next state."""


class Trained(NamedTuple):
    """The variables of the chosen epoch, which counts from 1."""

    variables: Variables
    epoch: int
    history: History


def _best_epoch(history: History, recipe: Recipe) -> int:
    if recipe.keeps_last:
        return history[-1]["epoch"]
    return min(reversed(history), key=lambda e: e.get("validation_loss", 0))["epoch"]


def _save(store: Store, name: str, state: _Averaged, so_far: Trained) -> None:
    arrays = array_ops.flatten({"state": state, "best": so_far.variables})
    history = np.frombuffer(json.dumps(so_far.history).encode(), np.uint8)
    store.put(name, {**arrays, "history": history})


def _restore(
    arrays: dict[str, np.ndarray], like: _State, recipe: Recipe
) -> tuple[_State, Trained]:
    history = json.loads(arrays.pop("history").tobytes())
    tree: Any = array_ops.unflatten({"state": like, "best": like.average}, arrays)
    best = Trained(tree["best"], _best_epoch(history, recipe), history)
    return tree["state"], best


def _line(entry: dict[str, Any], epochs: int) -> str:
    line = f"epoch {entry['epoch']}/{epochs}: loss {entry['train_loss']:.4f}"
    if "validation_loss" in entry:
        line += f", held out {entry['validation_loss']:.4f}"
    if "accuracy" in entry:
        # Noise often pushes the estimate itself to 100%, so the interval stands alone.
        line += ", accuracy {low:.1%} to {high:.1%}".format(**entry)
    return line


def train(
    trainer: Trainer,
    recipe: Recipe,
    key: jax.Array,
    x: chex.ArrayTree,
    targets: chex.ArrayTree,
    *,
    rows: np.ndarray,
    state: TrainState | None = None,
    validate: Callable[[Variables], dict[str, float]] | None = None,
    workspace: Store | None = None,
    name: str = "checkpoint",
    progress: Progress | None = None,
) -> Trained:
    """Runs a training loop over epochs, and returns the best epoch's averaged weights.

    It trains on `rows` of `x` and `targets`. The result has the `variables`, their
    `epoch` and the `history`. Each batch is spread over all devices, on all hosts.

    Args:
      trainer: What takes the steps.
      recipe: Gives the epochs, the batch size and the patience.
      key: The public key of the initial weights, the batches and the dropout.
      x: The inputs: an array, or a pytree of arrays whose first axis is the rows.
      targets: A pytree of arrays with a row for each input.
      rows: The indices to train on.
      state: The state to start from, in place of a new one. Training consumes its arrays.
      validate: Scores variables; its `validation_loss` chooses the epoch. Without
        it the last epoch is chosen.
      workspace: The `Store` in which each epoch is saved as `name`. A run that finds a
        checkpoint goes on from it, and ends as if it had never stopped.
      name: The checkpoint's name.
      progress: The `Progress` to report to.
    """
    rows = shapes.row_numbers(rows, shapes.common_length("x and targets", (x, targets)))
    if state is None:
        state = jax.jit(trainer.init)(key, shapes.take(x, slice(2)))
    return run_epochs(
        lambda state, _, *batch: trainer.step(state, *batch),
        state,
        recipe,
        key,
        x,
        targets,
        rows=rows,
        validate=validate,
        store=hooks.store(workspace),
        name=name,
        progress=hooks.progress(progress),
    )


def run_epochs(
    step: Step[_State],
    state: _State,
    recipe: Recipe,
    key: jax.Array,
    x: chex.ArrayTree,
    targets: chex.ArrayTree,
    *,
    rows: np.ndarray,
    constants: chex.ArrayTree = None,
    validate: Callable[[Variables], dict[str, float]] | None,
    store: Store,
    name: str,
    progress: Progress,
) -> Trained:
    """Runs the loop of `train` around any step, from `state`. Each device keeps `constants`."""
    so_far = Trained({}, 0, [])
    if (arrays := store.get(name)) is not None:
        state, so_far = _restore(arrays, state, recipe)
        progress.say(f"resuming after epoch {len(so_far.history)}")

    def load(batch: np.ndarray) -> chex.ArrayTree:
        return shapes.take((x, targets), batch)

    team = devices.Team.of_all()
    compiled = team.jit(step, donate_argnums=0)
    state, constants = team.copy((hosts.leaders(state), constants))
    is_lazy = any(isinstance(leaf, array_ops.Rows) for leaf in jax.tree.leaves(x))
    loaded: Callable = array_ops.prefetched if is_lazy else map
    steps = recipe.steps_per_epoch(len(rows))
    done = len(so_far.history)
    with progress.bar("training", recipe.epochs * steps, done * steps) as advance:
        for epoch in range(done + 1, recipe.epochs + 1):
            if recipe.patience and epoch - so_far.epoch > recipe.patience:
                break
            losses = []
            for batch in loaded(load, recipe.batches(key, rows, epoch)):
                state, info = compiled(state, constants, *team.deal(batch))
                losses.append(info.loss)
                advance()

            entry = {
                "epoch": epoch,
                "train_loss": float(np.mean(jax.device_get(losses))),
            }
            average = jax.tree.map(np.array, state.average)
            # Hosts may differ in rounding, and must all stop at the same epoch.
            scores = validate(average) if validate else {}
            agreed = map(float, hosts.leaders([*scores.values()]))
            entry |= zip(scores, agreed, strict=True)
            if not all(map(math.isfinite, entry.values())):
                if not so_far.history:
                    raise SettingsError(
                        "Training diverged. A new run needs a lower learning rate."
                    )
                progress.say(f"epoch {epoch} diverged; keeping epoch {so_far.epoch}")
                break
            history = [*so_far.history, entry]
            chosen = _best_epoch(history, recipe)
            best = average if chosen == epoch else so_far.variables
            so_far = Trained(best, chosen, history)
            _save(store, name, state, so_far)
            progress.status(_line(entry, recipe.epochs))
            progress.record(entry)
    return so_far
