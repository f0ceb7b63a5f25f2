"""For each method of `fit`, a few lines over public names give the same run.

`fit` sorts the rows, encodes them, and gives each use a named child of its two keys. With the
same keys, the public method then draws the same release, states the same guarantee and
predicts the same.
"""

import dataclasses
import math

import jax
import numpy as np
import optax
import pytest
from helpers import wedges
from safetensors.numpy import load_file
from scipy import special

import labeldp_jax as ldp
from labeldp_jax import learners, mechanisms, methods, training
from labeldp_jax.app.plans import registry
from labeldp_jax.randomness import named_key

KEY, NOISE = jax.random.key(0), ldp.randomness.noise_key(7)
RAW_X, RAW_Y = wedges(600)
ORDER = ldp.features.canonical_order(named_key(NOISE, "order"), RAW_X)
X, Y = RAW_X[ORDER], RAW_Y[ORDER]
WHITE = ldp.features.featurizer("whiten").fit(X)(X)
RAW_NUMBERS = special.expit(RAW_X[:, 0].astype(float)) * (RAW_X[:, 1] > -0.5)
GRID = [point / 20 for point in range(21)]
MODEL, ADAM = ldp.models.Linear(3), optax.adam(0.05)
STEPS = {"epochs": 2, "batch_size": 50, "optimizer": ADAM, "ema_decay": 0.0}
RECIPE = training.Recipe(**STEPS)
NETWORK = {"model": MODEL, "encoder": "none", **STEPS}
ALL_ROWS = {"validation_fraction": 0}
CASES = {}


def case(*names, **options):
    """Lists a function that returns the releases, the guarantee and the logits of a run."""

    def add(function):
        CASES.update(dict.fromkeys(names, (function, options)))
        return function

    return add


def of_learner(method, x, learner, y=Y, **options):
    labels = ldp.PrivateLabels(y, NOISE)
    result = method(KEY, labels, x, learner, **options)
    return labels.releases, labels.guarantee(options.get("delta")), result.logits(x)


@case("alibi", "rr", "subset", epsilon=2, **NETWORK, **ALL_ROWS)
def alibi(name):
    kinds = {"rr": mechanisms.RandomizedResponse, "subset": mechanisms.SubsetSelection}
    mechanism = kinds.get(name, mechanisms.Laplace)(epsilon=2, num_classes=3)
    method = methods.alibi(MODEL, ADAM, mechanism)
    state, step = method.init(KEY, NOISE, X, Y), jax.jit(method.step)
    for epoch in (1, 2):
        for rows in RECIPE.batches(KEY, np.arange(len(X)), epoch):
            state, _ = step(state, X[rows], rows)
    return {"release": state.release}, state.ledger.guarantee(), method.logits(state, X)


@case("none", **NETWORK, **ALL_ROWS)
def none(_):
    trainer = training.Trainer(
        MODEL, ADAM, optax.softmax_cross_entropy_with_integer_labels
    )
    trained = training.train(trainer, RECIPE, KEY, X, Y, rows=np.arange(len(X)))
    return {}, ldp.Guarantee(), training.predict_logits(MODEL, trained.variables, X)


@case("lp-mst", "cluster-prior", epsilon=2, encoder="whiten", validation_fraction=0.1)
@case("cluster-counts", epsilon=2, encoder="whiten", **ALL_ROWS)
def with_a_linear_head(name):
    method = getattr(methods, name.replace("-", "_"))
    options = {"epsilon": 2, "num_classes": 3}
    if name != "cluster-counts":  # A tenth of the rows score the model.
        options["rows"], _ = methods.base.hold_out(
            KEY, len(X), 0.1, lambda _, draw: draw()
        )
    return of_learner(method, WHITE, learners.linear(), **options)


@case("label-sums", epsilon=2, delta=1e-5, encoder="whiten", **ALL_ROWS)
def label_sums(_):
    budget = {"epsilon": 2, "delta": 1e-5}
    return of_learner(
        methods.label_sums, WHITE, learners.linear(), **budget, num_classes=3
    )


@case("staged-counts", "auto", epsilon=2, **ALL_ROWS)
def staged_counts(_):
    return of_learner(
        methods.staged_counts, X, learners.trees(), epsilon=2, num_classes=3
    )


@case("staged-sums", epsilon=2, range=(0, 1), **ALL_ROWS)
@case("two-part", epsilon=2, range=(0, 1), **ALL_ROWS)
def of_numbers(name):
    method, y = getattr(methods, name.replace("-", "_")), RAW_NUMBERS[ORDER]
    return of_learner(method, X, learners.trees(), y, epsilon=2, range=(0, 1))


@case("unbiased", "rr-on-bins", epsilon=4, range=(0, 1), **ALL_ROWS)
def with_a_paid_prior(name):
    labels = ldp.PrivateLabels(RAW_NUMBERS[ORDER], NOISE)
    counter = mechanisms.GridCounts(epsilon=math.sqrt(len(GRID) / len(X)), grid=GRID)
    prior = counter.prior(labels.release("prior", counter))
    kind = mechanisms.OptimalUnbiased if name == "unbiased" else mechanisms.RROnBins
    mechanism = kind(
        epsilon=(4 - counter.epsilon) * (1 - 1e-12), grid=GRID, prior=prior
    )
    result = methods.lp_1st(
        KEY, labels, X, learners.trees(), mechanism=mechanism, **ALL_ROWS
    )
    return labels.releases, labels.guarantee(), result.logits(X)


def by_steps(method):
    state = method.init(named_key(KEY, "weights"), named_key(NOISE, "weights"), X, Y)
    step = jax.jit(method.step)
    for _ in range(24):
        state, _ = step(state, X, Y)
    weights = jax.flatten_util.ravel_pytree(state.train.average)[0]
    return {"weights": weights}, state.guarantee(), method.logits(state, X)


@case("dp-sgd", epsilon=2, delta=1e-5, **NETWORK)
def dp_sgd(_):
    options = {
        "steps": 24,
        "batch_size": 50,
        "clip_norm": 0.1,
        "epsilon": 2,
        "delta": 1e-5,
    }
    return by_steps(methods.dp_sgd(MODEL, ADAM, **options))


TEST = {"sigma": 0.5, "gamma": 100.0, "threshold": 2}


@case("pd-sgd", **TEST, **NETWORK)
def pd_sgd(_):
    return by_steps(methods.pd_sgd(MODEL, ADAM, **TEST, batch_size=50))


def ask_all(method, votes, queries):
    state = method.begin(named_key(NOISE, "answers-1"), votes, queries)
    state, answers = jax.lax.scan(method.ask, state, length=len(queries))
    return state, {"votes": votes, "answers-1": np.stack(answers, 1)}


LNMAX = mechanisms.LNMax(scale=2, num_teachers=20)
TEACHERS = {"epsilon": 60, "aggregator": LNMAX, "max_answers": 60, **ALL_ROWS}
BUDGET = {"num_teachers": 20, "num_classes": 3, "epsilon": 60}


@case("pate", encoder="whiten", **TEACHERS)
def pate(_):
    ridge = training.members.ridge(3)
    method = methods.pate(ridge, ridge, LNMAX, **BUDGET)
    x = WHITE * (WHITE.std(0) + 1e-6) ** -0.75  # Teachers err less alike on such rows.
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    shards = method.shard(named_key(NOISE, "shards"), len(X))
    queries = methods.choose_queries(KEY, WHITE, 60)
    state, releases = ask_all(
        method, method.vote(KEY, x[shards], Y[shards], x[queries]), queries
    )
    a_tenth_wrong = mechanisms.RandomizedResponse(epsilon=math.log(18), num_classes=3)
    targets = learners.targets_of(a_tenth_wrong, state.labels)
    student = learners.linear().fit(KEY, WHITE[queries], targets)
    return (
        releases | {"shards": shards.ravel()},
        state.guarantee(),
        student.logits(WHITE),
    )


RAW_IMAGES = np.random.default_rng(0).integers(256, size=(600, 8, 8, 1), dtype=np.uint8)
IMAGE_ORDER = ldp.features.canonical_order(named_key(NOISE, "order"), RAW_IMAGES)
FIXMATCH = {"model": MODEL, "teacher_model": MODEL, "encoder": "bytes", "batch_size": 8}


@case("pate-fm", **TEACHERS, **FIXMATCH, teacher_steps=3, steps=3, crop=4)
def pate_fm(_):
    images, y = RAW_IMAGES[IMAGE_ORDER], RAW_Y[IMAGE_ORDER]
    recipe = training.FixMatch(
        steps=3, batch_size=8, unlabelled_batch_size=24, warm_ema=True
    )
    member = training.members.fixmatch(MODEL, recipe, scale=lambda x: x / 127.5 - 1)
    method = methods.pate_fm(member, member, LNMAX, **BUDGET)
    shards = method.shard(named_key(NOISE, "shards"), len(images))
    queries = methods.choose_queries(KEY, images, 600)[:60]
    votes = method.vote(KEY, images[shards], y[shards], images[queries], pool=images)
    state, releases = ask_all(method, votes, queries)
    student = method.init_student(named_key(KEY, "student"), state, images)
    for _ in range(3):
        student, _ = jax.jit(method.step)(student, images)
    return releases, student.guarantee(), method.logits(student, images)


@pytest.mark.parametrize("name", registry.METHODS)
def test_public_names_give_the_release_guarantee_and_predictions_of_fit(name, tmp_path):
    by_hand, options = CASES[name]
    releases, guarantee, logits = by_hand(name)
    x, order = (RAW_IMAGES, IMAGE_ORDER) if name == "pate-fm" else (RAW_X, ORDER)
    y, kind = (RAW_NUMBERS, {}) if "range" in options else (RAW_Y, {"classes": 3})
    result = ldp.fit(
        x, y, method=name, noise_seed=7, private_dir=tmp_path, **kind, **options
    )

    assert releases or name == "none"
    for release, value in releases.items():
        stored = load_file(tmp_path / f"{release}.safetensors")["value"]
        np.testing.assert_allclose(stored, value, rtol=1e-4, atol=1e-5, err_msg=release)
    epsilon = result.guarantee.epsilon
    assert guarantee.epsilon == (epsilon and pytest.approx(epsilon, rel=1e-3))
    assert dataclasses.replace(guarantee, epsilon=epsilon) == result.guarantee
    if "range" in options:
        found, expected = result.predict(x[order]), (0.5 + logits[:, 0] / 4).clip(0, 1)
    else:
        found, expected = (
            result.predict_proba(x[order]),
            special.softmax(logits, axis=1),
        )
    assert np.ptp(expected, axis=0).min() > 1e-3
    np.testing.assert_allclose(found, expected, atol=1e-4)
