"""ALIBI from a given prior, on counts, and in rounds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import p_value, wedges
from scipy import special

import labeldp_jax as ldp
from labeldp_jax import mechanisms, methods, training
from labeldp_jax.errors import BudgetExceededError, DataError, SettingsError
from labeldp_jax.methods.alibi_learner import recalibrated

KEY, NOISE = jax.random.key(0), jax.random.key(1)
X, Y = wedges(600)
ROWS, BAGS = np.arange(60), np.arange(600) % 40
MODEL, SGD = ldp.models.Linear(3), optax.sgd(1.0)
LAPLACE = mechanisms.Laplace(epsilon=2.0, num_classes=3)
PRIOR = 3 * X[:, :3]
ALIBI = methods.alibi(MODEL, SGD, LAPLACE)
STEP = jax.jit(ALIBI.step)


@functools.cache
def on_counts(epsilon=2.0, classes=3, **options):
    model = ldp.models.Linear(classes)
    return methods.alibi_on_counts(
        model, SGD, epsilon=epsilon, num_classes=classes, **options
    )


def weights(state):
    return state.train.variables["params"]["Dense_0"]["kernel"]


def after_one_step(posteriors):
    """From zero weights every prediction is 1/3, so the gradient has a closed form."""
    return X[ROWS].T @ (posteriors - 1 / 3) / len(ROWS)


@pytest.mark.parametrize("weight", [0.0, 0.25, 1.0])
def test_the_posterior_takes_its_share_of_the_given_prior(weight):
    state = ALIBI.init(KEY, NOISE, X, Y)
    stepped, _ = STEP(
        state, X[ROWS], ROWS, prior_logits=PRIOR[ROWS], prior_weight=weight
    )
    joint = weight * PRIOR[ROWS] + LAPLACE.log_likelihood(state.release[ROWS])
    expected = after_one_step(special.softmax(joint, axis=1))
    np.testing.assert_allclose(weights(stepped), expected, atol=1e-5)


def test_a_class_that_a_prior_rules_out_returns_when_its_weight_is_gone():
    step = functools.partial(STEP, ALIBI.init(KEY, NOISE, X, Y), X[ROWS], ROWS)
    ruled_out = jnp.array([0, 0, -jnp.inf])
    found = weights(step(prior_logits=ruled_out, prior_weight=0.0)[0])
    np.testing.assert_allclose(found, weights(step()[0]), atol=1e-6)


@pytest.mark.parametrize(
    ("built", "given", "message"),
    [
        ({}, {"prior_logits": PRIOR}, "shape"),
        ({}, {"prior_logits": PRIOR[ROWS], "prior_weight": 2}, "from 0 to 1"),
        ({"post_processing": "argmax"}, {"prior_logits": PRIOR[ROWS]}, "usual"),
        ({"prior": lambda z, x: z}, {"prior_logits": PRIOR[ROWS]}, "usual"),
    ],
)
def test_a_prior_that_cannot_be_used_is_refused(built, given, message):
    method = methods.alibi(MODEL, SGD, LAPLACE, **built)
    with pytest.raises(SettingsError, match=message):
        method.step(method.init(KEY, NOISE, X, Y), X[ROWS], ROWS, **given)


@pytest.mark.parametrize(("classes", "decay"), [(3, 0.5), (2, 1.0)])
def test_init_adds_the_noise_that_it_charges_for(classes, decay):
    y, bags = np.arange(12_000) % classes, np.arange(12_000) // 6
    x = jax.ShapeDtypeStruct((len(y), 2), np.float32)
    state = on_counts(1.0, classes).init(KEY, NOISE, x, y, bags=bags)
    noise = np.asarray(state.release[:, 1]) - 6 // classes
    kept, steps = noise[np.abs(noise) <= 4] + 4, np.abs(np.arange(-4, 5))
    assert p_value(kept, np.exp(-decay * steps)) > 0.01
    assert p_value(kept, np.exp(-1.3 * decay * steps)) < 1e-4
    assert (state.guarantee().epsilon, state.guarantee().delta) == (1, 0)


def test_counts_add_to_a_ledger_and_stop_at_its_budget():
    budget = ldp.accounting.Budget(5.0)
    ledger = ldp.accounting.Ledger("label", "replace-one", budget=budget)
    first = on_counts().init(KEY, NOISE, X, Y, bags=BAGS, ledger=ledger)
    second = on_counts().init(KEY, NOISE, X, Y, bags=BAGS, ledger=first.ledger)
    assert not np.array_equal(first.release, second.release)
    with pytest.raises(BudgetExceededError):
        on_counts().init(KEY, NOISE, X, Y, bags=BAGS, ledger=second.ledger)


def test_lanes_with_other_bags_are_each_charged():
    states = [
        on_counts().init(KEY, NOISE, X, Y, bags=bags)
        for bags in (BAGS, BAGS, np.sort(BAGS))
    ]
    assert methods.stack(states).guarantee().epsilon == 4


def test_a_step_on_counts_descends_toward_the_posterior_and_notes_its_predictions():
    method = on_counts()
    state = method.init(KEY, NOISE, X, Y, bags=BAGS).with_predictions(PRIOR)
    step = jax.jit(method.step)
    stepped, _ = step(state, X[ROWS], ROWS, prior_logits=PRIOR[ROWS], prior_weight=0.5)
    noise = mechanisms.ClusterCounts(
        epsilon=2, num_classes=3, num_clusters=1, max_rows=1
    )
    likelihood = mechanisms.count_log_likelihood(noise, state.release, BAGS, PRIOR)
    posteriors = special.softmax(PRIOR / 2 + likelihood, axis=1)[ROWS]
    np.testing.assert_allclose(weights(stepped), after_one_step(posteriors), atol=1e-5)
    latest = special.softmax(np.vstack([PRIOR[:60] / 2, PRIOR[60:]]), axis=1)
    np.testing.assert_allclose(stepped.predictions, latest, atol=1e-6)


@pytest.mark.parametrize("mix", [None, functools.partial(ldp.augment.mixup, alpha=1.0)])
def test_counts_teach_a_model_and_its_sums_stay_true_with_repeated_rows(mix):
    method = on_counts(4.0, mix=mix)
    state, step = method.init(KEY, NOISE, X, Y), jax.jit(method.step)
    for rows in np.random.default_rng(0).integers(600, size=(150, 100)):
        state, _ = step(state, X[rows], rows)
    x, y = wedges(seed=1)
    assert np.mean(method.logits(state, x).argmax(1) == y) > 0.9
    assert np.mean(state.predictions.argmax(1) == Y) > 0.9
    sums = np.zeros(state.release.shape)
    np.add.at(sums, np.asarray(state.bags), np.asarray(state.predictions))
    np.testing.assert_allclose(state.moments[:, 0], sums, atol=1e-4)


@pytest.mark.parametrize("bags", [BAGS[1:], BAGS - 1, BAGS / 2, BAGS * 10**6])
def test_bad_bags_are_refused(bags):
    with pytest.raises(DataError, match="a bag for each"):
        on_counts().init(KEY, NOISE, X, Y, bags=bags)


def test_bags_that_are_the_labels_are_refused_and_merely_pure_ones_are_not():
    with pytest.raises(DataError, match="give every label away"):
        on_counts().init(KEY, NOISE, X, Y, bags=(Y + 1) % 3 * 7)
    state = on_counts().init(KEY, NOISE, X, Y, bags=2 * Y + (X[:, 4] > 0))
    assert state.release.shape == (6, 3)


def test_a_step_on_counts_refuses_a_template_another_epsilon_and_a_missing_row():
    shape = jax.ShapeDtypeStruct(Y.shape, np.int32)
    template, state = (
        on_counts().init(KEY, NOISE, X, y, bags=BAGS) for y in (shape, Y)
    )
    with pytest.raises(ValueError, match="template"):
        on_counts().step(template, X[ROWS], ROWS)
    with pytest.raises(ValueError, match="no guarantee"):
        template.guarantee()
    with pytest.raises(SettingsError, match="made the release"):
        on_counts(1.0).step(state, X[ROWS], ROWS)
    assert np.isnan(jax.jit(on_counts().step)(state, X[ROWS], ROWS + 541)[1].loss)


def test_recalibrating_gives_the_shares_and_the_odds_of_the_first_prior():
    like = 2 * X[:, :3] + [1, 0, 0]
    first, found = (
        special.softmax(z, axis=1)
        for z in (like, recalibrated(5 * X[:, 2:], like, 2.0))
    )
    np.testing.assert_allclose(found.mean(0), first.mean(0), atol=0.01)
    gain = special.logit(found.max(1).mean()) - special.logit(first.max(1).mean())
    assert gain == pytest.approx(np.log(2), abs=0.02)


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize("method", ["labels", "counts"])
def test_the_learner_follows_its_prior_where_the_release_says_nothing(method, rounds):
    labels, linear = ldp.PrivateLabels(Y, NOISE), ldp.learners.linear()
    if method == "counts":
        how = {"epsilon": 0.01, "num_classes": 3, "rows": np.arange(100, 600)}
        targets = methods.cluster_counts(KEY, labels, X, linear, **how).targets
    else:
        faint = mechanisms.Laplace(epsilon=0.01, num_classes=3)
        targets = ldp.learners.targets_of(faint, labels.release("all", faint))
    recipe = training.Recipe(epochs=4, learning_rate=0.05)
    other = 3 * X[:, 2:]  # It has nothing to do with the labels.
    learner = methods.alibi_learner(MODEL, recipe, prior=other, rounds=rounds)
    fitted = learner.fit(KEY, X, targets)
    assert np.mean(fitted.logits(X).argmax(1) == other.argmax(1)) > 0.85
    assert [entry["epoch"] for entry in fitted.history] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 2}, "needs a prior"),
        ({"rounds": 3, "prior": PRIOR}, "as many epochs"),
    ],
)
def test_rounds_need_a_prior_and_epochs(options, message):
    with pytest.raises(SettingsError, match=message):
        methods.alibi_learner(MODEL, training.Recipe(epochs=2), **options)
