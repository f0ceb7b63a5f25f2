"""Under every transformation of JAX, each trainable method takes its plain steps."""

import functools
import inspect

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from chex import assert_trees_all_close
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import labeldp_jax as ldp
from labeldp_jax import methods

X = np.random.default_rng(0).random((32, 4, 4, 1), np.float32)
Y, ROWS = np.arange(32) % 3, np.arange(32)
MODEL, SGD = ldp.models.Linear(3), optax.sgd(0.1)
RULE = ldp.mechanisms.LNMax(scale=8, num_teachers=4)
RIDGE = ldp.training.members.ridge(3)
PATE = {"num_teachers": 4, "num_classes": 3, "epsilon": 2.0}
FIXMATCH = ldp.training.FixMatch(
    steps=9, batch_size=8, unlabelled_batch_size=8, threshold=0.0
)
VIEWS = {"weak": lambda key, x: x, "strong": lambda key, x: x / 2}

# For each method: what builds it, the data of a step, and whether devices share those out.
TRAINABLE = {
    "alibi": (
        functools.partial(
            methods.alibi, MODEL, SGD, ldp.mechanisms.Laplace(epsilon=2, num_classes=3)
        ),
        (X, ROWS),
        True,
    ),
    "alibi_on_counts": (
        functools.partial(
            methods.alibi_on_counts, MODEL, SGD, epsilon=2, num_classes=3
        ),
        (X, ROWS),
        True,
    ),
    "dp_sgd": (
        functools.partial(
            methods.dp_sgd,
            MODEL,
            SGD,
            steps=9,
            batch_size=16,
            clip_norm=1.0,
            noise_multiplier=1.0,
            microbatch_size=4,
        ),
        (X, Y),
        False,
    ),
    "pd_sgd": (
        functools.partial(
            methods.pd_sgd,
            MODEL,
            SGD,
            sigma=5.0,
            gamma=100.0,
            threshold=1,
            batch_size=8,
        ),
        (X, Y),
        False,
    ),
    "pate": (functools.partial(methods.pate, RIDGE, MODEL, RULE, **PATE), (), False),
    "pate_fm": (
        functools.partial(
            methods.pate_fm, RIDGE, MODEL, RULE, **PATE, recipe=FIXMATCH, **VIEWS
        ),
        (X,),
        False,
    ),
}


@functools.cache
def built(name, axis_name=None):
    return TRAINABLE[name][0](axis_name=axis_name)


@functools.cache
def first(name, seed=0):
    method, key, noise_key = built(name), jax.random.key(seed), jax.random.key(9 + seed)
    if not isinstance(method, methods.PateMethod):
        return method.init(key, noise_key, X, Y)
    asking = method.begin(noise_key, np.tile([2, 1, 1], (8, 1)))
    return method.init_student(key, jax.lax.scan(method.ask, asking, length=8)[0], X)


@functools.cache
def jitted(name):
    return jax.jit(built(name).step)


def twice(step, state, data):
    for _ in range(2):
        state, _ = step(state, *data)
    return state


@functools.cache
def plain(name, seed=0):
    return twice(built(name).step, first(name, seed), TRAINABLE[name][1])


def lane(tree, index):
    return jax.tree.map(lambda array: array[index], tree)


def by_jit(name, data, is_shared_out, folder):
    return [(twice(jitted(name), first(name), data), 0)]


def by_scan(name, data, is_shared_out, folder):
    step = built(name).step
    return [(jax.lax.scan(lambda s, _: step(s, *data), first(name), length=2)[0], 0)]


def by_vmap(name, data, is_shared_out, folder):
    step = jax.jit(jax.vmap(built(name).step, (0, *[None] * len(data))))
    sweep = twice(step, methods.stack(first(name, seed) for seed in (0, 1)), data)
    return zip(methods.unstack(sweep), (0, 1), strict=True)


def by_pmap(name, data, is_shared_out, folder):
    dealt = [
        a.reshape(4, -1, *a.shape[1:]) if is_shared_out else np.stack([a] * 4)
        for a in data
    ]
    replicas = jax.tree.map(lambda array: jnp.stack([array] * 4), first(name))
    last = twice(jax.pmap(built(name, "d").step, "d"), replicas, dealt)
    return [(lane(last, device), 0) for device in (0, 3)]


def by_shard_map(name, data, is_shared_out, folder):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    specs = (P(), *[P("d") if is_shared_out else P()] * len(data))
    step = jax.shard_map(
        built(name, "d").step, mesh=mesh, in_specs=specs, out_specs=P()
    )
    return [(twice(jax.jit(step), first(name), data), 0)]


def on_a_mesh(kind, name, data, is_shared_out, folder):
    mesh = jax.make_mesh((4,), ("d",), (kind,))
    state = jax.device_put(first(name), NamedSharding(mesh, P()))
    data = jax.device_put(data, NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh):
        return [(twice(jax.jit(built(name).step), state, data), 0)]


def by_checkpoints(name, data, is_shared_out, folder):
    step, template = jitted(name), first(name, 1)
    state = flax.serialization.from_bytes(
        template, flax.serialization.to_bytes(first(name))
    )
    state = with_key_of(first(name), state)
    with ocp.StandardCheckpointer() as saver:
        saver.save(folder / "state", step(state, *data)[0])
        saver.wait_until_finished()
        state = saver.restore(folder / "state", template)
    return [(step(with_key_of(first(name), state), *data)[0], 0)]


def with_key_of(original, restored):
    """No checkpoint holds a noise key."""
    has_key = hasattr(original, "noise_key")
    return restored.replace(noise_key=original.noise_key) if has_key else restored


WAYS = {
    "jit": by_jit,
    "scan": by_scan,
    "vmap": by_vmap,
    "pmap": by_pmap,
    "shard_map": by_shard_map,
    "explicit-mesh": functools.partial(on_a_mesh, AxisType.Explicit),
    "automatic-mesh": functools.partial(on_a_mesh, AxisType.Auto),
    "checkpoints": by_checkpoints,
}


def trainable():
    """Returns the name of every public function that builds a method with a `step`."""
    functions = {n: f for n, f in vars(methods).items() if n in methods.__all__}
    return [
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and hasattr(inspect.signature(function).return_annotation, "step")
    ]


def test_no_method_is_left_out():
    assert sorted(trainable()) == sorted(TRAINABLE)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", TRAINABLE)
def test_two_steps_end_where_plain_ones_do(name, way, tmp_path):
    for last, seed in WAYS[way](name, *TRAINABLE[name][1:], tmp_path):
        expected = plain(name, seed)
        weights = jax.device_get([state.train.variables for state in (last, expected)])
        assert_trees_all_close(*weights, rtol=1e-4, atol=1e-6)
        assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(weights)) > 1e-3
        assert last.guarantee(1e-5) == expected.guarantee(1e-5)
