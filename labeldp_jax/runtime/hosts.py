"""Collectives between hosts: what the processes of one `jax.distributed` run tell each other.

All of them make the same calls in the same order. Process 0 leads: it alone writes files,
and its values are the ones that count. In a single process nothing is sent.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils
from numpy.typing import ArrayLike

from labeldp_jax import errors
from labeldp_jax.base import Arrays
from labeldp_jax.refusals import Allowed

_Tree = TypeVar("_Tree")

_PIECE_BYTES = 2**16, 2**24  # Each size of message is compiled, so there are two.
_ARRAYS, _NOTHING, _ERROR = range(3)

# What SLURM, Open MPI, other MPIs and TPU pods tell each task.
_RANKS = "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "TPU_WORKER_ID"
_COUNTS = "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"


def are_many() -> bool:
    """Tells whether this process is one of several."""
    return jax.process_count() > 1


def is_leader() -> bool:
    """Tells whether this is process 0."""
    return jax.process_index() == 0


def _task() -> tuple[bool, bool]:
    """Tells whether a scheduler started several tasks, and whether this is the first."""
    ranks = [os.environ[name] for name in _RANKS if name in os.environ]
    is_later = any(rank != "0" for rank in ranks)
    is_pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    are_several = is_pod or any(os.environ.get(name, "1") != "1" for name in _COUNTS)
    return are_several or is_later, bool(ranks) and not is_later


def check_joined(allowed: Allowed) -> None:
    """Raises if a scheduler's tasks have not joined, before a release that hosts share."""
    are_several, _ = _task()
    if are_several and not are_many():
        allowed.refuse(
            "separate-tasks",
            "This job has several tasks, and each would make a release of its own. For one "
            "run, give --coordinator auto, or call jax.distributed.initialize.",
            errors.SettingsError,
        )


def check_alone(what: str, allowed: Allowed | None = None) -> None:
    """Raises on all hosts but the first, before a release that they cannot share.

    Args:
      allowed: What the user has overruled, if the caller takes the argument `allow`.
    """
    message = f"{what} would make a release on each host. Call it on host 0 alone."
    if not is_leader():
        raise errors.SettingsError(message)
    are_several, is_first = _task()
    if are_many() or is_first or not are_several:
        return
    if allowed is None:
        raise errors.SettingsError(
            f"{message} If each task has labels of its own, remove the scheduler's "
            "variables from its environment."
        )
    allowed.refuse("separate-tasks", message, errors.SettingsError)


def join(coordinator: str, count: int | None, index: int | None) -> None:
    """Starts `jax.distributed`: at HOST:PORT, or with "auto" as the scheduler says."""
    if coordinator == "auto":
        if (count, index) != (None, None):
            raise errors.SettingsError(
                "With --coordinator auto, leave out --hosts and --host."
            )
        options: dict[str, Any] = {}
    else:
        name, _, port = coordinator.rpartition(":")
        if not (name and port.isdigit()) or count is None or index is None:
            raise errors.SettingsError(
                "Give --coordinator auto; or --coordinator HOST:PORT with --hosts and --host."
            )
        # JAX's own default is to listen on every interface.
        listens_on = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
        options = {
            "coordinator_address": coordinator,
            "coordinator_bind_address": listens_on,
            "num_processes": errors.integer("hosts", count, 1),
            "process_id": errors.integer("host", index, 0, count - 1),
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        raise errors.SettingsError(f"Cannot join the other hosts: {error}") from error


def gather(array: np.ndarray) -> np.ndarray:
    """Returns [hosts, ...] of each one's array, whose type has at most 32 bits."""
    return (
        np.asarray(multihost_utils.process_allgather(array))
        if are_many()
        else array[None]
    )


def poll(answer: bool) -> np.ndarray:
    """Returns each host's answer, bool[hosts]."""
    return gather(np.array([answer], np.int32))[:, 0] > 0


def _broadcast(kind: int, content: bytes) -> tuple[int, bytes]:
    """Returns the leader's kind of message and its content."""
    header = np.array([kind, len(content)], np.uint64).view(np.uint32)
    kind, length = np.ascontiguousarray(gather(header)[0]).view(np.uint64).tolist()
    size = _PIECE_BYTES[length > 16 * _PIECE_BYTES[0]]
    pieces = []
    for start in range(0, length, size):
        words = np.frombuffer(
            content[start : start + size].ljust(size, b"\0"), np.uint32
        )
        pieces.append(np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes())
    return kind, b"".join(pieces)[:length]


def _saved(arrays: Arrays) -> bytes:
    """Returns the arrays as bytes. Safetensors lacks some types, so each goes in the name."""
    return safetensors.numpy.save(
        {
            json.dumps([name, a.dtype.name, a.shape]): a.ravel().view(np.uint8)
            for name, a in arrays.items()
        }
    )


def _loaded(content: bytes) -> Arrays:
    arrays = {}
    for key, raw in safetensors.numpy.load(content).items():
        name, dtype, shape = json.loads(key)
        arrays[name] = raw.view(dtype).reshape(shape)
    return arrays


def by_leader(action: Callable[[], Mapping[str, ArrayLike] | None]) -> Arrays | None:
    """Calls `action` on the leader alone. Every host gets its arrays, or raises its error."""
    if not are_many():
        return action()  # type: ignore[return-value]
    kind, content = _NOTHING, b""
    if is_leader():
        try:
            if (arrays := action()) is not None:
                plain = {name: np.asarray(a, order="C") for name, a in arrays.items()}
                kind, content = _ARRAYS, _saved(plain)
        except Exception as error:
            _broadcast(_ERROR, json.dumps([type(error).__name__, str(error)]).encode())
            raise
    kind, content = _broadcast(kind, content)
    if kind == _ERROR:
        name, message = json.loads(content)
        raise getattr(errors, name, RuntimeError)(message)
    return _loaded(content) if kind == _ARRAYS else None


def leaders(tree: _Tree) -> _Tree:
    """Returns the leader's arrays in place of those of `tree`."""
    if not are_many():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    arrays = by_leader(lambda: {str(i): leaf for i, leaf in enumerate(leaves)})
    assert arrays is not None
    return jax.tree.unflatten(structure, [arrays[str(i)] for i in range(len(leaves))])


def leaders_key(key: jax.Array) -> jax.Array:
    """Returns the leader's key, which travels in clear.

    It is for steps that all hosts take together. Call it only after `check_same` on all that
    the key will touch, and never with the key from which a run's others are derived.
    """
    if not are_many():
        return key
    words = leaders(jax.random.key_data(key))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """Raises on every host if the block, which sends nothing, raises on any."""
    try:
        yield
    except Exception:
        poll(True)
        raise
    if (failed := poll(False)).any():
        raise errors.SettingsError(
            f"Host {failed.argmax()} cannot start; see its message."
        )


def check_same(described: Mapping[str, object]) -> None:
    """Raises on every host unless all have the same JSON."""
    if not are_many():
        return
    ours = {
        name: json.dumps(value, sort_keys=True) for name, value in described.items()
    }
    first = json.loads(
        leaders(np.frombuffer(json.dumps(ours).encode(), np.uint8)).tobytes()
    )
    changed = sorted(
        n for n in ours.keys() | first.keys() if ours.get(n) != first.get(n)
    )
    if poll(bool(changed)).any():
        raise errors.SettingsError(
            f"The hosts differ in their {', '.join(changed) or 'data or settings'}. "
            "Give each the same command and all of the data."
        )
