"""A `vmap` that maps private values, and not the secret key of their noise, is refused."""

import functools

import jax
import numpy as np
import optax
import pytest
from helpers import chacha_key

import labeldp_jax as ldp
from labeldp_jax import errors
from labeldp_jax import mechanisms as m

KEY, LANES = chacha_key(0), np.array([[0, 1], [1, 1]])
PURE = {"epsilon": 1, "num_classes": 2}
BAG = {"num_clusters": 1, "max_rows": 2}
CHECKED = {"threshold": 1, "sigma1": 1, "sigma2": 1}
HOT = {"threshold": 1, "num_teachers": 2}
RR = m.RandomizedResponse(**PURE)
TRAINER = ldp.training.Trainer(
    ldp.models.Linear(2),
    optax.sgd(1),
    optax.softmax_cross_entropy_with_integer_labels,
)
DP_SGD = ldp.methods.DpSgd(
    TRAINER, ldp.accounting.SampledGaussianEvent(1, 1, True), 1, 2
)
X = np.eye(2, dtype=np.float32)


def state():
    return TRAINER.init(jax.random.key(0), X)


def update(key, y):
    first = state()
    total = jax.tree.map(lambda leaf: leaf + y[0], first.variables["params"])
    return DP_SGD.update(key, first, total)


def interactive(key, expected):
    view = m.aggregators.StudentView(expected, np.int32(0))
    return m.InteractiveGNMax(**CHECKED).aggregate(key, LANES[0], view)


DRAWS = {
    "rr": RR.randomize,
    "laplace": m.Laplace(**PURE).randomize,
    "subset": m.SubsetSelection(**PURE).randomize,
    "rr-with-prior": m.RRWithPrior(**PURE).randomize,
    "gaussian": m.Gaussian(stddev=1, num_classes=2).randomize,
    "numbers": m.RROnBins(epsilon=1, grid=[0, 1]).randomize,
    "counts": functools.partial(
        m.ClusterCounts(**PURE, **BAG).release, clusters=np.zeros(2, int)
    ),
    "lnmax": m.LNMax(scale=1, num_teachers=2).aggregate,
    "gnmax": m.GNMax(sigma=1).aggregate,
    "confident": m.ConfidentGNMax(**CHECKED).aggregate,
    "interactive": interactive,
    "homogeneous": m.Homogeneous(**HOT, sigma=1).aggregate,
    "heterogeneous": m.Heterogeneous(**HOT, epsilon=1).aggregate,
    "dp-sgd": lambda key, y: DP_SGD.step(key, state(), X, y),
    "dp-sgd-update": update,
    "pd-sgd": lambda key, y: ldp.methods.PdSgd(TRAINER, 1).step(
        key, state(), m.PrivacyTest(1.0, 1.0, 1), X, y
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_no_mechanism_gives_two_lanes_one_noise(name):
    with pytest.raises(errors.SettingsError, match="same noise"):
        jax.eval_shape(jax.vmap(DRAWS[name], (None, 0)), KEY, LANES)


@pytest.mark.parametrize("name", DRAWS)
def test_it_is_seen_in_the_gradient_of_a_compiled_loss(name):
    @jax.jit
    def loss(weight, key, y):
        leaves = jax.tree.leaves(DRAWS[name](key, y))
        return weight * sum(leaf.astype(float).sum() for leaf in leaves)

    with pytest.raises(errors.SettingsError, match="same noise"):
        jax.eval_shape(jax.vmap(jax.grad(loss), (None, None, 0)), 1.0, KEY, LANES)


def test_it_is_seen_in_compiled_code_in_an_outer_map_and_with_a_key_drawn_inside():
    compiled, keys = jax.jit(RR.randomize), jax.random.split(KEY)
    compiled(KEY, LANES[0])
    for call in (
        lambda: jax.vmap(compiled, (None, 0))(KEY, LANES),
        lambda: jax.vmap(jax.vmap(compiled), (None, 0))(keys, LANES),
        lambda: jax.vmap(lambda y: RR.randomize(ldp.secret_key(), y))(LANES),
    ):
        with pytest.raises(errors.SettingsError, match="same noise"):
            call()
    alone = [compiled(key, y) for key, y in zip(keys, LANES, strict=True)]
    np.testing.assert_array_equal(jax.vmap(compiled)(keys, LANES), alone)
