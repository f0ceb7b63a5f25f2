"""Vectorized training: a group of an ensemble's members, which one program trains together.

A member's functions see that member's data alone. They are vmapped within a device
and pmapped across devices, and neither lets one member touch another.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import array_ops
from labeldp_jax.errors import SettingsError
from labeldp_jax.runtime import devices
from labeldp_jax.training import parallel, shapes
from labeldp_jax.training.layout import Layout
from labeldp_jax.training.trainer import StepInfo


@dataclasses.dataclass(frozen=True)
class InformingStep:
    """A member's step, made of one that returns a whole `StepInfo` in place of a loss."""

    function: Callable[[Any, jax.Array, Any, Any], tuple[Any, StepInfo]]

    def __call__(
        self, state: Any, number: jax.Array, own: Any, shared: Any
    ) -> tuple[Any, jax.Array]:
        state, info = parallel.step_on_any_mesh(
            self.function, state, number, own, shared
        )
        return state, info.loss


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
    output: Callable[[Any, Any], jax.Array]
    step: Callable[[Any, jax.Array, Any, Any], tuple[Any, jax.Array]] | None = None
    steps: int = 0

    def step_with_info(
        self, state: Any, number: jax.Array, own: Any, shared: Any
    ) -> tuple[Any, StepInfo]:
        """Calls `step`, and returns the loss with any figures that a built-in member has."""
        if self.step is None:
            raise SettingsError("This member takes no steps: its init solves it.")
        step = self.step.function if isinstance(self.step, InformingStep) else self.step
        state, info = parallel.step_on_any_mesh(step, state, number, own, shared)
        if isinstance(info, StepInfo):
            return state, info
        return state, StepInfo(jnp.float32(info))


class Group(NamedTuple):
    """The states and the data of some members, on the devices."""

    state: chex.ArrayTree
    data: chex.ArrayTree


def plain(leaf: jax.Array) -> jax.Array:
    """Returns a key's words, or any other array as it is."""
    return jax.random.key_data(leaf) if devices.is_key(leaf) else leaf


class Program:
    """A member's functions, compiled for one layout."""

    def __init__(
        self,
        member: Member,
        key: jax.Array,
        data: chex.ArrayTree,
        shared: chex.ArrayTree,
        layout: Layout,
    ) -> None:
        def start(
            index: jax.Array,
            data: chex.ArrayTree,
            words: jax.Array,
            shared: chex.ArrayTree,
        ) -> chex.ArrayTree:
            root = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
            return member.init(jax.random.fold_in(root, index), data, shared)

        def stretch(
            state: chex.ArrayTree,
            first: jax.Array,
            end: jax.Array,
            data: chex.ArrayTree,
            shared: chex.ArrayTree,
        ) -> chex.ArrayTree:
            def one(number: jax.Array, state: chex.ArrayTree) -> chex.ArrayTree:
                assert member.step is not None
                return member.step(state, number, data, shared)[0]

            if layout.stretch == 1:
                return one(first, state)
            return jax.lax.fori_loop(first, end, one, state)

        self._layout = layout
        self._data = data
        self._init = layout.spread(start, (0, 0, None, None))
        self._steps = layout.spread(stretch, (0, None, None, 0, None), donate_argnums=0)
        self._output = layout.spread(member.output, (0, None))
        common = layout.copied((jax.random.key_data(key), shared))
        self._words, self._shared = layout.placed(common)

    def start(self, indices: np.ndarray) -> Group:
        """Returns the group of these members, before their first step."""
        indices = indices.reshape(self._layout.shape)
        data = self._layout.placed(
            jax.tree.map(lambda array: array[indices], self._data)
        )
        state = self._init(indices, data, self._words, self._shared)
        return Group(jax.block_until_ready(state), data)

    def train(self, group: Group, steps: range, advance: Callable[[], None]) -> Group:
        """Takes those steps, and calls `advance` after each compiled stretch of them."""
        state = group.state
        for first in steps[:: self._layout.stretch]:
            end = min(first + self._layout.stretch, steps.stop)
            span = self._layout.copied((np.int32(first), np.int32(end)))
            state = self._steps(state, *span, group.data, self._shared)
            jax.block_until_ready(state)
            advance()
        return group._replace(state=state)

    def outputs(self, group: Group, x: chex.ArrayTree, size: int) -> np.ndarray:
        """Returns [members, rows, ...] of outputs on `x`, in batches of `size`."""
        batches = map(self._layout.copied, shapes.padded_batches(x, size))
        parts = devices.fetched(self._output(group.state, batch) for batch in batches)
        joined = np.concatenate([*parts], len(self._layout.shape))
        return self._by_member(joined)[:, : shapes.count_rows(x)]

    def saved(self, group: Group) -> dict[str, np.ndarray]:
        """Returns the states as named arrays with a row for each member, in any layout."""
        arrays = array_ops.flatten(jax.tree.map(plain, group.state))
        return {name: self._by_member(array) for name, array in arrays.items()}

    def restored(self, group: Group, arrays: dict[str, np.ndarray]) -> Group:
        """Returns `group`, which `start` gave, with the states that `saved` gave."""
        shaped = {
            name: array.reshape(self._layout.shape + array.shape[1:])
            for name, array in arrays.items()
        }
        words = array_ops.unflatten(jax.tree.map(plain, group.state), shaped)

        def typed(like: jax.Array, leaf: jax.Array) -> jax.Array:
            if not devices.is_key(like):
                return leaf
            return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))

        state = jax.tree.map(typed, group.state, self._layout.placed(words))
        return group._replace(state=state)

    def _by_member(self, array: np.ndarray) -> np.ndarray:
        members = len(self._layout.devices) * self._layout.width
        return array.reshape(members, *array.shape[len(self._layout.shape) :])
