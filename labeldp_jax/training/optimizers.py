"""Optimisers: any of optax's, on a state of plain arrays that can be saved."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from labeldp_jax.errors import SettingsError
from labeldp_jax.runtime import devices

# Relative to the rate of the filters.
_BIAS_RATE, _HEAD_RATE = 0.6, 7.5


class _StoredKey(struct.PyTreeNode):
    """A key of the optimiser's own, which is public, as integers."""

    words: jax.Array
    impl: Any = struct.field(pytree_node=False)


def _stored(state: optax.OptState) -> optax.OptState:
    def store(leaf: jax.Array) -> jax.Array | _StoredKey:
        is_array = isinstance(leaf, jax.Array)
        if is_array and devices.is_key(leaf):
            return _StoredKey(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(store, state)


def _live(state: optax.OptState) -> optax.OptState:
    def revive(leaf: jax.Array | _StoredKey) -> jax.Array:
        if isinstance(leaf, _StoredKey):
            return jax.random.wrap_key_data(leaf.words, impl=leaf.impl)
        return leaf

    return jax.tree.map(revive, state, is_leaf=lambda n: isinstance(n, _StoredKey))


def _renormed_filters() -> optax.GradientTransformation:
    """Adds to an update what rescales each bank of filters to the root of their number."""

    def rescale(update: jax.Array, filters: jax.Array) -> jax.Array:
        factor = filters.shape[-1] ** 0.5 / jnp.linalg.norm(filters.ravel())
        return update + (factor - 1) * filters

    return optax.stateless_with_tree_map(rescale)  # type: ignore[arg-type]


def muon(
    rate: optax.Schedule, batch_size: int, weight_decay: float
) -> optax.GradientTransformation:
    """Returns the optimiser of `FastCNN`: Muon for its filters, and Nesterov SGD for the rest."""
    as_matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    for_filters = optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=3,
            beta=0.6,
            weight_dimension_numbers=lambda tree: jax.tree.map(
                lambda _: as_matrix, tree
            ),
        ),
        optax.scale_by_learning_rate(rate),
        _renormed_filters(),
    )

    def sgd(factor: float) -> optax.GradientTransformation:
        """Its rate is for the sum of a batch's losses."""
        return optax.sgd(lambda step: factor * batch_size * rate(step), 0.85, True)

    for_head = optax.chain(optax.add_decayed_weights(weight_decay), sgd(_HEAD_RATE))
    by_axes = {"4": for_filters, "2": for_head, "1": sgd(_BIAS_RATE)}
    return optax.partition(
        by_axes, lambda params: jax.tree.map(lambda p: str(p.ndim), params)
    )


def is_optimizer(value: object) -> bool:
    """Tells whether `value` has the two functions of an optax optimiser."""
    return hasattr(value, "init") and hasattr(value, "update")


def refuse_beside_own(names: list[str]) -> None:
    """Raises if there are `names`: settings that a user's own optimiser would ignore."""
    if names:
        raise SettingsError(
            f"{' and '.join(names)} would have no effect on your own optimizer. "
            "Build that into the optimizer, or use a built-in one."
        )


def init(
    optimizer: optax.GradientTransformation, params: optax.Params
) -> optax.OptState:
    """Returns the optimiser's first state."""
    return _stored(optimizer.init(params))


def update(
    optimizer: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    **extra: object,
) -> tuple[optax.Params, optax.OptState]:
    """Returns the next parameters and state. An optimiser takes what it needs of `extra`."""
    transform = optax.with_extra_args_support(optimizer).update
    try:
        updates, state = transform(grads, _live(state), params, **extra)
    except TypeError as error:
        if not (missing := re.search(r"missing \d+ required .*: (.*)", str(error))):
            raise
        raise SettingsError(
            f"The optimizer needs {missing[1]}, which this step does not give. "
            "Use one that needs only the gradient, such as optax.adamw."
        ) from error
    return optax.apply_updates(params, updates), _stored(state)
