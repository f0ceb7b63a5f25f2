"""A cohort: the members of an ensemble that one compiled program trains together.

A member's functions see that member's data alone. They are vmapped within a device
and pmapped across devices, and neither lets one member touch another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from labeldp_jax import array_ops
from labeldp_jax.runtime import devices
from labeldp_jax.training.layout import Layout


class Member(NamedTuple):
    """How to train and query one model of an ensemble, as pure functions.

    `own` is that model's data, and `shared` is data that every model sees.

    Attributes:
      init: Maps a key, `own` and `shared` to the first state.
      output: Maps a state and a batch of rows to an array with a row for each.
      step: Maps a state, the step's number, `own` and `shared` to a state and a loss.
      steps: How many to take; 0 for a model that `init` solves.
    """

    init: Callable[[jax.Array, Any, Any], Any]
    output: Callable[[Any, jax.Array], jax.Array]
    step: Callable[[Any, jax.Array, Any, Any], tuple[Any, jax.Array]] | None = None
    steps: int = 0


class Cohort(NamedTuple):
    """Some members' states and own data, on the devices."""

    state: chex.ArrayTree
    own: chex.ArrayTree


def plain(leaf: jax.Array) -> jax.Array:
    """Returns a key's words, or any other array as it is."""
    return jax.random.key_data(leaf) if devices.is_key(leaf) else leaf


class Program:
    """A member's functions, compiled for one layout."""

    def __init__(
        self,
        member: Member,
        key: jax.Array,
        own: chex.ArrayTree,
        shared: chex.ArrayTree,
        laid: Layout,
    ) -> None:
        def start(index: jax.Array, own: Any, words: jax.Array, shared: Any) -> Any:
            root = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
            return member.init(jax.random.fold_in(root, index), own, shared)

        def stretch(state: Any, first: Any, end: Any, own: Any, shared: Any) -> Any:
            def one(number: jax.Array, state: Any) -> Any:
                assert member.step is not None
                return member.step(state, number, own, shared)[0]

            if laid.stretch == 1:
                return one(first, state)
            return jax.lax.fori_loop(first, end, one, state)

        self._laid = laid
        self._own = own
        self._init = laid.spread(start, (0, 0, None, None))
        self._steps = laid.spread(stretch, (0, None, None, 0, None), donate_argnums=0)
        self._output = laid.spread(member.output, (0, None))
        common = laid.copied((jax.random.key_data(key), shared))
        self._words, self._shared = laid.placed(common)

    def start(self, indices: np.ndarray) -> Cohort:
        """Returns these members before their first step."""
        indices = indices.reshape(self._laid.shape)
        own = self._laid.placed(jax.tree.map(lambda array: array[indices], self._own))
        state = self._init(indices, own, self._words, self._shared)
        return Cohort(jax.block_until_ready(state), own)

    def train(
        self, cohort: Cohort, steps: range, advance: Callable[[], None]
    ) -> Cohort:
        """Takes those steps, and calls `advance` after each compiled stretch of them."""
        state = cohort.state
        for first in steps[:: self._laid.stretch]:
            end = min(first + self._laid.stretch, steps.stop)
            span = self._laid.copied((np.int32(first), np.int32(end)))
            state = self._steps(state, *span, cohort.own, self._shared)
            jax.block_until_ready(state)
            advance()
        return cohort._replace(state=state)

    def outputs(self, cohort: Cohort, x: np.ndarray, size: int) -> np.ndarray:
        """Returns [members, rows, ...] of outputs on `x`, in batches of `size`."""
        batches = map(self._laid.copied, array_ops.padded_batches(x, size))
        parts = devices.fetched(self._output(cohort.state, batch) for batch in batches)
        joined = np.concatenate([*parts], len(self._laid.shape))
        return self._by_member(joined)[:, : len(x)]

    def saved(self, cohort: Cohort) -> dict[str, np.ndarray]:
        """Returns the states as named arrays with a row for each member, in any layout."""
        arrays = array_ops.flatten(jax.tree.map(plain, cohort.state))
        return {name: self._by_member(array) for name, array in arrays.items()}

    def restored(self, cohort: Cohort, arrays: dict[str, np.ndarray]) -> Cohort:
        """Undoes `saved`, into a cohort that `start` gave."""
        shaped = {
            name: array.reshape(self._laid.shape + array.shape[1:])
            for name, array in arrays.items()
        }
        words = array_ops.unflatten(jax.tree.map(plain, cohort.state), shaped)

        def typed(like: jax.Array, leaf: jax.Array) -> jax.Array:
            if not devices.is_key(like):
                return leaf
            return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))

        state = jax.tree.map(typed, cohort.state, self._laid.placed(words))
        return cohort._replace(state=state)

    def _by_member(self, array: np.ndarray) -> np.ndarray:
        members = len(self._laid.devices) * self._laid.width
        return array.reshape(members, *array.shape[len(self._laid.shape) :])
