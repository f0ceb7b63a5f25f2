"""Kinds of ensemble member. Unless it says otherwise, `own` is features and labels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from labeldp_jax.training.adapters import Model
from labeldp_jax.training.ensemble import Member
from labeldp_jax.training.fixmatch import FixMatch, Views
from labeldp_jax.training.forward import eval_logits
from labeldp_jax.training.recipe import Recipe
from labeldp_jax.training.trainer import Loss, Trainer, TrainState

__all__ = ["fixmatch", "ridge", "supervised"]

View = Callable[[jax.Array, jax.Array, Any], jax.Array]
"""Maps a key, some rows and the shared data to inputs of the model."""


def ridge(num_classes: int, penalty: float = 0.3) -> Member:
    """Least squares on one-hot labels, solved exactly. Rows should have length 1."""

    def solve(_: jax.Array, own: Any, __: Any) -> jax.Array:
        x, targets = own[0], jax.nn.one_hot(own[1], num_classes)
        ridged = penalty * jnp.eye(min(x.shape))
        if len(x) < x.shape[1]:
            return x.T @ jnp.linalg.solve(x @ x.T + ridged, targets)
        return jnp.linalg.solve(x.T @ x + ridged, x.T @ targets)

    return Member(solve, lambda weights, x: x @ weights)


def _batch(key: jax.Array, own: Any, size: int) -> Any:
    """Draws rows with replacement, or takes all if they are no more than `size`."""
    if len(own[1]) <= size:
        return own
    rows = jax.random.randint(key, (size,), 0, len(own[1]))
    return own[0][rows], own[1][rows]


def _data_key(trainer: Trainer, state: TrainState) -> jax.Array:
    return jax.random.fold_in(trainer.step_key(state), 2**31)


def supervised(trainer: Trainer, *, steps: int, batch_size: int) -> Member:
    """Any trainer, on minibatches of the member's rows."""

    def step(state: TrainState, _: jax.Array, own: Any, __: Any) -> Any:
        state, info = trainer.step(
            state, *_batch(_data_key(trainer, state), own, batch_size)
        )
        return state, info.loss

    return Member(
        lambda key, own, _: trainer.init(key, own[0][:2]), trainer.logits, step, steps
    )


def fixmatch(model: Model, recipe: FixMatch, *, weak: View, strong: View) -> Member:
    """FixMatch. `shared["pool"]` holds the rows without labels.

    Members take the same rows of the pool and the same views of them, drawn from
    `shared["seed"]`, so that a device makes them once for all its members.
    """
    trainer = recipe.trainer(model)

    def init(key: jax.Array, own: Any, shared: Any) -> TrainState:
        return trainer.init(key, weak(key, own[0][:2], shared))

    def step(state: TrainState, number: jax.Array, own: Any, shared: Any) -> Any:
        batch_key, view_key = jax.random.split(_data_key(trainer, state))
        x, labels = _batch(batch_key, own, recipe.batch_size)
        labelled = weak(view_key, x, shared)
        views = Views(labelled, labelled[:0], labelled[:0])
        if size := recipe.unlabelled_batch_size:
            keys = jax.random.split(
                jax.random.fold_in(jax.random.key(shared["seed"]), number), 3
            )
            pool = shared["pool"]
            rows = pool[jax.random.randint(keys[0], (size,), 0, len(pool))]
            views = Views(
                labelled, weak(keys[1], rows, shared), strong(keys[2], rows, shared)
            )
        state, info = recipe.step(trainer, state, views, labels)
        return state, info.loss

    return Member(init, trainer.logits, step, recipe.steps)


def by_recipe(
    model: Model, recipe: Recipe, loss: Loss, judge: Loss, rows: int
) -> Member:
    """What `train` does, epoch by epoch, keeping the average with the best held-out loss.

    `own` is [rows] of indices into `shared`, in a random order, and their targets. The
    first of them are held out, and `judge` gives their loss.
    """
    held_out = int(rows * recipe.validation_fraction)
    trainer = recipe.trainer(model, loss, rows - held_out)
    steps, size = (
        recipe.steps_per_epoch(rows - held_out),
        min(recipe.batch_size, rows - held_out),
    )

    def init(key: jax.Array, own: Any, x: jax.Array) -> Any:
        state = trainer.init(key, x[:2])
        return (
            state,
            jnp.arange(held_out, rows),
            (jnp.float32(jnp.inf), jax.tree.map(jnp.copy, state.average)),
        )

    def step(carried: Any, number: jax.Array, own: Any, x: jax.Array) -> Any:
        state, order, best = carried

        def batch(places: Any) -> tuple[jax.Array, Any]:
            return x[own[0][places]], jax.tree.map(lambda array: array[places], own[1])

        def better(best: Any) -> Any:
            inputs, targets = batch(slice(held_out))
            score = (
                judge(trainer.logits(state, inputs), targets).mean()
                if held_out
                else jnp.float32(0)
            )
            return jax.tree.map(
                lambda new, old: jnp.where(score <= best[0], new, old),
                (score, state.average),
                best,
            )

        place = number % steps
        order = jax.lax.cond(
            place == 0,
            lambda: jax.random.permutation(_data_key(trainer, state), order),
            lambda: order,
        )
        state, info = trainer.step(
            state, *batch(jax.lax.dynamic_slice(order, (place * size,), (size,)))
        )
        return (
            state,
            order,
            jax.lax.cond(place == steps - 1, better, lambda best: best, best),
        ), info.loss

    return Member(
        init,
        lambda carried, x: eval_logits(trainer.model, carried[2][1], x),
        step,
        recipe.epochs * steps,
    )
