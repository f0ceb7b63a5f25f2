"""Ready-made ensemble members, such as PATE's teachers, for `train_ensemble`.

Unless a member says otherwise, the data that it alone trains on, `own` in `train_ensemble`,
is a pair of features and labels. For `supervised`, each may be any pytree of arrays.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp

from labeldp_jax import augment, errors
from labeldp_jax.training import parallel, shapes
from labeldp_jax.training.adapters import Model, Variables
from labeldp_jax.training.fixmatch import FixMatch
from labeldp_jax.training.forward import eval_logits
from labeldp_jax.training.recipe import Recipe
from labeldp_jax.training.trainer import Augment, Loss, StepInfo, Trainer, TrainState
from labeldp_jax.training.vectorized import InformingStep, Member

__all__ = ["fixmatch", "ridge", "supervised"]

View = Callable[[jax.Array, jax.Array, Any], jax.Array]
"""Maps a key, some rows and the shared data to inputs of the model."""

Scale = Callable[[jax.Array], jax.Array]

Examples = tuple[chex.ArrayTree, chex.ArrayTree]
"""One member's features and labels."""

_Best = tuple[jax.Array, Variables]
"""The lowest held-out loss so far, and the average that had it."""

_Epochs = tuple[TrainState, jax.Array, _Best]
"""The state of `by_recipe`, with this epoch's order of the rows in the middle."""

_Tree = TypeVar("_Tree")


def _count_rows(examples: Examples) -> int:
    return shapes.common_length(
        "A member's features and labels", (examples[0], examples[1])
    )


def ridge(num_classes: int, penalty: float = 0.3) -> Member:
    """Returns a member that fits ridge regression to one-hot labels, in closed form.

    Its rows of features should have an L2 norm of 1.
    """

    @jax.default_matmul_precision("highest")  # An accelerator's default is too coarse.
    def solve(
        _: jax.Array, examples: tuple[jax.Array, jax.Array], __: object
    ) -> jax.Array:
        _count_rows(examples)
        x = examples[0]
        if not jax.tree_util.all_leaves([x]):
            raise errors.DataError("A ridge member's features must be one matrix.")
        targets = jax.nn.one_hot(examples[1], num_classes)
        ridged = penalty * jnp.eye(min(x.shape))
        if len(x) < x.shape[1]:
            return x.T @ jnp.linalg.solve(x @ x.T + ridged, targets)
        return jnp.linalg.solve(x.T @ x + ridged, x.T @ targets)

    return Member(solve, lambda weights, x: x @ weights)


def _batch(key: jax.Array, examples: Examples, size: int) -> Examples:
    """Draws rows with replacement, or takes all if they are no more than `size`."""
    count = _count_rows(examples)
    if count <= size:
        return examples
    rows = jax.random.randint(key, (size,), 0, count)
    return shapes.take((examples[0], examples[1]), rows)


def _data_key(trainer: Trainer, state: TrainState) -> jax.Array:
    return jax.random.fold_in(trainer.step_key(state), 2**31)


def supervised(trainer: Trainer, *, steps: int, batch_size: int) -> Member:
    """Returns a member that takes `steps` steps of `trainer`, on minibatches of its own rows.

    If the trainer has an `axis_name`, every device holds all of those rows, and trains
    on its share of each minibatch.
    """
    errors.integer("steps", steps, 0)
    errors.integer("batch_size", batch_size, 1)

    def step(
        state: TrainState, _: jax.Array, examples: Examples, __: object
    ) -> tuple[TrainState, StepInfo]:
        batch = _batch(_data_key(trainer, state), examples, batch_size)
        return trainer.step(state, *parallel.own_rows(batch, trainer.axis_name))

    return Member(
        lambda key, examples, _: trainer.init(key, shapes.take(examples[0], slice(2))),
        trainer.logits,
        InformingStep(step),
        steps,
    )


def _takes_shared(view: Augment | View) -> bool:
    try:
        inspect.signature(view).bind("key", "rows", "shared")
    except TypeError:
        return False
    return True


def _bytes_to_unit(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) / 255 if x.dtype == jnp.uint8 else x


def _unchanged(x: _Tree) -> _Tree:
    return x


def _scaled(view: Callable[..., jax.Array], scale: Scale) -> View:
    if _takes_shared(view):
        return lambda key, rows, shared: scale(view(key, rows, shared))
    return lambda key, rows, _: scale(view(key, rows))


def _pool(shared: object) -> jax.Array:
    if not isinstance(shared, Mapping) or not len(shared.get("pool", ())):
        raise errors.SettingsError(
            'FixMatch needs rows without labels: pass shared={"pool": images}.'
        )
    return shared["pool"]


def fixmatch(
    model: Model,
    recipe: FixMatch,
    *,
    weak: Augment | View = augment.weak_view,
    strong: Augment | View = augment.strong_view,
    scale: Scale | None = None,
) -> Member:
    """Returns a member that learns by FixMatch, from its labelled rows and an unlabelled pool.

    The unlabelled rows are `shared["pool"]`.

    Members that get a `shared["seed"]` draw from it the same rows of the pool and the same
    views of them, so that a device makes them once for all its members. Without one, each
    draws them from its own key. With the recipe's `axis_name`, every device makes the
    views of the whole batch, and trains on its share.

    Args:
      model: Any kind that `as_module` takes.
      recipe: The settings.
      weak: Maps a key and some rows to a view of each. It gets `shared` as a third
        argument if it takes one.
      strong: The same, for the strong view.
      scale: Maps every view, and the rows to predict, to inputs of the model. By
        default uint8 is divided by 255; but if both views take `shared`, the model
        gets their results, and the rows to predict, as they are.
    """
    trainer = recipe.trainer(model)
    give_inputs = _takes_shared(weak) and _takes_shared(strong)
    to_inputs = scale or (_unchanged if give_inputs else _bytes_to_unit)
    weak_inputs = _scaled(weak, to_inputs)
    strong_inputs = _scaled(strong, to_inputs)

    def init(key: jax.Array, examples: Examples, shared: chex.ArrayTree) -> TrainState:
        return trainer.init(
            key, weak_inputs(key, shapes.take(examples[0], slice(2)), shared)
        )

    def step(
        state: TrainState, number: jax.Array, examples: Examples, shared: chex.ArrayTree
    ) -> tuple[TrainState, StepInfo]:
        batch_key, view_key, pool_key = jax.random.split(_data_key(trainer, state), 3)
        x, labels = _batch(batch_key, examples, recipe.batch_size)
        labelled = weak_inputs(view_key, x, shared)
        unlabelled = (shapes.take(labelled, slice(0)),) * 2
        if size := recipe.unlabelled_batch_size:
            pool = _pool(shared)
            if to_inputs is _bytes_to_unit and pool.dtype != x.dtype:
                raise errors.DataError(
                    f"The pool is {pool.dtype} and the labelled rows are {x.dtype}. "
                    "Give both the same type and scale."
                )
            if "seed" in shared:
                pool_key = jax.random.fold_in(jax.random.key(shared["seed"]), number)
            keys = jax.random.split(pool_key, 3)
            rows = pool[jax.random.randint(keys[0], (size,), 0, len(pool))]
            unlabelled = (
                weak_inputs(keys[1], rows, shared),
                strong_inputs(keys[2], rows, shared),
            )
        # Batch norm weighs the two kinds of row by their numbers, so share both or neither.
        count = parallel.count_devices(trainer.axis_name)
        if len(labels) % count == 0 and size % count == 0:
            labelled, labels = parallel.own_rows((labelled, labels), trainer.axis_name)
            unlabelled = parallel.own_rows(unlabelled, trainer.axis_name)
        return recipe.step(trainer, state, (labelled, *unlabelled), labels)

    def output(state: TrainState, x: jax.Array) -> jax.Array:
        return trainer.logits(state, to_inputs(x))

    return Member(init, output, InformingStep(step), recipe.steps)


def by_recipe(
    model: Model, recipe: Recipe, loss: Loss, judge: Loss, rows: int
) -> Member:
    """Returns a member that trains as `train` does, and keeps the best epoch's average.

    `own` is [rows] of indices into `shared`, in a random order, and their targets. The
    first of them are held out, and `judge` gives their loss.
    """
    held_out = int(rows * recipe.validation_fraction)
    trainer = recipe.trainer(model, loss, rows - held_out)
    steps = recipe.steps_per_epoch(rows - held_out)
    size = min(recipe.batch_size, rows - held_out)

    def init(key: jax.Array, own: Examples, x: jax.Array) -> _Epochs:
        state = trainer.init(key, x[:2])
        best = jnp.float32(jnp.inf), jax.tree.map(jnp.copy, state.average)
        return state, jnp.arange(held_out, rows), best

    def step(
        carried: _Epochs, number: jax.Array, own: Examples, x: jax.Array
    ) -> tuple[_Epochs, jax.Array]:
        state, order, best = carried

        def batch(places: jax.Array | slice) -> Examples:
            indices, targets = shapes.take(own, places)
            return x[indices], targets

        def shuffled(order: jax.Array) -> jax.Array:
            return jax.random.permutation(_data_key(trainer, state), order)

        def better(best: _Best) -> _Best:
            score = jnp.float32(0)
            if held_out:
                inputs, targets = batch(slice(held_out))
                score = judge(trainer.logits(state, inputs), targets).mean()
            choose = functools.partial(jnp.where, score <= best[0])
            return jax.tree.map(choose, (score, state.average), best)

        place = number % steps
        order = jax.lax.cond(place == 0, shuffled, _unchanged, order)
        places = jax.lax.dynamic_slice(order, (place * size,), (size,))
        state, info = trainer.step(state, *batch(places))
        best = jax.lax.cond(place == steps - 1, better, _unchanged, best)
        return (state, order, best), info.loss

    def output(carried: _Epochs, x: jax.Array) -> jax.Array:
        _, _, (_, variables) = carried
        return eval_logits(trainer.model, variables, x)

    return Member(init, output, step, recipe.epochs * steps)
