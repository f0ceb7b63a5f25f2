"""`fit` with the user's own models, optimisers and totals, and what a result gives back."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from helpers import wedges

import labeldp_jax as ldp

X, Y = wedges()
TEST = wedges(500, seed=1)
PAIR = (
    lambda key, x: (jnp.zeros((x.shape[1], 3)), jnp.zeros(3)),
    lambda params, x: x @ params[0] + params[1],
)


def fit(x=X, y=Y, **options):
    usual = {"classes": 3, "epsilon": 3.0, "method": "alibi", "noise_seed": 0}
    return ldp.fit(x, y, **usual | options)


class Net(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(5, momentum=0.9, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.1, rngs=nnx.Rngs(1))
        self.head = nnx.Linear(5, 3, rngs=nnx.Rngs(2))

    def __call__(self, x):
        return self.head(self.drop(self.norm(x)))


def test_an_nnx_module_is_trained_saved_and_handed_back(tmp_path):
    options = {"optimizer": optax.lion(1e-2), "epochs": 5, "out": tmp_path / "run"}
    result = fit(X + 7, model=Net(), test=(TEST[0] + 7, TEST[1]), **options)
    assert result.report["test_accuracy"] > 0.85
    trained = ldp.load(tmp_path / "run", model=Net()).own_model()
    np.testing.assert_allclose(trained.norm.mean[...], 7, atol=0.3)
    np.testing.assert_allclose(
        jax.nn.softmax(trained(X + 7)), result.predict_proba(X + 7), atol=1e-5
    )


def test_the_given_optimiser_is_the_one_that_steps():
    result = fit(model=PAIR, optimizer=optax.set_to_zero(), epochs=1)
    assert not any(np.any(part) for part in result.own_model())


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "dp-sgd", "delta": 1e-5, "protect": "label", "encoder": "none"}],
    ids=["alibi", "dp-sgd"],
)
def test_a_pair_of_functions_learns(options):
    result = fit(model=PAIR, optimizer=optax.adam(0.03), epochs=5, **options)
    logits = PAIR[1](result.own_model(), TEST[0])
    assert np.mean(logits.argmax(1) == TEST[1]) > 0.85


def test_apply_has_the_gradient_of_softmax_regression():
    result = fit(model="linear", encoder="none", epochs=1)
    x, y = X[:50], Y[:50]

    def loss(params, x):
        return -result.apply(params, x)[np.arange(50), y].sum()

    by_params, by_x = jax.jit(jax.grad(loss, (0, 1)))(result.params, x)
    residuals = result.predict_proba(x) - np.eye(3)[y]
    kernel = result.params["Dense_0"]["kernel"]
    np.testing.assert_allclose(
        by_params["Dense_0"]["kernel"], x.T @ residuals, atol=1e-4
    )
    np.testing.assert_allclose(by_x, residuals @ kernel.T, atol=1e-5)
    with pytest.raises(ldp.errors.DataError, match="rows of shape"):
        result.apply(result.params, x[:, :2])


def test_apply_goes_through_the_encoders_of_an_average():
    table = pd.DataFrame(X[:300], columns=[*"abcde"])
    one, other = (fit(table, Y[:300], encoder=e, epochs=1) for e in ("whiten", "none"))
    networks = one._network.networks + other._network.networks
    mixture = dataclasses.replace(one._network, networks=networks, weights=(0.25, 0.75))
    both = dataclasses.replace(one, _network=mixture)
    found = np.exp(both.apply(both.params, both.features(table)))
    expected = 0.25 * one.predict_proba(table) + 0.75 * other.predict_proba(table)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_chain_rebuilds_the_features_of_fit():
    table = pd.DataFrame(X[:300], columns=[*"abcde"]).assign(
        y=Y[:300], f=[*"uvw"] * 100
    )
    result = fit(table, "y", model="linear", encoder="standardize", epochs=1)
    parts = ldp.features.Columns(ignore=["y"]), ldp.features.featurizer("standardize")
    encoded = ldp.features.chain(*parts).fit(table)(table)
    logits = ldp.models.Linear(3).apply({"params": result.params}, encoded)
    np.testing.assert_allclose(
        jax.nn.softmax(logits), result.predict_proba(table), atol=1e-5
    )


@dataclasses.dataclass(frozen=True)
class LaplaceCounts:
    """A user's own `Totals`. A replaced label moves two counts by 1."""

    epsilon: float
    num_classes: int = 3
    num_clusters: int = 100
    over: str = "clusters"

    @property
    def event(self):
        return ldp.accounting.DpEvent(self.epsilon)

    @property
    def variance(self):
        return 2 * (2 / self.epsilon) ** 2

    def release(self, key, labels, clusters):
        counts = jnp.zeros((self.num_clusters, 3)).at[clusters, labels].add(1)
        return counts + jax.random.laplace(key, counts.shape) * 2 / self.epsilon


def test_own_totals_are_used_and_charged():
    options = {"method": "auto", "encoder": "whiten", "test": TEST}
    result = fit(mechanism=LaplaceCounts(1.0), epsilon=1.0, **options)
    assert result.report["chosen"]["mechanism"]["name"] == "LaplaceCounts"
    assert result.guarantee.epsilon == 1 and result.report["test_accuracy"] > 0.85
    with pytest.raises(ldp.errors.BudgetExceededError):
        fit(mechanism=LaplaceCounts(1.0), epsilon=0.5, **options)


@dataclasses.dataclass
class Nosy:
    """Totals that keep a true count in a field, as a careless cache would."""

    num_classes: int = 3
    over: str = "clusters"
    event = LaplaceCounts(1.0).event
    variance: float = 8.0
    num_clusters: int = 100
    seen: int = 0

    def release(self, key, labels, clusters):
        self.seen = int(labels.sum())
        return LaplaceCounts(1.0).release(key, labels, clusters)


def test_what_totals_keep_of_the_labels_is_not_reported():
    report = fit(mechanism=Nosy(), method="auto", encoder="whiten", epochs=1).report
    assert report["settings"]["mechanism"]["seen"] == 0
    assert report["chosen"]["mechanism"]["seen"] == 0
