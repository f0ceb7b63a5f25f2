"""Sweeps: the states of several runs as the lanes of one, which a vmapped step trains."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import accounting, array_ops, randomness
from labeldp_jax.accounting import ledger
from labeldp_jax.errors import SettingsError

_State = TypeVar("_State")


def run_mark(noise_key: jax.Array, *parts: np.ndarray | jax.Array) -> str:
    """Returns a public digest of a noise key and of what else decides a run's noisy outputs.

    It hashes a child of the key that draws no noise, so it tells nothing of the noise.
    """
    child = jax.random.key_data(randomness.named_key(noise_key, "mark"))
    return array_ops.digest(*map(np.asarray, (child, *parts)))


def _is_ledger(node: object) -> bool:
    return isinstance(node, accounting.Ledger)


def _form(state: object) -> tuple[object, list[str]]:
    """Returns what lanes must share: the structure, and each array's type and shape."""
    leaves, structure = jax.tree.flatten(state, _is_ledger)
    return structure, [
        "ledger" if _is_ledger(leaf) else f"{jnp.result_type(leaf)}{np.shape(leaf)}"
        for leaf in leaves
    ]


def _stacked(*lanes: jax.Array) -> jax.Array | accounting.Ledger:
    return ledger.stack(lanes) if _is_ledger(lanes[0]) else jnp.stack(lanes)  # type: ignore[arg-type]


def _check_copies(lanes: list[Any]) -> None:
    """Raises if lanes that would be charged once hold different noisy outputs."""
    seen: dict[str, str] = {}
    for lane in lanes:
        if hasattr(lane, "_released") and lane.ledger is not None:
            run, released = (
                array_ops.digest(*map(np.asarray, jax.tree.leaves(tree)))
                for tree in (lane.ledger, lane._released())
            )
            if seen.setdefault(run, released) != released:
                raise SettingsError(
                    "Two lanes went on from one state or one noise key, and only one "
                    "was paid for. Call init for each with a fresh secret_key()."
                )


def stack(states: Iterable[_State]) -> _State:
    """Stacks the states of several runs on one data set, for one vmapped step to train them.

    The runs may differ in their seeds, their epsilons and their noise. Each array of the
    result has a first axis of lanes, and the `step` of any lane's method trains them all.
    Its `guarantee()` is that of all the lanes together: each release is charged once,
    however many lanes share it.

    >>> import labeldp_jax as ldp, optax
    >>> x, y = ldp.data.read("digits").train
    >>> methods = [ldp.methods.alibi(ldp.models.Linear(10), optax.adam(1e-3),
    ...                              ldp.mechanisms.Laplace(epsilon=e, num_classes=10))
    ...            for e in (1.0, 2.0)]
    >>> sweep = stack(m.init(jax.random.key(0), ldp.secret_key(), x, y) for m in methods)
    >>> rows = jnp.arange(64)
    >>> sweep, info = jax.vmap(methods[0].step, (0, None, None))(sweep, x[rows], rows)
    >>> sweep.guarantee().epsilon, [lane.guarantee().epsilon for lane in unstack(sweep)]
    (3.0, [1.0, 2.0])
    """
    lanes = [s._as_lane() if hasattr(s, "_as_lane") else s for s in states]
    forms = [_form(lane) for lane in lanes]
    if not lanes or any(form != forms[0] for form in forms):
        raise SettingsError(
            "Give one or more states of one method, with the same model, optimiser, "
            "rows and kind of mechanism. Only their seeds, epsilons and noise may differ."
        )
    sweep = jax.tree.map(_stacked, *lanes, is_leaf=_is_ledger)
    _check_copies(lanes)
    return sweep


def unstack(sweep: _State) -> list[_State]:
    """Returns the lanes of a stack as separate states, each with its own guarantee.

    That guarantee covers a lane by itself. If you choose a lane by looking at the others,
    or publish several, the guarantee is the stack's.
    """
    leaves, structure = jax.tree.flatten(sweep)
    lengths = {np.shape(leaf)[:1] for leaf in leaves}
    if len(lengths) != 1 or () in lengths:
        raise SettingsError(
            "Give a stack, whose arrays all have a first axis of lanes."
        )
    lanes = [jax.tree.unflatten(structure, lane) for lane in zip(*leaves, strict=True)]
    return [lane._alone() if hasattr(lane, "_alone") else lane for lane in lanes]
