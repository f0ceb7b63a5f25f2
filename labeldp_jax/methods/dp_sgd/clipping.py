"""Per-example clipping: the sum of clipped gradients, without each row's dense kernels.

A dense kernel's gradient for one row is its input times its output's gradient. So the
latter is clipped, scaled by the input's length, and the input's direction is multiplied
in afterwards. That direction is no longer than 1, so the bound holds whatever the model
does.

Rounding is bounded beforehand. Adding n numbers in float32, in any order, errs by at
most about n * 2**-24 of the sum of their sizes. So no float32 sum here is long: lengths
are added in levels, and rows in blocks, whose sums are then added exactly.
"""

import collections
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.linen.module import InterceptorContext

from labeldp_jax import errors
from labeldp_jax.methods.dp_sgd import exact_sum

_UNIT = 2.0**-24  # The most relative error of one operation in float32.
_SQUARES_PER_LEVEL = 256
_MIN_MARGIN = 1.001

_Path = tuple[str, ...]


def margin(params: optax.Params, rounded_rows: int = 0) -> float:
    """Returns what to divide clipped rows by, so that one moves a sum by at most 1.

    It is 1.001 for a model of up to 25 million parameters.

    Args:
      rounded_rows: The number of rows, if their total is to be rounded to float32.
    """
    # A gradient's length takes at most six levels, and a dense layer's input four. The
    # square root halves that to five, and one more covers the products and quotients.
    length = 1 + 6 * _SQUARES_PER_LEVEL * _UNIT
    # Two blocks differ between neighbours (see `sampling.poisson`), so four sums err.
    blocks = 4 * exact_sum.BLOCK * (exact_sum.BLOCK + 2) * _UNIT
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    grid = 4 * math.sqrt(size) * exact_sum.GRID / 2
    # Each of two totals is rounded once, and is a little longer than its rows at most.
    totals = 2 * rounded_rows * _UNIT * (1 + blocks + grid)
    return max(length * (1 + blocks + totals) / (1 - grid), _MIN_MARGIN)


def _sum_in_levels(terms: jax.Array) -> jax.Array:
    """Returns the sum of a vector, with a relative error that hardly grows with its size."""
    while len(terms) > _SQUARES_PER_LEVEL:
        padded = jnp.pad(terms, (0, -len(terms) % _SQUARES_PER_LEVEL))
        # The barrier keeps the compiler from merging the levels into one long sum.
        terms = jax.lax.optimization_barrier(
            padded.reshape(-1, _SQUARES_PER_LEVEL).sum(1)
        )
    return terms.sum()


def _length(tree: optax.Updates) -> jax.Array:
    squares = [_sum_in_levels(leaf.ravel() ** 2) for leaf in jax.tree.leaves(tree)]
    return jnp.sqrt(_sum_in_levels(jax.lax.optimization_barrier(jnp.stack(squares))))


def _clip(
    gradient: optax.Updates, clip_norm: float, weight: jax.Array
) -> optax.Updates:
    """Returns the gradient over `clip_norm`, cut to length 1, times `weight`.

    NaN and infinity count as 0.
    """
    scaled = jax.tree.map(
        lambda leaf: jnp.nan_to_num(leaf / clip_norm, posinf=0, neginf=0), gradient
    )
    scale = weight / jnp.maximum(_length(scaled), 1)
    return jax.tree.map(lambda leaf: scale.astype(leaf.dtype) * leaf, scaled)


def check_precision(params: optax.Params) -> None:
    """Raises for half precision or complex numbers, whose lengths clipping gets wrong."""
    types = [leaf.dtype for leaf in jax.tree.leaves(params)]
    if any(kind.itemsize < 4 or kind.kind == "c" for kind in types):
        raise errors.SettingsError(
            "DP-SGD needs float32 parameters. Set the model's param_dtype to that."
        )


def _watching(
    watch: Callable[[nn.Dense, jax.Array, jax.Array], jax.Array],
) -> AbstractContextManager[None]:
    """Passes each call of a dense layer, with its input and output, through `watch`."""

    def intercept(
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: InterceptorContext,
    ) -> object:
        output = call(*args, **kwargs)
        if type(context.module) is nn.Dense and context.method_name == "__call__":
            return watch(context.module, (*args, *kwargs.values())[0], output)
        return output

    return nn.intercept_methods(intercept)


def _dense_kernels(
    loss: Callable[..., jax.Array],
    leaves: list[jax.Array],
    row: tuple[chex.ArrayTree, ...],
) -> dict[_Path, int]:
    """Finds the kernels whose only use is one plain product with a row, as one vector.

    Returns:
      For the path of each such layer, its kernel's place in `leaves`.
    """
    calls: collections.Counter[_Path] = collections.Counter()
    places = {}

    def watched(leaves: list[jax.Array], *row: chex.ArrayTree) -> jax.Array:
        def note(layer: nn.Dense, inputs: jax.Array, output: jax.Array) -> jax.Array:
            calls[layer.path] += 1
            kernel: jax.Array = layer.get_variable("params", "kernel")
            for place, leaf in enumerate(leaves):
                if leaf is kernel and inputs.shape == (1, len(leaf)):
                    places[layer.path] = place
            return output

        with _watching(note):
            return loss(leaves, *row)

    traced = jax.make_jaxpr(watched)(leaves, *row).jaxpr
    if any(type(effect).__name__ == "NamedAxisEffect" for effect in traced.effects):
        raise errors.SettingsError(
            "The model or the loss reaches across a mapped axis, so one row would move "
            "the gradients of others. Leave out its psum or pmean."
        )

    def uses(place: int) -> list[str]:
        value = traced.invars[place]
        readers = [e for e in traced.eqns if any(v is value for v in e.invars)]
        return [reader.primitive.name for reader in readers]

    return {
        path: place
        for path, place in places.items()
        if calls[path] == 1 and uses(place) == ["dot_general"]
    }


def add_clipped(
    totals: list[exact_sum.ExactSum],
    loss: Callable[..., jax.Array],
    leaves: list[jax.Array],
    rows: tuple[chex.ArrayTree, ...],
    weights: jax.Array,
    clip_norm: float,
) -> list[exact_sum.ExactSum]:
    """Adds the rows' gradients to `totals`, each clipped and then divided by `clip_norm`.

    Args:
      totals: One for each of `leaves`.
      loss: Maps `leaves` and the arguments of one row to its loss.
      leaves: The arrays of the parameters.
      rows: The arguments, with a first axis of rows.
      weights: For each row, one over the `margin`, or 0 if it is padding.
    """
    check_precision(leaves)
    kernels = _dense_kernels(loss, leaves, jax.tree.map(lambda array: array[0], rows))
    factored = set(kernels.values())
    # In place of a factored kernel, a shift of its layer's output is differentiated.
    start = [
        jnp.zeros_like(leaf[0]) if place in factored else leaf
        for place, leaf in enumerate(leaves)
    ]

    def watched(
        moved: list[jax.Array], *row: chex.ArrayTree
    ) -> tuple[jax.Array, dict[int, jax.Array]]:
        inputs = {}

        def tap(
            layer: nn.Dense, layer_input: jax.Array, output: jax.Array
        ) -> jax.Array:
            if (place := kernels.get(layer.path)) is None:
                return output
            inputs[place] = layer_input[0].astype(leaves[place].dtype)
            return output + moved[place].astype(output.dtype)

        used = [leaves[i] if i in factored else leaf for i, leaf in enumerate(moved)]
        with _watching(tap):
            return loss(used, *row), inputs

    def one(
        row: tuple[chex.ArrayTree, ...], weight: jax.Array
    ) -> tuple[optax.Updates, dict[int, jax.Array]]:
        gradient, inputs = jax.grad(watched, has_aux=True)(start, *row)
        directions = {}
        for place, layer_input in inputs.items():
            length = _length(layer_input) + 1e-12
            gradient[place] *= length
            directions[place] = jnp.where(jnp.isfinite(length), layer_input / length, 0)
        return _clip(gradient, clip_norm, weight), directions

    clipped, directions = jax.vmap(one)(rows, weights)
    return [
        total.add_products(directions[place], clipped[place])
        if place in factored
        else total.add_rows(clipped[place])
        for place, total in enumerate(totals)
    ]
