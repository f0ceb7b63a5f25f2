"""Devices: which ones compute, and data parallelism over them.

A batch's rows are spread over the devices, and all else is copied. The compiler
partitions one program, so the result is that of one device, up to rounding.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

_ROWS = "labeldp_rows"
_AHEAD = 4
_Tree = TypeVar("_Tree")
_Result = TypeVar("_Result")


def local() -> list[jax.Device]:
    """Returns this host's devices; or under `jax.default_device`, that one alone."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if default is None or jax.process_count() > 1:
        return jax.local_devices()
    return jax.local_devices(backend=default) if isinstance(default, str) else [default]


def platform() -> str:
    """Returns where new work runs. Unlike `jax.default_backend`, it heeds `default_device`."""
    return local()[0].platform


def on_cpu() -> bool:
    """Tells whether to use the form of a computation that suits a CPU."""
    return platform() == "cpu"


def is_key(array: jax.Array | np.ndarray | np.generic) -> bool:
    """Tells whether `array` holds typed random keys, which NumPy cannot convert."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def on_same_default(
    function: Callable[[_Tree], _Result],
) -> Callable[[_Tree], _Result]:
    """Carries the caller's `jax.default_device` to another thread, which would forget it."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]

    def carried(argument: _Tree) -> _Result:
        with jax.default_device(default):
            return function(argument)

    return carried


def fetched(results: Iterable[jax.Array]) -> Iterator[np.ndarray]:
    """Yields each result on the host once the next few are under way, so no device idles.

    `results` should be lazy. Only those few are then held on the device.
    """
    waiting: collections.deque[jax.Array] = collections.deque()
    for result in results:
        result.copy_to_host_async()
        waiting.append(result)
        if len(waiting) > _AHEAD:
            yield np.asarray(waiting.popleft())
    yield from map(np.asarray, waiting)


@dataclasses.dataclass(frozen=True)
class Team:
    """The devices that train one model together. One device works as plain JAX does."""

    devices: Sequence[jax.Device]

    @classmethod
    def of_all(cls) -> "Team":
        """Returns the team of every host's devices."""
        return cls(jax.devices() if jax.process_count() > 1 else local())

    @property
    def _mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(np.array(self.devices), (_ROWS,))

    def _place(self, tree: _Tree, may_split: bool) -> _Tree:
        if len(self.devices) <= 1:
            return jax.device_put(tree)
        mesh = self._mesh

        def place(leaf: jax.Array | np.ndarray) -> jax.Array:
            if isinstance(leaf, jax.Array) and is_key(leaf):
                words = place(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
            array = np.asarray(leaf)
            is_even = may_split and len(array) % mesh.size == 0
            sharding = NamedSharding(mesh, PartitionSpec(*[_ROWS] * is_even))
            return jax.make_array_from_callback(
                array.shape, sharding, array.__getitem__
            )

        return jax.tree.map(place, tree)

    def copy(self, tree: _Tree) -> _Tree:
        """Puts the whole of `tree`, which is the same on all hosts, on each device."""
        return self._place(tree, False)

    def deal(self, tree: _Tree) -> _Tree:
        """Gives each device its share of the rows, if they divide evenly."""
        return self._place(tree, True)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compiles `function`, in which `by_rows` then acts. Each device gets the results."""
        if len(self.devices) <= 1:
            return jax.jit(function, **options)
        mesh = self._mesh

        def within(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return function(*arguments)

        whole = NamedSharding(mesh, PartitionSpec())
        return jax.jit(within, out_shardings=whole, **options)


ALONE = Team(())
"""No team: JAX's default device."""


def _team_size() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size if _ROWS in mesh.auto_axes else 1


def by_rows(tree: _Tree) -> _Tree:
    """Returns `tree` with its first axis spread over the devices, if within `Team.jit`."""
    if _team_size() == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(_ROWS))


def on_own_rows(
    layer: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    *,
    axis: int,
) -> jax.Array:
    """Calls a layer that treats each row alone, whose reshapes would hide that from XLA."""
    if _team_size() == 1 or x.shape[axis] % _team_size():
        return layer(x, kernel)
    rows = PartitionSpec(*[None] * axis, _ROWS)
    return jax.shard_map(
        layer, in_specs=(rows, PartitionSpec()), out_specs=rows, check_vma=False
    )(x, kernel)
