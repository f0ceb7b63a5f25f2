"""A step on four simulated devices is the step on one, or is refused."""

import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from labeldp_jax import augment, models, training
from labeldp_jax.errors import SettingsError
from labeldp_jax.training import members, parallel

LOSS = optax.softmax_cross_entropy_with_integer_labels
KEY = jax.random.key(0)
# The mean grows with the row, so that each device's own statistics are far off.
X = np.float32(np.random.default_rng(0).normal(np.arange(16)[:, None] / 4, 1, (16, 4)))
Y = np.random.default_rng(1).integers(3, size=16, dtype=np.int32)


def mesh(kind=AxisType.Explicit):
    return jax.make_mesh((4,), ("data",), (kind,))


def mapped(transform, step, state, *batch):
    shares = jax.tree.map(lambda a: a.reshape(4, len(a) // 4, *a.shape[1:]), batch)
    each = transform(step, axis_name="data", in_axes=(None, *[0] * len(batch)))
    results = jax.device_get(each(state, *shares))
    for leaf in jax.tree.leaves(results):
        assert (leaf == leaf[0]).all(), "The replicas differ."
    return jax.tree.map(lambda leaf: leaf[0], results)


def shard_mapped(step, state, *batch, **options):
    specs = (P(), *[P("data")] * len(batch))
    each = jax.shard_map(
        step, mesh=mesh(AxisType.Auto), in_specs=specs, out_specs=P(), **options
    )
    return jax.jit(each)(state, *batch)


def on_mesh(kind, step, state, *batch):
    batch = jax.device_put(batch, NamedSharding(mesh(kind), P("data")))
    return jax.jit(step)(state, *batch)


NAMED = {
    "pmap": functools.partial(mapped, jax.pmap),
    "vmap": lambda *given: mapped(lambda f, **o: jax.jit(jax.vmap(f, **o)), *given),
    "shard_map": shard_mapped,
    "unchecked": functools.partial(shard_mapped, check_vma=False),
}
WAYS = NAMED | {
    "explicit": functools.partial(on_mesh, AxisType.Explicit),
    "automatic": functools.partial(on_mesh, AxisType.Auto),
}


def assert_as_on_one(way, trainer, *batch, step=training.Trainer.step, x=None):
    shared = dataclasses.replace(trainer, axis_name="data" if way in NAMED else None)
    state = jax.jit(shared.init)(KEY, batch[0] if x is None else x)
    wanted = jax.jit(functools.partial(step, trainer))(state, *batch)
    found = WAYS[way](functools.partial(step, shared), state, *batch)
    chex.assert_trees_all_close(*jax.device_get((found, wanted)), atol=2e-5, rtol=1e-4)


class Linen(nn.Module):
    mask: bool = False

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(5)(x)
        mask = x > 0 if self.mask else None
        return nn.Dense(3)(nn.relu(nn.BatchNorm(momentum=0.5)(x, not train, mask=mask)))


class Nnx(nnx.Module):
    def __init__(self, rngs, mask=False):
        self.first = nnx.Linear(4, 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, momentum=0.5, rngs=rngs)
        self.last = nnx.Linear(5, 3, rngs=rngs)
        self.mask = mask

    def __call__(self, x):
        x = self.first(x)
        return self.last(nnx.relu(self.norm(x, mask=x > 0 if self.mask else None)))


def halves(key, x):
    return 0.7 * x + 0.3 * jnp.roll(x, 1, axis=0), jnp.full(len(x), 0.7)


def measured(trainer, state, x, y):
    return trainer.step(state, x, y, measure=lambda z, y: {"right": z.argmax(-1) == y})


@pytest.mark.parametrize("way", WAYS)
def test_a_step_with_batch_norm_mixing_and_figures_is_that_of_one_device(way):
    trainer = training.Trainer(Linen(), optax.sgd(0.5), LOSS, mix=halves)
    assert_as_on_one(way, trainer, X, Y, step=measured)


@pytest.mark.parametrize(
    ("way", "model"),
    [
        ("pmap", Nnx),
        ("shard_map", Nnx),
        ("explicit", Nnx),
        ("shard_map", nnx.bridge.to_linen(Nnx)),
    ],
)
def test_so_is_that_of_an_nnx_model(way, model):
    assert_as_on_one(way, training.Trainer(model, optax.sgd(0.5), LOSS), X, Y)


@pytest.mark.parametrize("way", ["shard_map", "explicit"])
def test_so_is_that_of_a_convolution_with_its_own_gradient(way):
    class Convolved(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(3, (3, 3), conv_general_dilated=models.layers.convolve)(x)
            return x.mean((1, 2))

    images = np.random.default_rng(0).random((16, 4, 4, 16), np.float32)
    assert_as_on_one(
        way, training.Trainer(Convolved(), optax.sgd(0.5), LOSS), images, Y
    )


@pytest.mark.parametrize("way", ["pmap", "shard_map"])
def test_a_line_search_sees_the_whole_batch(way):
    trainer = training.Trainer(models.Linear(3), optax.lbfgs(), LOSS)
    assert_as_on_one(way, trainer, X, Y)


@pytest.mark.parametrize("way", ["pmap", "shard_map", "explicit"])
def test_fixmatch_takes_the_step_of_one_device(way):
    recipe = training.FixMatch(steps=5, threshold=0.5)

    def step(trainer, state, views, labels):
        return recipe.step(trainer, state, views, labels)

    views = X[:4], X[4:], 2 * X[4:]
    assert_as_on_one(way, recipe.trainer(Linen()), views, Y[:4], step=step, x=X)


def noisy(key, x):
    return x + jax.random.normal(key, x.shape)


@pytest.mark.parametrize("size", [8, 6], ids=["even", "uneven"])
@pytest.mark.parametrize("kind", ["supervised", "fixmatch"])
def test_a_member_shares_out_the_batch_that_it_draws(kind, size):
    def stepped(axis_name, transform):
        recipe = training.FixMatch(
            steps=1,
            batch_size=size,
            unlabelled_batch_size=8,
            threshold=0.5,
            axis_name=axis_name,
        )
        member = members.supervised(recipe.trainer(Linen()), steps=1, batch_size=size)
        if kind == "fixmatch":
            member = members.fixmatch(Linen(), recipe, weak=noisy, strong=noisy)

        def life(key):
            data = (jnp.asarray(X), jnp.asarray(Y)), {"pool": jnp.asarray(X)}
            return member.step_with_info(member.init(key, *data), 0, *data)

        return jax.device_get(transform(life))

    found = stepped("data", lambda life: shard_mapped(life, KEY))
    wanted = stepped(None, lambda life: jax.jit(life)(KEY))
    chex.assert_trees_all_close(found, wanted, atol=2e-5, rtol=1e-4)
    assert ("confident" in found[1].figures) == (kind == "fixmatch")


@pytest.mark.parametrize(
    "options",
    [
        {"model": models.MLP(3, (32,), 0.5)},
        {"augment": noisy},
        {"mix": functools.partial(augment.mixup, alpha=1.0)},
    ],
    ids=["dropout", "augment", "mix"],
)
def test_devices_with_the_same_rows_draw_differently_and_stay_alike(options):
    def measure(logits, _):
        return {d: logits[:, 0] * (jax.lax.axis_index("data") == d) for d in range(4)}

    plain = training.Trainer(nn.Dense(3), optax.sgd(0.5), LOSS, axis_name="data")
    trainer = dataclasses.replace(plain, **options)
    step = functools.partial(trainer.step, measure=measure)
    batch = np.tile(X[:4], (4, 1)), np.tile(Y[:4], 4)
    _, info = NAMED["pmap"](step, jax.jit(trainer.init)(KEY, X), *batch)
    assert np.diff(np.sort([*info.figures.values()])).min() > 1e-5


def linear(**options):
    trainer = training.Trainer(models.Linear(3), optax.sgd(0.5), LOSS)
    return dataclasses.replace(trainer, **options), trainer.init(KEY, X)


@pytest.mark.parametrize("way", ["pmap", "shard_map", "unchecked"])
def test_a_shared_batch_without_an_axis_name_is_refused(way):
    trainer, state = linear()
    with pytest.raises(SettingsError, match="with 'data' as its axis_name"):
        NAMED[way](trainer.step, state, X, Y)


@pytest.mark.parametrize(
    ("options", "check"), [({}, True), ({"axis_name": ()}, False)], ids=str
)
def test_each_device_may_train_its_own_model(options, check):
    trainer, state = linear(**options)
    states = jax.tree.map(lambda leaf: np.stack([leaf] * 4), state)
    lanes = states, X.reshape(4, 4, 4), Y.reshape(4, 4)
    each = jax.shard_map(
        jax.vmap(trainer.step),
        mesh=mesh(AxisType.Auto),
        in_specs=P("data"),
        out_specs=P("data"),
        check_vma=check,
    )
    kernels = jax.jit(each)(*lanes)[0].variables["params"]["Dense_0"]["kernel"]
    slopes = lanes[1].swapaxes(1, 2) @ (np.eye(3)[lanes[2]] - 1 / 3) / 4
    np.testing.assert_allclose(kernels, 0.5 * slopes, atol=1e-5)


def test_a_stack_of_replicas_scans_as_one_state_does():
    def run(trainer, state, *batch):
        return jax.lax.scan(lambda s, _: trainer.step(s, *batch), state, length=2)[1]

    def run_replica(states, *batch):
        shared = dataclasses.replace(trainer, axis_name="data")
        return run(shared, jax.tree.map(lambda leaf: leaf[0], states), *batch)

    trainer = training.Trainer(Linen(), optax.sgd(0.5), LOSS)
    state = jax.jit(trainer.init)(KEY, X)
    states = jax.tree.map(lambda leaf: np.stack([leaf] * 4), state)
    found = shard_mapped(lambda _, *given: run_replica(*given), None, states, X, Y)
    np.testing.assert_allclose(found.loss, run(trainer, state, X, Y).loss, rtol=1e-4)


def test_a_batch_may_be_spread_over_two_axes_if_both_are_named():
    def kernel(axis_name):
        trainer, state = linear(axis_name=axis_name)
        square = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
        specs = (P(), P(("a", "b")), P(("a", "b")))
        each = jax.shard_map(trainer.step, mesh=square, in_specs=specs, out_specs=P())
        return jax.jit(each)(state, X, Y)[0].variables["params"]["Dense_0"]["kernel"]

    wanted = 0.5 * X.T @ (np.eye(3)[Y] - 1 / 3) / len(X)
    np.testing.assert_allclose(kernel(("a", "b")), wanted, atol=1e-5)
    with pytest.raises(SettingsError, match="'b'"):
        kernel("a")


class Centred(nn.Module):
    axis_name: str | tuple = ()

    @nn.compact
    def __call__(self, x):
        mean = self.variable("batch_stats", "mean", jnp.zeros, 4)
        if not self.is_initializing():
            mean.value = jax.lax.pmean(x.mean(0), self.axis_name)
        return nn.Dense(3)(x - mean.value)


def test_statistics_by_hand_must_span_the_devices():
    def means(model):
        trainer = training.Trainer(model, optax.sgd(0.1), LOSS, axis_name="data")
        state, _ = NAMED["vmap"](trainer.step, trainer.init(KEY, X), X, Y)
        return state.variables["batch_stats"]["mean"]

    np.testing.assert_allclose(means(Centred("data")), X.mean(0), atol=1e-5)
    with pytest.raises(SettingsError, match="batch_stats/mean from one device's rows"):
        means(Centred())
    trainer = training.Trainer(Centred(), optax.sgd(0.1), LOSS, axis_name="data")
    with pytest.raises(SettingsError, match="batch_stats/mean from one device's rows"):
        shard_mapped(trainer.init, KEY, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Linen(mask=True)}, "mask"),
        ({"model": functools.partial(Nnx, mask=True)}, "mask"),
        ({"model": nn.BatchNorm(axis_index_groups=[[0, 1], [2, 3]])}, "index_groups"),
        ({"loss": lambda *given: LOSS(*given).sum()}, "one value for each of 4 rows"),
        ({"axis_name": "other"}, "call it under a pmap"),
        ({"axis_name": 0}, "must be a string"),
    ],
)
def test_what_would_not_be_the_step_of_one_device_is_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        trainer, _ = linear(**{"axis_name": "data"} | options)
        NAMED["pmap"](trainer.step, jax.jit(trainer.init)(KEY, X), X, Y)


def test_explicit_shardings_last_through_a_scan_and_a_gather():
    trainer, state = linear()

    def run(state, x, rows):
        def step(state, _):
            y = parallel.rows_on_any_mesh(lambda y, rows: y[rows], jnp.asarray(Y), rows)
            return trainer.step(state, x, y)

        return trainer.logits(jax.lax.scan(step, state, length=2)[0], x), state

    wanted, _ = jax.jit(run)(state, X, np.arange(16))
    with jax.set_mesh(mesh()):
        split = jax.tree.map(
            lambda a: jax.device_put(a, P("data") if a.ndim == 2 else P()), state
        )
        found, _ = jax.jit(run)(split, *jax.device_put((X, np.arange(16)), P("data")))
    assert found.sharding.spec[0] == "data"
    np.testing.assert_allclose(found, wanted, atol=1e-5)
