"""The sum of rows' clipped gradients, without writing out each row's dense kernels.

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
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from labeldp_jax import errors
from labeldp_jax.methods.dp_sgd import exact_sum

_UNIT = 2.0**-24  # The most relative error of one operation in float32.
_SQUARES_PER_LEVEL = 256
_LEAST_MARGIN = 1.001


def margin(params: Any, rounded_rows: int = 0) -> float:
    """Returns what to divide clipped rows by, so that one moves a sum by at most 1.

    It is 1.001 for a model of up to 25 million parameters.

    Args:
      rounded_rows: The number of rows, if their total is to be rounded to float32.
    """
    # A gradient's length takes at most six levels, and a dense layer's input four. The
    # square root halves that to five, and one more covers the products and quotients.
    length = 1 + 6 * _SQUARES_PER_LEVEL * _UNIT
    # Two blocks differ between neighbours (see `DpSgd.sample`), so four sums err.
    blocks = 4 * exact_sum.BLOCK * (exact_sum.BLOCK + 2) * _UNIT
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    grid = 4 * math.sqrt(size) * exact_sum.GRID / 2
    # Each of two totals is rounded once, and is a little longer than its rows at most.
    totals = 2 * rounded_rows * _UNIT * (1 + blocks + grid)
    return max(length * (1 + blocks + totals) / (1 - grid), _LEAST_MARGIN)


def _sum_in_levels(terms: jax.Array) -> jax.Array:
    """Returns the sum of a vector, with a relative error that hardly grows with its size."""
    while len(terms) > _SQUARES_PER_LEVEL:
        padded = jnp.pad(terms, (0, -len(terms) % _SQUARES_PER_LEVEL))
        # The barrier keeps the compiler from merging the levels into one long sum.
        terms = jax.lax.optimization_barrier(
            padded.reshape(-1, _SQUARES_PER_LEVEL).sum(1)
        )
    return terms.sum()


def _length(tree: Any) -> jax.Array:
    squares = [_sum_in_levels(leaf.ravel() ** 2) for leaf in jax.tree.leaves(tree)]
    return jnp.sqrt(_sum_in_levels(jax.lax.optimization_barrier(jnp.stack(squares))))


def _clip(gradient: Any, clip_norm: float, weight: jax.Array) -> Any:
    """Returns it over `clip_norm`, cut to length 1, times `weight`. NaN and infinity are 0."""
    scaled = jax.tree.map(
        lambda leaf: jnp.nan_to_num(leaf / clip_norm, posinf=0, neginf=0), gradient
    )
    scale = weight / jnp.maximum(_length(scaled), 1)
    return jax.tree.map(lambda leaf: scale.astype(leaf.dtype) * leaf, scaled)


def check_precision(params: Any) -> None:
    """Raises for half precision, in which rounding lets one row move a sum by far more than 1."""
    if any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(params)):
        raise errors.SettingsError(
            "DP-SGD needs float32 parameters. Set the model's param_dtype to that."
        )


def _watching(watch: Callable[[tuple[str, ...], Any, Any], Any]) -> Any:
    """Passes the name, input and output of each call of a dense layer through `watch`."""

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        if type(context.module) is nn.Dense and context.method_name == "__call__":
            return watch(
                (*context.module.path, "kernel"), (*args, *kwargs.values())[0], output
            )
        return output

    return nn.intercept_methods(intercept)


def _dense_kernels(
    loss: Callable[..., jax.Array], params: Any, row: Any
) -> list[tuple[str, ...]]:
    """Returns the kernels whose only use is one plain product with a row, as one vector."""
    calls = collections.defaultdict(list)

    def note(name: tuple[str, ...], inputs: Any, output: Any) -> Any:
        calls[name].append(inputs.shape)
        return output

    flat = traverse_util.flatten_dict(params)
    with _watching(note):
        traced = jax.make_jaxpr(
            lambda flat, *row: loss(traverse_util.unflatten_dict(flat), *row)
        )(flat, *row).jaxpr
    return [
        name
        for name, value in zip(sorted(flat), traced.invars, strict=False)
        if calls[name] == [(1, *flat[name].shape[:1])]
        and [e.primitive.name for e in traced.eqns if any(v is value for v in e.invars)]
        == ["dot_general"]
    ]


def add_clipped(
    total: Any,
    loss: Callable[..., jax.Array],
    params: Any,
    rows: Any,
    weights: jax.Array,
    clip_norm: float,
) -> Any:
    """Adds the rows' gradients to `total`, each clipped and then divided by `clip_norm`.

    Args:
      total: An `ExactSum` for each of `params`.
      loss: Maps `params` and the arguments of one row to its loss.
      rows: Those arguments, with a first axis of rows.
      weights: For each row, one over the `margin`, or 0 if it is padding.
    """
    check_precision(params)
    flat = traverse_util.flatten_dict(params)
    kernels = _dense_kernels(loss, params, jax.tree.map(lambda array: array[0], rows))
    start = flat | {
        name: jnp.zeros(flat[name].shape[1], flat[name].dtype) for name in kernels
    }

    def watched(moved: Any, *row: Any) -> tuple[jax.Array, Any]:
        inputs = {}

        def tap(name: tuple[str, ...], given: Any, output: Any) -> Any:
            if name not in kernels:
                return output
            inputs[name] = given[0].astype(flat[name].dtype)
            return output + moved[name].astype(output.dtype)

        with _watching(tap):
            return loss(
                traverse_util.unflatten_dict(moved | {n: flat[n] for n in kernels}),
                *row,
            ), inputs

    def one(row: Any, weight: jax.Array) -> tuple[Any, Any]:
        gradient, inputs = jax.grad(watched, has_aux=True)(start, *row)
        directions = {}
        for name, given in inputs.items():
            length = _length(given) + 1e-12
            gradient[name] *= length
            directions[name] = jnp.where(jnp.isfinite(length), given / length, 0)
        return _clip(gradient, clip_norm, weight), directions

    clipped, directions = jax.vmap(one)(rows, weights)
    return traverse_util.unflatten_dict(
        {
            name: before.add_products(directions[name], clipped[name])
            if name in kernels
            else before.add_rows(clipped[name])
            for name, before in traverse_util.flatten_dict(total).items()
        }
    )
