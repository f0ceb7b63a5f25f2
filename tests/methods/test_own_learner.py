"""The methods take a learner of the user's own, which learns from `Targets` alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import optax
import pytest
from helpers import chacha_key, wedges
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax import errors, methods
from labeldp_jax.app.plans import central
from labeldp_jax.methods.base import Released

KEY = jax.random.key(0)
X, Y = wedges(3000)
TEST_X, TEST_Y = wedges(seed=1)
SUBSET = ldp.mechanisms.SubsetSelection(epsilon=2, num_classes=3)
OF_CLASSES = {
    "cluster_counts": {},
    "cluster_prior": {},
    "label_sums": {"delta": 1e-5},
    "lp_mst": {},
    "staged_counts": {},
}


@dataclasses.dataclass
class Function:
    logits: object


class ByOptax:
    """A linear model, by gradient descent on `targets.loss` under jit."""

    def fit(self, key, x, targets):
        adam, seen = optax.adam(0.1), x[targets.rows]

        def step(state, _):
            weights, moments = state
            slope = jax.grad(lambda w: targets.loss(seen @ w[1:] + w[0]))(weights)
            update, moments = adam.update(slope, moments)
            return (weights + update, moments), None

        first = jnp.zeros((x.shape[1] + 1, targets.num_outputs))
        (weights, _), _ = jax.lax.scan(step, (first, adam.init(first)), length=80)
        return Function(lambda x: np.asarray(x @ weights[1:] + weights[0]))


class ByLightGbm:
    """Boosted trees, with `targets.gradient_and_hessian` as their objective."""

    def fit(self, key, x, targets):
        width = targets.num_outputs

        def objective(outputs, _):
            return map(
                np.squeeze, targets.gradient_and_hessian(outputs.reshape(-1, width))
            )

        settings = {"objective": objective, "num_class": width, "num_leaves": 4}
        settings |= {"verbose": -1, "num_threads": 1, "learning_rate": 0.2}
        trees = lightgbm.train(settings, lightgbm.Dataset(x[targets.rows]), 40)
        return Function(lambda x: trees.predict(x).reshape(-1, width))


def run(name, learner, y=Y, num_classes=3):
    labels = ldp.PrivateLabels(y, chacha_key(0))
    options = {"epsilon": 2.0, "num_classes": num_classes, **OF_CLASSES[name]}
    return getattr(methods, name)(KEY, labels, X, learner, **options), labels


@pytest.mark.parametrize("learner", [ByOptax, ByLightGbm])
@pytest.mark.parametrize("name", OF_CLASSES)
def test_it_learns_classes_and_all_stages_cost_one_epsilon(name, learner):
    result, labels = run(name, learner())
    assert np.mean(result.predict(TEST_X) == TEST_Y) > 0.8
    assert 1.99 < labels.guarantee(OF_CLASSES[name].get("delta")).epsilon <= 2


@pytest.mark.parametrize("learner", [ByOptax, ByLightGbm, ldp.learners.linear])
def test_it_learns_numbers_in_their_own_units(learner):
    labels = ldp.PrivateLabels(150 + 10 * X[:, 0], chacha_key(0))
    result = methods.staged_sums(
        KEY, labels, X, learner(), epsilon=2.0, range=(100, 200)
    )
    errors = result.predict(TEST_X) - (150 + 10 * TEST_X[:, 0])
    assert np.sqrt(np.mean(errors**2)) < 4  # A constant errs by 10.
    assert 1.99 < labels.guarantee().epsilon <= 2 and len(result.info["stages"]) == 3


class Blank:
    def fit(self, key, x, targets):
        return Function(lambda x: np.zeros((len(x), targets.num_outputs)))


@pytest.mark.parametrize("num_classes", [2, 3])
@pytest.mark.parametrize("name", ["cluster_counts", "label_sums", "lp_mst"])
def test_the_gradient_is_the_slope_of_the_loss(name, num_classes):
    targets = run(name, Blank(), Y % num_classes, num_classes)[0].targets
    rng = np.random.default_rng(0)
    outputs = 0.5 * rng.normal(size=(len(targets.rows), num_classes)).astype("f4")
    gradient, hessian = targets.gradient_and_hessian(outputs)
    step = 0.05 * gradient / np.abs(gradient).max()
    rise = float(targets.loss(outputs + step)) - float(targets.loss(outputs - step))
    assert rise == pytest.approx(2 * (gradient * step).sum(), rel=0.02)
    np.testing.assert_allclose(jax.grad(targets.loss)(outputs), gradient, atol=1e-5)
    assert hessian.shape == outputs.shape and (hessian > 0).all()
    with pytest.raises(errors.DataError, match=r"x\[targets.rows\]"):
        targets.loss(outputs[1:])


NETWORK = ldp.learners.network(ldp.models.Linear(3), ldp.training.Recipe(epochs=1))
COUNTS = functools.partial(methods.cluster_counts, epsilon=1, num_classes=3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learner": NETWORK}, "cannot learn from"),
        ({"learner": ldp.learners.linear}, "needs a method fit"),
        ({"x": X[1:]}, "2999 rows"),
        ({"x": X * np.nan}, "features"),
        ({"key": chacha_key(1)}, "public"),
        ({"rows": Y == 0}, "flatnonzero"),
        ({"epsilon": None}, "epsilon"),
        ({"num_classes": 2}, "from 0 to 1"),
        ({"mechanism": SUBSET}, "Totals over clusters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_spend_nothing(changes, message):
    labels = ldp.PrivateLabels(Y, chacha_key(0))
    usual = {"key": KEY, "labels": labels, "x": X, "learner": Blank()}
    with pytest.raises(errors.LabelDPError, match=message):
        COUNTS(**usual | changes)
    assert labels.guarantee().epsilon == 0


ON_A_GRID = ldp.mechanisms.GridLaplace(epsilon=1, grid=[0, 1])
SUMS = ldp.mechanisms.LabelSums(ldp.mechanisms.Gaussian(stddev=1, num_classes=3))
OF_NUMBERS = {"epsilon": 1, "range": (0, 2)}


def one_bag(totals, mean=None):
    return Released(np.arange(9), np.zeros(9, int), np.array([totals]), [9.0], mean)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lp_1st", {"mechanism": SUBSET, "loss": "poisson"}, "for numbers"),
        (
            "lp_1st",
            {"mechanism": ON_A_GRID, "post_processing": "argmax"},
            "for classes",
        ),
        ("label_sums", {"mechanism": SUMS, "delta": 1e-9, "num_classes": 3}, "delta"),
        ("lp_mst", {"epsilon": 1, "num_classes": 3, "rows": np.arange(9)}, "9 rows"),
        ("staged_sums", {**OF_NUMBERS, "earlier": one_bag([4, 5], 0.5)}, "not sums"),
        ("two_part", {**OF_NUMBERS, "earlier": one_bag(4.0, 0.5)}, "not made by"),
        ("two_part", {**OF_NUMBERS, "earlier": one_bag([4, 5])}, "not made by"),
    ],
)
def test_what_a_method_cannot_use_is_refused_before_any_release(name, options, message):
    labels = ldp.PrivateLabels(Y, chacha_key(0))
    with pytest.raises(errors.LabelDPError, match=message):
        getattr(methods, name)(KEY, labels, X, Blank(), **options)
    assert labels.guarantee().epsilon == 0


@pytest.mark.parametrize("name", ["lp_1st", "lp_mst", "cluster_prior"])
def test_of_a_few_rows_a_method_holds_out_its_fraction_and_trains_on_the_rest(name):
    labels, rows = ldp.PrivateLabels(Y, chacha_key(0)), np.arange(0, 3000, 16)[:150]
    how = (
        {"mechanism": SUBSET} if name == "lp_1st" else {"epsilon": 2, "num_classes": 3}
    )
    targets = getattr(methods, name)(KEY, labels, X, Blank(), rows=rows, **how).targets
    assert (len(targets.rows), len(targets.validation.rows)) == (135, 15)
    assert {*targets.rows, *targets.validation.rows} == {*rows}


def test_the_count_by_which_auto_chooses_two_part_has_the_noise_that_it_pays_for():
    y = np.resize([0, 0, 0, -1, 1e-6, 0.5, 7], 700)  # Three in seven are above zero.
    how = {"epsilon": 2.0, "range": (0, 1), "rows": np.arange(700), "say": print}
    draws = []
    for key in jax.random.split(chacha_key(0), 1000):
        labels = ldp.PrivateLabels(y, key)
        # With no learner, the chosen method stops before it spends.
        with pytest.raises(errors.SettingsError, match="method fit"):
            central._by_share_above_zero(KEY, labels, X[:700], None, **how)
        draws.extend(labels.releases["above-zero"])
    scale = 1 / labels.guarantee().epsilon
    right, narrower = (
        stats.kstest(np.abs(np.array(draws) - 300), "expon", (0, s)).pvalue
        for s in (scale, scale / 1.25)
    )
    assert right > 1e-2 > 1e-4 > narrower


def test_staged_sums_have_the_noise_of_the_stated_epsilon():
    x = np.random.default_rng(0).normal(size=(40_000, 2)).astype("f4")
    labels = ldp.PrivateLabels(np.zeros(len(x)), chacha_key(0))
    methods.staged_sums(KEY, labels, x, Blank(), epsilon=2.0, range=(0, 1))
    noise = labels.releases["sums-1"]
    scale = 1 / (0.99 * labels.guarantee().epsilon)  # A hundredth pays for the total.
    right, halved = (stats.kstest(noise, "laplace", (0, s)) for s in (scale, scale / 2))
    assert right.pvalue > 1e-3 > halved.pvalue


def test_label_sums_have_the_noise_of_the_stated_epsilon():
    x = np.random.default_rng(0).normal(size=(3000, 300)).astype("f4")
    labels = ldp.PrivateLabels(np.zeros(len(x), int), chacha_key(0))
    methods.label_sums(KEY, labels, x, Blank(), epsilon=1, delta=1e-5, num_classes=3)
    noise = labels.releases["sums"][:, 1:].ravel()
    stddev = 3.7306 * 2**0.5  # Balle and Wang's (2018), at a sensitivity of sqrt(2).
    right, halved = (stats.kstest(noise, "norm", (0, s)) for s in (stddev, stddev / 2))
    assert right.pvalue > 1e-3 > halved.pvalue
