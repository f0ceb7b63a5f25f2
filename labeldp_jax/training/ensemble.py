"""Trains many small models at once, over all devices and hosts, and returns their outputs.

A member's functions see that member's data alone. They are vmapped within a device
and pmapped across devices, and neither lets one member touch another.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, storage
from labeldp_jax.runtime import devices as runtime_devices
from labeldp_jax.runtime import hosts
from labeldp_jax.training import forward, layout, shapes
from labeldp_jax.training.progress import Progress


class Member(NamedTuple):
    """One model's life, as pure functions of its `own` data and of `shared` data.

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


def _trainer(
    member: Member,
    key: jax.Array,
    own: Any,
    shared: Any,
    x: np.ndarray,
    size: int,
    laid: layout.Layout,
    advance: Callable[[], None],
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns what maps one thread's indices to those members' outputs."""

    def start(index: jax.Array, own: Any, words: jax.Array, shared: Any) -> Any:
        root = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
        return member.init(jax.random.fold_in(root, index), own, shared)

    def stretch(state: Any, first: Any, end: Any, own: Any, shared: Any) -> Any:
        def one(number: jax.Array, state: Any) -> Any:
            return member.step(state, number, own, shared)[0]  # type: ignore[misc]

        return (
            one(first, state)
            if laid.stretch == 1
            else jax.lax.fori_loop(first, end, one, state)
        )

    init = laid.spread(start, (0, 0, None, None))
    steps = laid.spread(stretch, (0, None, None, 0, None), donate_argnums=0)
    output = laid.spread(member.output, (0, None))
    words, shared = laid.placed(laid.copied((jax.random.key_data(key), shared)))

    def train(indices: np.ndarray) -> np.ndarray:
        theirs = laid.placed(
            jax.tree.map(lambda a: a[indices.reshape(laid.shape)], own)
        )
        state = init(indices.reshape(laid.shape), theirs, words, shared)
        for first in range(0, member.steps, laid.stretch):
            span = np.int32(first), np.int32(min(first + laid.stretch, member.steps))
            state = steps(
                jax.block_until_ready(state), *laid.copied(span), theirs, shared
            )
            advance()
        outputs = [
            output(state, laid.copied(b)) for b in forward.padded_batches(x, size)
        ]
        joined = np.concatenate(outputs, len(laid.shape))
        advance()
        return joined.reshape(len(indices), *joined.shape[len(laid.shape) :])[
            :, : len(x)
        ]

    return train


def _lay_out(
    member: Member, own: Any, shared: Any, batch: np.ndarray, devices: list[Any]
) -> layout.Layout:
    def life(own: Any, others: Any) -> Any:
        state = member.init(jax.random.key(0), own, others[0])
        if member.step is not None:
            state = member.step(state, np.int32(0), own, others[0])[0]  # type: ignore[arg-type]
        output = member.output(state, others[1])
        shapes.common_length("A batch and a member's output for it", (batch, output))
        return output

    chosen = layout.choose(life, own, (shared, batch), devices)
    return layout.Layout(devices, *map(int, hosts.leaders(chosen[1:])))


def train_ensemble(
    member: Member,
    key: jax.Array,
    own: Any,
    x: np.ndarray,
    *,
    shared: Any = None,
    devices: Sequence[Any] | None = None,
    width: int | None = None,
    workspace: storage.Workspace | None = None,
    name: str = "teachers",
    progress: Progress | None = None,
) -> np.ndarray:
    """Trains every member, and returns [members, rows, ...] of their outputs on `x`.

    Args:
      member: What each one does.
      key: Member i gets `fold_in(key, i)`.
      own: A pytree of arrays whose first axis is the members.
      x: The rows to give outputs for.
      shared: A pytree that every member sees.
      devices: This host's share; by default, all that it has. Under `jax.distributed`
        each host trains its part of a chunk, and all get the outputs.
      width: Members on a device at once; by default, as many as fit its memory.
      workspace: Where finished members' outputs are kept, so that they survive a
        kill. A resume may have other devices.
      name: What they are kept as.
      progress: Where to report.
    """
    count = shapes.common_length("The arrays of own, with a member a row,", own)
    shapes.common_length("x", x)
    if width:
        errors.integer("width", width, 1)
    workspace = workspace or storage.Workspace()
    progress = progress or Progress()
    parts = []
    done = 0
    while done < count and (stored := workspace.get(f"{name}-{done}")) is not None:
        parts.append(stored["outputs"])
        done += len(parts[-1])
    if done == count:
        return np.concatenate(parts)
    if done:
        progress.say(f"resuming after {done} of {count} {name}")

    devices = list(devices or runtime_devices.local())[:count]
    hosts.check_same({"members": count, "devices": len(devices)})
    size = min(forward.rows_per_batch(x), len(x))
    size = math.ceil(len(x) / math.ceil(len(x) / size))
    laid = _lay_out(member, own, shared, x[:size], devices)
    places = jax.process_count() * len(devices)
    threads = min(laid.threads, math.ceil((count - done) / places))
    each = (count - done) / (places * threads)
    laid = laid._replace(
        width=math.ceil(each / math.ceil(each / (width or laid.width)))
    )
    chunk = places * threads * laid.width
    stopped = threading.Event()

    calls = threads * (math.ceil(member.steps / laid.stretch) + 1)
    with (
        progress.bar(name, math.ceil((count - done) / chunk) * calls) as advance,
        futures.ThreadPoolExecutor(threads) as pool,
        contextlib.ExitStack() as leaving,
    ):

        def go_on() -> None:
            if stopped.is_set():
                raise futures.CancelledError
            advance()

        # An interrupt need not wait for the threads' members.
        leaving.callback(stopped.set)
        train = _trainer(member, key, own, shared, x, size, laid, go_on)
        for first in range(done, count, chunk):
            # The last chunk is filled with copies, whose outputs are dropped.
            indices = np.minimum(
                np.arange(first, first + chunk, dtype=np.int32), count - 1
            )
            mine = indices.reshape(jax.process_count(), threads, -1)[
                jax.process_index()
            ]
            found = np.concatenate([*(pool.map if threads > 1 else map)(train, mine)])
            outputs = np.concatenate(hosts.gather(found))
            parts.append(outputs[: count - first])
            workspace.put(f"{name}-{first}", {"outputs": parts[-1]})
            finished = first + len(parts[-1])
            if member.steps and 10 * finished // count > 10 * first // count:
                progress.say(f"{finished} of {count} {name} trained")
    return np.concatenate(parts)
