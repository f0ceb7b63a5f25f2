"""Detects the JAX transformations around a call, under which a ledger could undercount.

Python runs the body of a vmap or a scan once, however many releases it makes. JAX
gives out its current trace, but has no public way to ask what kind it is. So only
the kinds named here count as running once, and any other leads to a refusal.
"""

import inspect
import weakref
from collections.abc import Iterator

from jax.core import Trace
from jax.extend import core

from labeldp_jax import errors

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


def check_charge() -> weakref.ref[Trace] | None:
    """Raises if a charge made here may be repeated; else names the innermost trace."""
    around = list(active())
    if any(_kind(trace) not in _RUN_ONCE for trace in around):
        raise errors.SettingsError(
            "Under vmap, pmap, shard_map, scan or another JAX loop, the ledger would "
            "count many releases as one. Call add outside, with count= their number."
        )
    return weakref.ref(around[0]) if around else None


def is_jit_preparing_outputs() -> bool:
    """Whether jit called the calling flatten rule, for the structure of its results.

    After its first run, jit flattens the results again, and keeps that structure
    for all later runs. Should JAX rename that step, ledgers stay right but slow.
    """
    frame = inspect.currentframe()
    for _ in range(3):  # Past this function, the rule, and JAX's wrapper of it.
        frame = frame and frame.f_back
    return bool(frame and frame.f_code.co_name == "reflatten_outputs_for_dispatch")
