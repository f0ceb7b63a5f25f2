"""JAX traces: the transformations around a call, under which an account could undercount.

Python runs the body of a vmap or a scan once, however many releases it makes. JAX
gives out its current trace, but has no public way to ask what kind it is. So only
the kinds named here count as running once, and any other leads to a refusal.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import jax
from jax.core import Trace
from jax.extend import core

from labeldp_jax import errors

_Tree = TypeVar("_Tree")

_EAGER = "EvalTrace"
_RUN_ONCE = {
    _EAGER,
    "JVPTrace",
    "LinearizeTrace",
    "checkpoint / remat",
    "cond",
    "jit",
    "switch",
}


def _kind(trace: Trace) -> str:
    staged = getattr(getattr(trace, "frame", None), "debug_info", None)
    return getattr(staged, "traced_for", type(trace).__name__)


def active() -> Iterator[Trace]:
    """Yields the traces around the caller, innermost first; none in eager code."""
    with core.take_current_trace() as current:
        trace: Trace | None = current
    while trace is not None and _kind(trace) != _EAGER:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def may_repeat() -> bool:
    """Tells whether JAX may run the caller many times for this one call of Python's."""
    return any(_kind(trace) not in _RUN_ONCE for trace in active())


def check_charge() -> weakref.ref[Trace] | None:
    """Raises if a charge made here may be repeated; else returns the innermost trace."""
    if may_repeat():
        raise errors.SettingsError(
            "Under vmap, pmap, shard_map, scan or another JAX loop, the ledger would "
            "count many releases as one. Call add outside, with count= their number."
        )
    innermost = next(active(), None)
    return None if innermost is None else weakref.ref(innermost)


def check_eager_init() -> None:
    """Raises if a method's `init` is called under any JAX transformation."""
    if any(active()):
        raise errors.SettingsError(
            "init begins one run, and under jit, vmap or scan many would share its "
            "noise or its account. Call it outside them."
        )


def vmap_guard(message: str) -> Callable[[_Tree], _Tree]:
    """Returns an identity function that raises `message` if vmap batches its argument.

    It acts inside compiled functions too, whose Python code does not run again.
    """

    def refuse(*_: object) -> NoReturn:
        raise errors.SettingsError(message)

    identity = jax.custom_batching.custom_vmap(lambda tree: tree)
    identity.def_vmap(refuse)
    return identity


def is_jit_preparing_outputs() -> bool:
    """Tells whether jit called the calling flatten rule, for the structure of its results.

    After its first run, jit flattens the results again, and keeps that structure for all
    later runs. A checkpoint library flattens its template by the same call on the same
    object, so only the caller tells the two apart. A restored ledger must be read at once,
    while reading a step's result would wait for the device.

    Should JAX rename that step, ledgers stay right but slow.
    """
    frame = inspect.currentframe()
    for _ in range(3):  # Past this function, the rule, and JAX's wrapper of it.
        frame = frame and frame.f_back
    return bool(frame and frame.f_code.co_name == "reflatten_outputs_for_dispatch")
