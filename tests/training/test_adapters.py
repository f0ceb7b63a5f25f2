import functools
import json
import pickle
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from labeldp_jax import array_ops, models, training
from labeldp_jax.errors import SettingsError

LOSS = optax.softmax_cross_entropy_with_integer_labels
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(3, 2, (16, 4)).astype(np.float32)
Y = np.arange(16) % 3


class ByAttribute(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 3, rngs=rngs)])

    def __call__(self, x):
        return self.layers[0](self.drop(self.norm(x)))


class ByArgument(ByAttribute):
    def __call__(self, x, train=False, *, rngs):
        x = self.norm(x, use_running_average=not train)
        return self.layers[0](self.drop(x, deterministic=not train, rngs=rngs))


class ByView(ByAttribute):
    def set_view(self, deterministic=None):
        self.frozen = deterministic

    def __call__(self, x):
        x = self.norm(x, use_running_average=self.frozen)
        return self.layers[0](self.drop(x, deterministic=self.frozen))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(x))


class HoldsLinen(nnx.Module):
    def __init__(self, rngs):
        self.inner = nnx.bridge.ToNNX(Linen(), rngs=rngs)

    def __call__(self, x):
        return self.inner(x)


class HoldsNnx(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nnx.bridge.to_linen(ByAttribute)(x)


def linen_layers():
    norm = nn.BatchNorm(use_running_average=True, momentum=0.5)
    layers = [norm, nn.Dropout(0.5), nn.Dense(3)]
    bridges = [nnx.bridge.ToNNX(layer, rngs=nnx.Rngs(0)) for layer in layers]
    bridges[0].lazy_init(X)
    bridges[2].lazy_init(X)
    return nnx.Sequential(*bridges)


KINDS = {
    "attribute": lambda: ByAttribute(nnx.Rngs(0)),
    "left in evaluation": lambda: nnx.view(
        ByAttribute(nnx.Rngs(0)), deterministic=True, use_running_average=True
    ),
    "argument": lambda: ByArgument(nnx.Rngs(0)),
    "view": lambda: ByView(nnx.Rngs(0)),
    "to_linen": lambda: nnx.bridge.to_linen(ByAttribute),
    "ToLinen by argument": lambda: nnx.bridge.ToLinen(ByArgument),
    "linen holding NNX": HoldsNnx,
    "NNX holding linen": lambda: nnx.bridge.lazy_init(HoldsLinen(nnx.Rngs(0)), X),
    "ToNNX": lambda: nnx.bridge.ToNNX(Linen(), rngs=nnx.Rngs(0)).lazy_init(X),
    "ToNNX layers": linen_layers,
}


def named(variables, name):
    (found,) = [a for n, a in array_ops.flatten(variables).items() if n.endswith(name)]
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_batch_norm_and_dropout_follow_the_mode(kind):
    trainer = training.Trainer(KINDS[kind](), optax.sgd(0.0), LOSS)
    step = jax.jit(trainer.step)
    state, first = step(jax.jit(trainer.init)(KEY, X[:2]), X, Y)
    assert state.variables.keys() == {"params", "batch_stats"}
    assert step(state, X, Y)[1].loss != first.loss

    mean, variance = X.mean(0) / 2, (1 + X.var(0)) / 2
    np.testing.assert_allclose(named(state.variables, "mean"), mean, atol=1e-5)
    wanted = (X - mean) / np.sqrt(variance + 1e-5) @ named(state.variables, "kernel")
    found = training.predict_logits(trainer.model, state.average, X)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_an_nnx_module_is_tuned_from_its_weights_and_left_alone():
    model = ByAttribute(nnx.Rngs(1))
    graph, before = nnx.graphdef(model), nnx.state(nnx.clone(model))
    trainer = training.Trainer(model, optax.sgd(0.1), LOSS)
    state = trainer.init(KEY, X)
    assert (named(state.variables, "kernel") == model.layers[0].kernel[...]).all()
    state, _ = jax.jit(trainer.step, donate_argnums=0)(state, X, Y)

    trained = training.own_form(model, state.average, X)
    assert type(trained) is ByAttribute
    np.testing.assert_allclose(trained(X), trainer.logits(state, X), atol=1e-5)
    assert nnx.graphdef(model) == graph
    assert jax.tree.all(jax.tree.map(jnp.array_equal, nnx.state(model), before))


class Count(nnx.Variable):
    pass


class Projected(nnx.Module):
    def __init__(self, seed, counts=False):
        rngs = nnx.Rngs(seed)
        self.projection = nnx.Variable(rngs.normal((4, 4)))
        self.calls = Count(jnp.zeros((), jnp.int32))
        self.counts = counts
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.LoRALinear(4, 3, lora_rank=1, use_bias=False, rngs=rngs)

    def __call__(self, x):
        if self.counts:
            self.calls[...] += 1
        self.seen = nnx.Intermediate(x)
        return self.head(self.drop(x @ self.projection[...]))


def test_only_what_training_changes_is_a_variable():
    plain = training.Trainer(Projected(0), optax.sgd(0.1), LOSS).init(KEY, X)
    assert array_ops.flatten(plain.variables).keys() == {
        f"params/head/{name}" for name in ("kernel", "lora/lora_a", "lora/lora_b")
    }
    trainer = training.Trainer(Projected(0, counts=True), optax.sgd(0.1), LOSS)
    state, _ = jax.jit(trainer.step)(trainer.init(KEY, X), X, Y)
    assert named(state.variables, "calls") == 1


def test_a_module_with_other_constants_is_not_restored():
    description = models.describe(training.as_module(Projected(0)))
    models.restore(description, training.as_module(Projected(0)))
    with pytest.raises(SettingsError, match="same arguments and seed"):
        models.restore(description, training.as_module(Projected(1)))


class Layer(NamedTuple):
    weights: jax.Array
    bias: jax.Array | None


def init(key, x, classes=3):
    return [Layer(jnp.zeros((x.shape[1], classes)), None), ()]


def apply(params, x):
    return x @ params[0].weights


def test_a_pair_trains_and_gets_its_own_pytree_back():
    trainer = training.Trainer((init, apply), optax.sgd(0.5), LOSS)
    state, _ = jax.jit(trainer.step)(trainer.init(KEY, X), X, Y)
    assert array_ops.flatten(state.variables).keys() == {"params/0/weights"}
    wanted = [Layer(0.5 * X.T @ (np.eye(3)[Y] - 1 / 3) / len(X), None), ()]
    found = training.own_form((init, apply), state.variables, X)
    chex.assert_trees_all_close(found, wanted, atol=1e-5)


class Scale(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(4))

    def __call__(self, x):
        return x * self.scale[...]


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        (Scale(), r"Scale\(...\)"),
        ((functools.partial(init, classes=2), apply), r"\(init, apply\)"),
    ],
    ids=["nnx", "pair"],
)
def test_a_wrapped_model_is_a_value_that_names_its_origin(model, shown):
    module = training.as_module(model)
    assert training.as_module(module) is module
    assert len({module, training.as_module(model)}) == 1
    variables = module.init(KEY, X)
    copy = pickle.loads(pickle.dumps(module))
    np.testing.assert_array_equal(copy.apply(variables, X), module.apply(variables, X))
    with pytest.raises(SettingsError, match=f"model={shown}"):
        models.restore(json.loads(json.dumps(models.describe(module))))
    with pytest.raises(SettingsError, match="not of this model"):
        training.predict_logits(model, {"params": {"other": X}}, X)


def test_a_changed_module_is_another_value():
    model = Scale()
    first = training.as_module(model)
    model.scale[...] *= 2
    assert training.as_module(model) != first
    assert (first.init(KEY, X)["params"]["scale"] == 1).all()


def test_a_bridge_is_described_by_the_class_inside():
    assert models.describe(nnx.bridge.to_linen(ByView))["class"] == "ByView"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Scale, "the class Scale"),
        (apply, "type function"),
        (lambda rngs: Linen(), "must return a callable NNX module"),
        (HoldsLinen(nnx.Rngs(0)), "lazy_init"),
        ((lambda key, x: {"key": key}, apply), "float arrays"),
        ((Linen().init, Linen().apply), "statistics"),
    ],
)
def test_what_cannot_be_trained_is_refused(model, message):
    with pytest.raises(SettingsError, match=message):
        training.Trainer(model, optax.sgd(0.1), LOSS).init(KEY, X)


def test_an_nnx_module_trains_in_an_ensemble():
    trainer = training.Trainer(ByAttribute(nnx.Rngs(0)), optax.sgd(0.1), LOSS)
    member = training.members.supervised(trainer, steps=2, batch_size=16)
    own = np.stack([X, X]), np.stack([Y, Y])
    logits = training.train_ensemble(member, KEY, own, X)
    assert logits.shape == (2, 16, 3)
    assert not np.allclose(*logits)  # Each has its own dropout.


def test_a_bridge_keeps_the_names_under_which_its_variables_are_stored():
    bridge = nnx.bridge.to_linen(ByAttribute)
    found = training.abstract_variables(bridge, X)[0]
    chex.assert_trees_all_equal_shapes(
        found, bridge.init({"params": KEY, "dropout": KEY}, X)
    )


def test_a_builder_of_nnx_modules_gives_each_key_its_own_weights():
    trainer = training.Trainer(ByAttribute, optax.sgd(0.1), LOSS)
    keys = jax.random.split(KEY)
    states = jax.jit(jax.vmap(trainer.init, (0, None)))(keys, X)
    assert not np.allclose(*named(states.variables, "kernel"))

    second = jax.tree.map(lambda leaf: leaf[1], states)
    chex.assert_trees_all_close(second, jax.jit(trainer.init)(keys[1], X))
    module = training.own_form(ByAttribute, second.average, X)
    np.testing.assert_allclose(module(X), trainer.logits(second, X), atol=1e-5)


def test_a_pair_may_be_a_linen_modules_own_functions():
    dense, x = nn.Dense(3), np.ones((2, 4), np.float32)
    pair = dense.init, dense.apply
    variables = training.as_module(pair).init(jax.random.key(0), x)
    weights = training.own_form(pair, variables, x)["params"]
    np.testing.assert_allclose(
        training.predict_logits(pair, variables, x),
        x @ weights["kernel"] + weights["bias"],
        rtol=1e-5,
    )
