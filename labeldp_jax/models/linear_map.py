"""A linear function with a transpose of our own, for the rule of a `jax.custom_jvp`.

It gives a layer a fast gradient and leaves every other derivative working. A
`jax.custom_vjp` forbids forward mode, and `linear_call` cannot be differentiated in its
constants, as a Hessian-vector product needs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[jax.Array]
Function = Callable[[Arrays, Arrays], Arrays]
"""Maps constants and inputs to outputs that are linear in the inputs."""

_primitive = core.Primitive("labeldp_linear_map")
_primitive.multiple_results = True


def linear_map(
    function: Function, transpose: Function, constants: Arrays, inputs: Arrays
) -> Arrays:
    """Returns `function(constants, inputs)`; reverse mode runs `transpose` in its place."""
    return _primitive.bind(
        *constants,
        *inputs,
        function=function,
        transpose=transpose,
        split=len(constants),
    )


def _run(*operands: jax.Array, function: Function, split: int, **_: Function) -> Arrays:
    return list(function(operands[:split], operands[split:]))


def _shapes(
    *operands: jax.core.ShapedArray, **rule: Any
) -> Sequence[jax.core.AbstractValue]:
    return jax.make_jaxpr(functools.partial(_run, **rule))(*operands).out_avals


def _jvp(operands: Arrays, tangents: Arrays, **rule: Any) -> tuple[Arrays, Arrays]:
    filled = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(functools.partial(_run, **rule), list(operands), filled)


def _transpose(
    slopes: Arrays, *operands: jax.Array, transpose: Function, split: int, **_: Function
) -> list[jax.Array | None]:
    backs = transpose(operands[:split], [ad.instantiate_zeros(s) for s in slopes])
    return [
        back if ad.is_undefined_primal(operand) else None
        for operand, back in zip(operands, [*[None] * split, *backs], strict=True)
    ]


def _batch(
    operands: Arrays,
    axes: Sequence[int | None],
    *,
    function: Function,
    transpose: Function,
    split: int,
) -> tuple[Arrays, list[int]]:
    constant_axes, input_axes = tuple(axes[:split]), tuple(axes[split:])

    def mapped_transpose(constants: Arrays, slopes: Arrays) -> Arrays:
        backs = jax.vmap(transpose, (constant_axes, 0))(tuple(constants), slopes)
        return [
            back.sum(0) if axis is None else jnp.moveaxis(back, 0, axis)
            for back, axis in zip(backs, input_axes, strict=True)
        ]

    mapped = jax.vmap(function, (constant_axes, input_axes))
    outputs = linear_map(mapped, mapped_transpose, operands[:split], operands[split:])
    return outputs, [0] * len(outputs)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_shapes)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
