"""The layout of an ensemble's members on one host's devices: the fastest form, by backend."""

import itertools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.extend.core
import numpy as np

from labeldp_jax.training import parallel

_CPU_BYTES = 2**26  # For the values of one device's members. More leaves the cache.
_SMALL_BYTES = 2**29  # A larger member keeps the cores busy by itself.
_MAX_THREADS = 8
_STRETCH = 25
_FILLED = 0.8  # Of an accelerator's free memory. Batched kernels need some more.
_ASSUMED_BYTES = 2**33  # For a device that does not tell its memory.
# On a CPU these spread themselves over XLA's thread pool, and block a thread of it meanwhile.
# Called from as many threads as the pool has, they can wait for each other for ever.
_SELF_THREADED = {
    *("cholesky", "lu", "triangular_solve", "tridiagonal_solve"),
    *("geqrf", "householder_product", "qr"),
    *("eig", "eigh", "fft", "svd"),
}
# In a trace of so many members, their own values are those with an axis of that length.
_TRACED_MEMBERS = 101

_Tree = TypeVar("_Tree")


def _identity(tree: _Tree) -> _Tree:
    return tree


class Layout(NamedTuple):
    """`width` members on each device, and that once for each of `threads`.

    An axis of length 1 is left out, since XLA would copy the state through it at every step.

    Attributes:
      stretch: The steps of one compiled loop.
    """

    devices: list[jax.Device]
    width: int
    threads: int
    stretch: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of the members' states and data."""
        return tuple(n for n in (len(self.devices), self.width) if n > 1)

    @property
    def members(self) -> int:
        """How many one host trains at once."""
        return len(self.devices) * self.width * self.threads

    def spread(
        self, function: Callable[..., Any], axes: tuple[int | None, ...], **options: Any
    ) -> Callable[..., Any]:
        """Returns `function` mapped over the members. An axis of None is for `copied`."""
        function = jax.vmap(function, axes) if self.width > 1 else function
        if len(self.devices) == 1:
            return jax.jit(function, **options)
        return jax.pmap(function, parallel.MEMBERS, devices=self.devices, **options)

    def copied(self, tree: _Tree) -> _Tree:
        """Returns `tree` once for each device."""
        if (count := len(self.devices)) == 1:
            return tree
        return jax.tree.map(lambda a: np.broadcast_to(a, (count, *np.shape(a))), tree)

    def placed(self, tree: _Tree) -> _Tree:
        """Moves the members' own data, or what `copied` gave, to the devices."""
        if len(self.devices) == 1:
            return jax.device_put(tree, self.devices[0])
        return jax.pmap(_identity, devices=self.devices)(tree)


class Work(NamedTuple):
    """What one member computes, and arguments of the right shapes.

    Attributes:
      init: Maps its own data and `shared` to a state.
      step: Maps a state, its own data and `shared` to a state.
      output: Maps a state and `batch` to an array.
      data: The data of all members, along the first axis.
    """

    init: Callable[..., chex.ArrayTree]
    step: Callable[..., chex.ArrayTree]
    output: Callable[..., jax.Array]
    data: chex.ArrayTree
    shared: chex.ArrayTree
    batch: chex.ArrayTree

    def data_shapes(self, *leading: int) -> chex.ArrayTree:
        """Returns the shapes of `data` with these axes in place of the members'."""
        return jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(
                (*leading, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype)
            ),
            self.data,
        )


def _bytes(tree: chex.ArrayTree) -> int:
    shapes = jax.tree.leaves(jax.eval_shape(_identity, tree))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in shapes)


def peak_bytes(work: Work) -> int:
    """Returns the most memory that one member holds at once, by the compiler's analysis."""
    data = work.data_shapes()
    state = jax.eval_shape(work.init, data, work.shared)

    def added(function: Callable[..., Any], *arguments: Any, **options: Any) -> int:
        compiled = jax.jit(function, **options).lower(*arguments).compile()
        if (used := compiled.memory_analysis()) is None:
            return 0  # Running out of memory will then find the width.
        results = used.output_size_in_bytes - used.alias_size_in_bytes
        return used.temp_size_in_bytes + results

    working = max(
        added(work.init, data, work.shared) - _bytes(state),
        added(work.step, state, data, work.shared, donate_argnums=0),
        added(work.output, state, work.batch),
    )
    return _bytes((state, data)) + working


def _for_accelerator(work: Work, devices: list[jax.Device]) -> Layout:
    memory = devices[0].memory_stats() or {}
    free = memory.get("bytes_limit", _ASSUMED_BYTES) - memory.get("bytes_in_use", 0)
    room = int(_FILLED * free) - _bytes(work.shared)
    return Layout(devices, max(1, room // max(peak_bytes(work), 1)), 1, _STRETCH)


def _equations(jaxpr: jax.extend.core.Jaxpr) -> list[jax.extend.core.JaxprEqn]:
    inner = map(_equations, jax.extend.core.subjaxprs(jaxpr))
    return [*jaxpr.eqns, *itertools.chain.from_iterable(inner)]


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _for_cpu(work: Work, devices: list[jax.Device]) -> Layout:
    """Returns the layout that fits the cache, counting every value that a member touches."""

    def life(
        data: chex.ArrayTree, shared: chex.ArrayTree, batch: jax.Array
    ) -> jax.Array:
        return work.output(work.step(work.init(data, shared), data, shared), batch)

    trace = jax.make_jaxpr(jax.vmap(life, (0, None, None)))
    jaxpr = trace(work.data_shapes(_TRACED_MEMBERS), work.shared, work.batch).jaxpr
    equations = _equations(jaxpr)
    values = [*jaxpr.invars, *(v for e in equations for v in e.outvars)]
    shapes = [getattr(value.aval, "shape", ()) for value in values]
    own_values = sum(math.prod(shape) for shape in shapes if _TRACED_MEMBERS in shape)
    member_bytes = max(4 * own_values // _TRACED_MEMBERS, 1)
    is_small = member_bytes < _SMALL_BYTES

    primitives = {equation.primitive.name for equation in equations}
    may_thread = len(devices) == 1 and is_small and not primitives & _SELF_THREADED
    threads = min(_count_cores(), _MAX_THREADS) if may_thread else 1
    # XLA's CPU convolution is several times slower under vmap, and in a loop.
    if "conv_general_dilated" in primitives:
        return Layout(devices, 1, threads, 1)
    width = max(1, _CPU_BYTES // member_bytes)
    return Layout(devices, width, threads, _STRETCH if is_small else 1)


def choose(work: Work, devices: list[jax.Device]) -> Layout:
    """Returns the layout for members that each do `work`."""
    is_cpu = devices[0].platform == "cpu"
    return _for_cpu(work, devices) if is_cpu else _for_accelerator(work, devices)
