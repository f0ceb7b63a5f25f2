"""Ensembles: many small models trained at once, over all devices and hosts."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import NamedTuple, TypeVar

import chex
import jax
import numpy as np

from labeldp_jax import array_ops, errors, randomness
from labeldp_jax.base import Progress, Store
from labeldp_jax.runtime import devices as runtime_devices
from labeldp_jax.runtime import hosts
from labeldp_jax.training import forward, hooks, shapes
from labeldp_jax.training import layout as layouts
from labeldp_jax.training.layout import Layout, Work
from labeldp_jax.training.vectorized import Group, Member, Program, plain

_ROUND = 100  # Steps between two looks at the clock. A multiple of every stretch.
_CHECKPOINT_SECONDS = 300
_PIECE_BYTES = 2**24

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _OutOfMemory(Exception):
    """Raised on every host when a device of any host is full."""


class _Checkpoint(NamedTuple):
    """The states of the members from `first` on, after `step` steps."""

    first: int
    step: int
    arrays: dict[str, np.ndarray]

    @property
    def end(self) -> int:
        return self.first + len(next(iter(self.arrays.values())))

    def of(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows[indices - self.first] for name, rows in self.arrays.items()}


@dataclasses.dataclass(frozen=True)
class _Checkpoints:
    """What an ensemble keeps in a store: finished outputs, and the last checkpoint."""

    store: Store
    name: str
    data: chex.ArrayTree

    @functools.cached_property
    def _mark(self) -> np.ndarray:
        """A digest of the members' data, which a caller may have randomized afresh."""
        arrays = [np.asarray(plain(leaf)) for leaf in jax.tree.leaves(self.data)]
        return np.frombuffer(array_ops.digest(*arrays).encode(), np.uint8)

    def finished(self, count: int) -> list[np.ndarray]:
        """Returns the outputs of the chunks that were trained before."""
        parts: list[np.ndarray] = []
        while (done := sum(map(len, parts))) < count:
            if (stored := self.store.get(f"{self.name}-{done}")) is None:
                break
            parts.append(stored["outputs"])
        return parts

    def finish(self, first: int, outputs: np.ndarray) -> None:
        self.store.put(f"{self.name}-{first}", {"outputs": outputs})

    def checkpoint(self, member: int) -> _Checkpoint | None:
        """Returns the last checkpoint, if it holds this member, trained on these data."""
        if (stored := self.store.get(f"{self.name}-checkpoint")) is None:
            return None
        if hosts.poll(not np.array_equal(stored["mark"], self._mark)).any():
            return None
        first, step = stored["place"].tolist()
        checkpoint = _Checkpoint(first, step, array_ops.under(stored, "state"))
        return checkpoint if checkpoint.first <= member < checkpoint.end else None

    def keep(self, checkpoint: _Checkpoint) -> None:
        arrays = {f"state/{name}": rows for name, rows in checkpoint.arrays.items()}
        place = np.array([checkpoint.first, checkpoint.step], np.int32)
        arrays |= {"place": place, "mark": self._mark}
        self.store.put(f"{self.name}-checkpoint", arrays)

    def tidy(self) -> None:
        self.store.drop(f"{self.name}-checkpoint")


@dataclasses.dataclass(frozen=True)
class _ChunkTrainer:
    """Trains a chunk at a time: one group for each thread of each host."""

    program: Program
    layout: Layout
    steps: int
    saved: _Checkpoints
    may_checkpoint: bool
    pool: futures.Executor
    advance: Callable[[], None]

    def _each(
        self, work: Callable[[_Item], _Result], items: Sequence[_Item]
    ) -> list[_Result]:
        """Returns `work` of each item, done on threads. All hosts learn if memory ran out."""

        def on_device(item: _Item) -> _Result:
            with jax.default_device(self.layout.devices[0]):
                return work(item)

        results = None
        try:
            results = [*(self.pool.map if len(items) > 1 else map)(on_device, items)]
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises both.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        if hosts.poll(results is None).any() or results is None:
            raise _OutOfMemory
        return results

    def _joined(self, parts: Sequence[np.ndarray], count: int) -> np.ndarray:
        """Returns the rows of all hosts' groups, without the copies that fill them."""
        local = np.concatenate(parts)
        # They travel through a device, which the members may nearly fill.
        pieces = np.array_split(
            local, min(local.nbytes // _PIECE_BYTES + 1, len(local))
        )
        by_host = np.concatenate([*map(hosts.gather, pieces)], 1)
        return by_host.reshape(len(by_host) * len(local), *local.shape[1:])[:count]

    def _keep(self, groups: list[Group], first: int, end: int, step: int) -> None:
        states = [self.program.saved(group) for group in groups]
        arrays = {
            name: self._joined([state[name] for state in states], end - first)
            for name in states[0]
        }
        self.saved.keep(_Checkpoint(first, step, arrays))

    def train(self, first: int, count: int, x: chex.ArrayTree, size: int) -> np.ndarray:
        """Returns the outputs on `x` of the chunk that begins with member `first`."""
        checkpoint = self.saved.checkpoint(first)
        places = jax.process_count() * self.layout.members
        end = min(first + places, checkpoint.end if checkpoint else count)
        # A short chunk is filled with copies, whose outputs are dropped.
        indices = np.minimum(np.arange(first, first + places, dtype=np.int32), end - 1)
        by_host = indices.reshape(jax.process_count(), self.layout.threads, -1)

        def start(indices: np.ndarray) -> Group:
            group = self.program.start(indices)
            if checkpoint is None:
                return group
            return self.program.restored(group, checkpoint.of(indices))

        groups = self._each(start, [*by_host[jax.process_index()]])
        has_secret = any(map(randomness.is_secret, jax.tree.leaves(groups[0].state)))
        may_checkpoint = self.may_checkpoint and not has_secret
        kept_at = time.monotonic()
        for step in range(checkpoint.step if checkpoint else 0, self.steps, _ROUND):
            steps = range(step, min(step + _ROUND, self.steps))
            train = functools.partial(
                self.program.train, steps=steps, advance=self.advance
            )
            groups = self._each(train, groups)
            is_due = time.monotonic() - kept_at >= _CHECKPOINT_SECONDS
            if may_checkpoint and hosts.poll(is_due)[0]:
                self._keep(groups, first, end, steps.stop)
                kept_at = time.monotonic()

        outputs = self._each(lambda one: self.program.outputs(one, x, size), groups)
        self.advance()
        return self._joined(outputs, end - first)


def _lay_out(
    member: Member,
    data: chex.ArrayTree,
    shared: chex.ArrayTree,
    batch: chex.ArrayTree,
    devices: list[jax.Device],
) -> Layout:
    """Returns the layout that the leading host chooses for such members."""

    def init(data: chex.ArrayTree, shared: chex.ArrayTree) -> chex.ArrayTree:
        return member.init(jax.random.key(0), data, shared)

    def step(
        state: chex.ArrayTree, data: chex.ArrayTree, shared: chex.ArrayTree
    ) -> chex.ArrayTree:
        if member.step is None:
            return state
        return member.step(state, jax.numpy.int32(0), data, shared)[0]

    def output(state: chex.ArrayTree, batch: chex.ArrayTree) -> jax.Array:
        outputs = member.output(state, batch)
        shapes.common_length("A batch and a member's output for it", (batch, outputs))
        return outputs

    with jax.default_device(devices[0]):
        work = Work(init, step, output, data, shared, batch)
        best = layouts.choose(work, devices)
    return Layout(devices, *map(int, hosts.leaders(best[1:])))


def _evened(layout: Layout, members: int) -> Layout:
    """Narrows the layout so that `members` fill all of its chunks about equally."""
    places = jax.process_count() * len(layout.devices)
    threads = min(layout.threads, math.ceil(members / places))
    each = members / (places * threads)
    width = math.ceil(each / math.ceil(each / layout.width))
    return layout._replace(width=width, threads=threads)


def _halved(layout: Layout, name: str) -> Layout:
    """Returns a layout of half as many members, or raises if it has only one a device."""
    if layout.width > 1:
        return layout._replace(width=layout.width // 2)
    if layout.threads > 1:
        return layout._replace(threads=layout.threads // 2)
    raise errors.SettingsError(
        f"A device has too little memory for one of the {name}. Choose a smaller "
        "model or batch."
    )


def train_ensemble(
    member: Member,
    key: jax.Array,
    own: chex.ArrayTree,
    x: chex.ArrayTree,
    *,
    shared: chex.ArrayTree = None,
    devices: Sequence[jax.Device] | None = None,
    width: int | None = None,
    workspace: Store | None = None,
    name: str = "teachers",
    progress: Progress | None = None,
) -> np.ndarray:
    """Trains every member, and returns [members, rows, ...] of their outputs on `x`.

    Args:
      member: What each one does.
      key: Member i gets `fold_in(key, i)`.
      own: A pytree of arrays whose first axis is the members.
      x: The rows to give outputs for: an array, or a pytree of them.
      shared: A pytree that every member sees.
      devices: This host's share; by default, all that it has. Under `jax.distributed`
        each host trains its part of a chunk, and all get the outputs.
      width: Members on a device at once; by default, as many as fit its memory. It is
        halved whenever a device runs out of memory.
      workspace: The `Store` in which finished members' outputs are kept, so that they
        survive a kill. The states of members in training are kept there every five
        minutes, unless `key` is secret or a state holds a secret key; they serve only
        the same `own`. A resume may have other devices.
      name: What they are kept as.
      progress: The `Progress` to report to.
    """
    count = shapes.common_length("The arrays of own, with a member a row,", own)
    rows = shapes.common_length("x", x)
    if width:
        errors.integer("width", width, 1)
    saved = _Checkpoints(hooks.store(workspace), name, own)
    progress = hooks.progress(progress)
    parts = saved.finished(count)
    if (done := sum(map(len, parts))) == count:
        saved.tidy()
        return np.concatenate(parts)
    if done:
        progress.say(f"resuming after {done} of {count} {name}")

    devices = list(devices or runtime_devices.local())[:count]
    hosts.check_same({"members": count, "devices": len(devices)})
    # The members fill an accelerator, so their batches can stay small.
    size = min(forward.rows_per_batch(x, accelerated=False), rows)
    size = math.ceil(rows / math.ceil(rows / size))
    layout = _lay_out(member, own, shared, shapes.take(x, slice(size)), devices)
    layout = layout._replace(width=width or layout.width)
    has_folder = bool(hosts.poll(saved.store.is_lasting)[0])
    may_checkpoint = has_folder and not randomness.is_secret(key)

    def train_the_rest(layout: Layout, done: int) -> None:
        chunks = math.ceil((count - done) / (jax.process_count() * layout.members))
        calls = layout.threads * math.ceil(member.steps / layout.stretch) + 1
        stopped = threading.Event()
        with (
            progress.bar(name, chunks * calls) as advance,
            futures.ThreadPoolExecutor(layout.threads) as pool,
            contextlib.ExitStack() as leaving,
        ):

            def go_on() -> None:
                if stopped.is_set():
                    raise futures.CancelledError
                advance()

            # An interrupt need not wait for the threads' members.
            leaving.callback(stopped.set)
            program = Program(member, key, own, shared, layout)
            trainer = _ChunkTrainer(
                program, layout, member.steps, saved, may_checkpoint, pool, go_on
            )
            while (first := done) < count:
                parts.append(trainer.train(first, count, x, size))
                saved.finish(first, parts[-1])
                done += len(parts[-1])
                if member.steps and 10 * done // count > 10 * first // count:
                    progress.say(f"{done} of {count} {name} trained")

    while (done := sum(map(len, parts))) < count:
        layout = _evened(layout, count - done)
        try:
            train_the_rest(layout, done)
        except _OutOfMemory:
            layout = _halved(layout, name)
            progress.say(f"out of memory; training {layout.members} {name} at a time")
    saved.tidy()
    return np.concatenate(parts)
