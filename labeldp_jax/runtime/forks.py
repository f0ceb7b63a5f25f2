"""A process that was forked after JAX had started lacks its threads, and would wait for ever."""

import os
import sys

from labeldp_jax.errors import SettingsError

_orphaned: set[int] = set()


def _note_fork() -> None:
    bridge = sys.modules.get("jax._src.xla_bridge")
    # Asking through a function would take a lock, which a thread of the parent may hold.
    if getattr(bridge, "_backends", None):
        _orphaned.add(os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def check_jax_runs() -> None:
    """Raises if JAX would hang in this process."""
    if os.getpid() in _orphaned:
        raise SettingsError(
            "This model needs JAX, which cannot run in a process that was forked after it had "
            "started. Load the model in each worker, or start the workers by spawn."
        )
