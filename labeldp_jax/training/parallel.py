"""Data parallelism in a user's own program: under `pmap`, `shard_map` and explicit meshes.

An `axis_name` names the mapped axes over which a batch's rows are spread. Where it is
None, the functions that take it do what one device would.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from labeldp_jax.errors import SettingsError
from labeldp_jax.training import shapes

AxisName = str | tuple[str, ...] | None

MEMBERS = "labeldp_members"
"""The axis of `train_ensemble`, along which devices train different models."""

_Tree = TypeVar("_Tree")
_State = TypeVar("_State")
_Result = TypeVar("_Result")


def names(axis_name: AxisName) -> tuple[str, ...]:
    """Returns the axes that `axis_name` names: none, one or several."""
    if axis_name is None:
        return ()
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not all(isinstance(axis, str) for axis in axes):
        raise SettingsError(
            f"axis_name must be a string or a tuple of them, got {axis_name!r}."
        )
    return axes


def count_devices(axis_name: AxisName) -> int:
    """Returns how many devices share a batch, or raises if no map has that axis."""
    try:
        return jax.lax.axis_size(axes) if (axes := names(axis_name)) else 1
    except NameError:
        raise SettingsError(
            f"This step has axis_name={axis_name!r}, so call it under a pmap, shard_map "
            "or vmap with that axis. Under jit alone, even on a mesh, give no axis_name."
        ) from None


def _varying(array: jax.Array) -> frozenset[str]:
    """Returns the axes along which `shard_map`, if it checks, lets `array` differ."""
    return jax.typeof(array).manual_axis_type.varying


def _is_checked(axis: str) -> bool:
    return axis in _varying(jax.lax.axis_index(axis))


def check_axes(axis_name: AxisName, params: optax.Params, loss: jax.Array) -> None:
    """Raises if devices along an axis that is not named may hold parts of one batch.

    Only a `shard_map` that checks its axes can show that they do not. Elsewhere
    `axis_name=()` vouches for it.
    """
    mesh = jax.sharding.get_abstract_mesh()
    for axis in mesh.manual_axes:
        if axis in (*names(axis_name), MEMBERS) or mesh.shape[axis] == 1:
            continue
        if _is_checked(axis):
            are_apart = all(axis in _varying(p) for p in jax.tree.leaves(params))
            is_right = are_apart or axis not in _varying(loss)
        else:
            is_right = axis_name == ()
        if not is_right:
            is_named = isinstance(axis, str) and not axis.startswith("_")
            name = repr(axis) if is_named else "a name that you give the map"
            raise SettingsError(
                "Under pmap or shard_map each device would step on its own rows alone. "
                f"To train one model, build the method with {name} as its axis_name. "
                "To train a model on each device, give each a state, and axis_name=()."
            )


def own_key(key: jax.Array, axis_name: AxisName) -> jax.Array:
    """Returns a key that differs between the devices, from one that they all hold."""
    if count_devices(axis_name) == 1:
        return key
    return jax.random.fold_in(key, jax.lax.axis_index(names(axis_name)))


def own_rows(batch: _Tree, axis_name: AxisName) -> _Tree:
    """Returns this device's share of a batch that all hold; all of it if shares would differ."""
    count = count_devices(axis_name)
    size, left_over = divmod(shapes.lengths(batch)[0] or 0, count)
    if count == 1 or left_over or not size:
        return batch
    first = size * jax.lax.axis_index(names(axis_name))
    return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, size), batch)


def with_row_before(batch: _Tree, axis_name: AxisName) -> _Tree:
    """Puts before this device's rows the last row of the device before it, in a ring."""
    count = count_devices(axis_name)
    ring = [(device, (device + 1) % count) for device in range(count)]

    def extend(rows: jax.Array) -> jax.Array:
        before = jax.lax.ppermute(rows[-1:], names(axis_name), ring)
        return jnp.concatenate([before, rows])

    return jax.tree.map(extend, as_varying(batch, axis_name))


def mean(tree: _Tree, axis_name: AxisName) -> _Tree:
    """Returns the mean of each array over the devices; of integers, the largest."""
    if not (axes := names(axis_name)):
        return tree

    def reduce(array: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(jnp.result_type(array), jnp.inexact)
        return (jax.lax.pmean if is_float else jax.lax.pmax)(array, axes)

    return jax.tree.map(reduce, as_varying(tree, axis_name))


def all_rows(batch: _Tree, axis_name: AxisName) -> _Tree:
    """Returns on every device the rows of all of them, in the devices' order."""
    if not (axes := names(axis_name)):
        return batch
    rows = jax.lax.all_gather(as_varying(batch, axis_name), axes, tiled=True)
    return mean(rows, axis_name)  # This shows a checking shard_map that they agree.


def varying_like(tree: _Tree, array: jax.Array) -> _Tree:
    """Lets `tree` differ between devices where `array` may, so that a `scan` can carry it."""
    return as_varying(tree, tuple(sorted(_varying(array))))


def _checked_axes(axis_name: AxisName) -> list[str]:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return [axis for axis in names(axis_name) if axis in manual and _is_checked(axis)]


def differs(
    function: Callable[[_State, _Tree], chex.ArrayTree],
    constants: _State,
    batch: _Tree,
    axis_name: AxisName,
) -> chex.ArrayTree:
    """Tells of each result whether devices with different batches may disagree on it.

    It only traces `function`. If they agree on all, it may return None.
    """
    flags: list[chex.ArrayTree] = []

    def by_types(constants: _State, batch: _Tree) -> None:
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), constants)
        results = function(blank, as_varying(batch, axis_name))
        flags.append(jax.tree.map(lambda array: bool(_varying(array)), results))

    # The rule of a custom_vmap is told which of its arguments differ between lanes.
    probe = jax.custom_batching.custom_vmap(lambda results: results)

    @probe.def_vmap
    def rule(_: int, are_own: list[Any], results: Any) -> tuple[Any, Any]:
        flags.append(are_own[0])
        return results, are_own[0]

    def by_lanes(constants: _State, batch: _Tree) -> None:
        probe(function(constants, batch))

    # A named vmap cannot sum inside a checking shard_map, whose types tell the same.
    traced = by_types
    if not _checked_axes(axis_name):
        traced = by_lanes
        for axis in names(axis_name):
            traced = jax.vmap(traced, (None, 0), axis_name=axis)
            batch = jax.tree.map(lambda array: array[None], batch)
    jax.eval_shape(traced, constants, batch)
    return jax.tree.map(lambda *found: any(found), *flags) if flags else None


def as_varying(tree: _Tree, axis_name: AxisName) -> _Tree:
    """Marks arrays as each device's own, for a `shard_map` that checks its axes."""
    checked = _checked_axes(axis_name)

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in checked if axis not in _varying(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def value_and_grad(
    objective: Callable[[optax.Params], tuple[jax.Array, _Tree]],
    params: optax.Params,
    axis_name: AxisName,
) -> tuple[tuple[jax.Array, _Tree], optax.Updates]:
    """Returns the means over the devices of what `jax.value_and_grad(has_aux=True)` gives."""
    count_devices(axis_name)

    # A checking shard_map sums the gradient of what devices share, and other maps do
    # not. With a copy of the parameters and a loss for each device, all of them agree.
    def own_objective(params: optax.Params) -> tuple[jax.Array, _Tree]:
        loss, rest = objective(params)
        return as_varying(loss, axis_name), rest

    own_params = as_varying(params, axis_name)
    (loss, rest), grads = jax.value_and_grad(own_objective, has_aux=True)(own_params)
    check_axes(axis_name, params, loss)
    return mean(((loss, rest), grads), axis_name)


def mean_function(
    objective: Callable[[optax.Params], tuple[jax.Array, _Tree]], axis_name: AxisName
) -> Callable[[optax.Params], jax.Array]:
    """Returns the mean loss as a function whose gradient is the mean too, for line searches."""

    def value(params: optax.Params) -> jax.Array:
        return mean(objective(params)[0], axis_name)

    def slope(
        primals: tuple[optax.Params], tangents: tuple[optax.Params]
    ) -> tuple[jax.Array, jax.Array]:
        (loss, _), grads = value_and_grad(objective, *primals, axis_name)
        return loss, optax.tree.vdot(grads, *tangents).astype(loss.dtype)

    if not names(axis_name):
        return value
    function = jax.custom_jvp(value)
    function.defjvp(slope)
    return function


def _spec(array: jax.Array) -> PartitionSpec:
    return jax.typeof(array).sharding.spec


def _explicit_mesh(tree: chex.ArrayTree) -> AbstractMesh | None:
    """Returns the mesh over whose explicit axes some array is split, if there is one."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and any(_spec(leaf)):
            return jax.typeof(leaf).sharding.mesh
    return None


def _automatically(
    function: Callable[..., Any], mesh: AbstractMesh, specs: object, *arguments: object
) -> Any:
    """Calls `function` with shardings left to the compiler, but for its results' `specs`."""
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    automatic = jax.sharding.auto_axes(
        function, axes=mesh.explicit_axes, out_sharding=shardings
    )
    return jax.jit(automatic)(*arguments)


def step_on_any_mesh(
    step: Callable[..., tuple[_State, _Result]], state: _State, *batch: object
) -> tuple[_State, _Result]:
    """Returns `step(state, *batch)`, even if arrays are split over a mesh's explicit axes.

    The new state is sharded as the old one, and each device gets the second result.
    `step` must take every sharded array as an argument.
    """
    if (mesh := _explicit_mesh((state, batch))) is None:
        return step(state, *batch)
    leaves, structure = jax.tree.flatten(state)

    def flat_step(state: _State, *batch: object) -> tuple[list[jax.Array], _Result]:
        nonlocal structure
        state, result = step(state, *batch)
        leaves, structure = jax.tree.flatten(state)
        return leaves, result

    specs = [*map(_spec, leaves)], PartitionSpec()
    leaves, result = _automatically(flat_step, mesh, specs, state, *batch)
    return jax.tree.unflatten(structure, leaves), result


def rows_on_any_mesh(
    function: Callable[[_State, _Tree], _Result], constants: _State, batch: _Tree
) -> _Result:
    """Returns `function(constants, batch)`, whose rows are sharded as those of `batch`."""
    if (mesh := _explicit_mesh((constants, batch))) is None:
        return function(constants, batch)
    rows = PartitionSpec(*_spec(jax.tree.leaves(batch)[0])[:1])
    return _automatically(function, mesh, rows, constants, batch)
