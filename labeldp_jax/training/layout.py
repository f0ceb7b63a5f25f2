"""How an ensemble's members lie on one host's devices: the fastest form, by backend."""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np

_CPU_BYTES = 2**26  # For the values of one device's members. More leaves the cache.
_SMALL_BYTES = 2**29  # A larger member keeps the cores busy by itself.
_MOST_THREADS = 8


def _identity(tree: Any) -> Any:
    return tree


class Layout(NamedTuple):
    """`width` members on each device, and that once for each of `threads`.

    An axis of length 1 is left out, since XLA would copy the state through it at every step.

    Attributes:
      stretch: The steps of one compiled loop.
    """

    devices: list[Any]
    width: int
    threads: int
    stretch: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of what the members own."""
        return tuple(n for n in (len(self.devices), self.width) if n > 1)

    def spread(
        self, function: Callable[..., Any], axes: tuple[int | None, ...], **options: Any
    ) -> Callable[..., Any]:
        """Maps over the members; an argument whose axis is None comes from `copied`."""
        function = jax.vmap(function, axes) if self.width > 1 else function
        if len(self.devices) == 1:
            return jax.jit(function, **options)
        return jax.pmap(function, devices=self.devices, **options)

    def copied(self, tree: Any) -> Any:
        """Returns `tree` once for each device."""
        if (count := len(self.devices)) == 1:
            return tree
        return jax.tree.map(lambda a: np.broadcast_to(a, (count, *np.shape(a))), tree)

    def placed(self, tree: Any) -> Any:
        """Moves the members' own data, or what `copied` gave, to the devices."""
        if len(self.devices) == 1:
            return jax.device_put(tree, self.devices[0])
        return jax.pmap(_identity, devices=self.devices)(tree)


def _equations(jaxpr: Any) -> list[Any]:
    nested = [
        e for inner in jax.extend.core.subjaxprs(jaxpr) for e in _equations(inner)
    ]
    return [*jaxpr.eqns, *nested]


def choose(
    life: Callable[[Any, Any], Any], own: Any, shared: Any, devices: list[Any]
) -> Layout:
    """Returns the layout for members that each compute `life(own, shared)`."""
    # In a trace of 101 members, their own values are those with an axis of that length.
    many = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(
            (101, *a.shape[1:]), jax.dtypes.canonicalize_dtype(a.dtype)
        ),
        own,
    )
    jaxpr = jax.make_jaxpr(jax.vmap(life, (0, None)))(many, shared).jaxpr
    equations = _equations(jaxpr)
    values = [*jaxpr.invars, *(v for e in equations for v in e.outvars)]
    shapes = [getattr(value.aval, "shape", ()) for value in values]
    each = max(4 * sum(math.prod(shape) for shape in shapes if 101 in shape) // 101, 1)
    if devices[0].platform != "cpu":
        limit = (devices[0].memory_stats() or {}).get("bytes_limit", 2 * _CPU_BYTES)
        return Layout(devices, max(1, limit // 2 // each), 1, 25)

    cores = (
        len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count()
    )
    threads = (
        min(cores or 1, _MOST_THREADS)
        if len(devices) == 1 and each < _SMALL_BYTES
        else 1
    )
    # XLA's CPU convolution is several times slower under vmap, and in a loop.
    if any(e.primitive.name == "conv_general_dilated" for e in equations):
        return Layout(devices, 1, threads, 1)
    return Layout(
        devices, max(1, _CPU_BYTES // each), threads, 25 if each < _SMALL_BYTES else 1
    )
