import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import blobs
from scipy import special
from sklearn.linear_model import Ridge

from labeldp_jax import augment, models, secret_key, training
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.training import ensemble, members, vectorized

X, Y = blobs(7 * 12)
OWN = (X.reshape(7, 12, -1), Y.reshape(7, 12))
CPUS = jax.devices("cpu")
KEY = jax.random.key(0)


def sgd(model):
    trainer = training.Trainer(
        model, optax.sgd(0.05), optax.softmax_cross_entropy_with_integer_labels
    )
    return members.supervised(trainer, steps=40, batch_size=8)


MLP = sgd(models.MLP(3, widths=(8,)))


@pytest.fixture(scope="module")
def logits():
    return training.train_ensemble(MLP, KEY, OWN, X, devices=CPUS)


def test_four_devices_give_what_one_gives_for_each_member_alone(logits):
    assert len(CPUS) == 4 and logits.shape == (7, 84, 3)
    alone = training.train_ensemble(MLP, KEY, OWN, X, devices=CPUS[:1], width=1)
    np.testing.assert_allclose(logits, alone, atol=1e-4)
    assert np.mean(logits.argmax(-1) == Y) > 0.9


def test_a_changed_or_broken_shard_leaves_the_others_bit_identical(logits):
    x, y = OWN[0].copy(), OWN[1].copy()
    y[2, 0], x[5] = (y[2, 0] + 1) % 3, np.nan
    changed = training.train_ensemble(MLP, KEY, (x, y), X, devices=CPUS)
    assert [i for i in range(7) if changed[i].tobytes() != logits[i].tobytes()] == [
        2,
        5,
    ]


@pytest.mark.parametrize("rows", [3, 12])
def test_ridge_members_match_scikit_learn(rows):
    found = training.train_ensemble(
        members.ridge(3), KEY, (OWN[0][:, :rows], OWN[1][:, :rows]), X
    )
    fitted = Ridge(0.3, fit_intercept=False).fit(
        OWN[0][6, :rows], np.eye(3)[OWN[1][6, :rows]]
    )
    np.testing.assert_allclose(found[6], fitted.predict(X), atol=1e-3)


def test_finished_members_survive_a_kill_and_a_change_of_devices(tmp_path, monkeypatch):
    store, put, member = (
        RunStore(tmp_path),
        RunStore.put,
        members.ridge(3),
    )

    def put_and_die(*arguments):
        put(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunStore, "put", put_and_die)
        training.train_ensemble(
            member, KEY, OWN, X, workspace=store, devices=CPUS[:3], width=1
        )
    blank = (0 * OWN[0], OWN[1])  # Shows which members are trained again.
    resumed = training.train_ensemble(member, KEY, blank, X, workspace=store)
    assert resumed.any((1, 2)).tolist() == [True] * 3 + [False] * 4


def walk(steps):
    """A member whose state holds a key, and whose output shows every step that it took."""

    def step(state, number, own, _):
        key, place = state
        key, draw = jax.random.split(key)
        return (key, place + own * number + jax.random.normal(draw)), 0.0

    return training.Member(
        lambda key, *_: (key, jnp.float32(0)), lambda s, x: s[1] + x, step, steps
    )


SLOPES, ZERO = np.arange(7, dtype="f"), np.zeros(1, "f")


@pytest.fixture
def trained_steps(monkeypatch):
    """Checkpoints after every round, and lists the first step of each."""
    firsts, train = [], vectorized.Program.train

    def noting(program, members, steps, advance):
        firsts.append(steps.start)
        return train(program, members, steps, advance)

    monkeypatch.setattr(ensemble, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(vectorized.Program, "train", noting)
    return firsts


@pytest.mark.parametrize(
    ("slopes", "firsts"),
    [(SLOPES, [200, 0, 100, 200]), (1 - SLOPES, [0, 100, 200] * 2)],
    ids=["three members go on", "on other data all begin again"],
)
def test_members_in_training_resume_from_their_step_on_other_devices(
    tmp_path, monkeypatch, trained_steps, slopes, firsts
):
    run = functools.partial(training.train_ensemble, walk(230), KEY, x=ZERO)
    wanted = run(slopes, devices=CPUS[:1], width=4)
    store, put = RunStore(tmp_path), RunStore.put

    def put_and_die(store, name, arrays):
        put(store, name, arrays)
        if arrays["place"][1] == 200:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunStore, "put", put_and_die)
        run(SLOPES, workspace=store, devices=CPUS[:3], width=1)
    trained_steps.clear()
    found = run(slopes, workspace=store, devices=CPUS[:2], width=2)
    np.testing.assert_allclose(found, wanted, rtol=1e-6)
    assert trained_steps == firsts
    assert not [*tmp_path.glob("*checkpoint*")]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_secret_key_is_in_no_checkpoint(
    tmp_path, monkeypatch, trained_steps, is_shared
):
    names = []
    monkeypatch.setattr(RunStore, "put", lambda _, n, __: names.append(n))
    member = training.Member(
        lambda key, _, shared: (key, shared), lambda _, x: x, lambda s, *_: (s, 0), 1
    )
    key, shared = (KEY, secret_key()) if is_shared else (secret_key(), None)
    store = RunStore(tmp_path)
    training.train_ensemble(member, key, SLOPES, ZERO, shared=shared, workspace=store)
    assert names == ["teachers-0"]


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_the_width_is_halved_until_the_members_fit(monkeypatch, error):
    run = functools.partial(
        training.train_ensemble, walk(2), KEY, SLOPES, ZERO, devices=CPUS[:2]
    )
    wanted, widths, start = run(), [], vectorized.Program.start
    most, message = 2, "RESOURCE_EXHAUSTED: Out of memory"

    def crowded(program, indices):
        widths.append(len(indices) // 2)
        if widths[-1] > most:
            raise error(message)
        return start(program, indices)

    monkeypatch.setattr(vectorized.Program, "start", crowded)
    np.testing.assert_allclose(run(), wanted, rtol=1e-6)
    assert widths == [4, 2, 2]
    most = 0
    with pytest.raises(ValueError, match="too little memory for one of the teachers"):
        run()
    message = "INTERNAL: another fault"
    with pytest.raises(error, match="another fault"):
        run()


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))


@pytest.mark.parametrize("model", [nn.Dense(3), Normed()], ids=["plain", "batch norm"])
def test_a_fixmatch_step_follows_the_definition(model):
    recipe = training.FixMatch(steps=10, threshold=0.6, ema_decay=0.9)
    trainer, views = recipe.trainer(model), (X[:4], X[4:44], X[44:])
    state = trainer.init(KEY, X[:2])
    after, info = jax.jit(lambda s: recipe.step(trainer, s, views, Y[:4]))(state)

    logits = np.asarray(
        training.forward.train_logits(model, state.variables, KEY, jnp.asarray(X))[0]
    )
    log_p = special.log_softmax(logits, -1)
    sure = np.exp(log_p[4:44].max(-1)) >= 0.6
    assert 0 < sure.sum() < 40
    assert info.figures["confident"] == pytest.approx(sure.mean())
    guessed = -log_p[44:][np.arange(40), log_p[4:44].argmax(-1)]
    assert info.loss == pytest.approx(
        -log_p[np.arange(4), Y[:4]].mean() + (sure * guessed).mean(), rel=1e-4
    )
    for old, new, average in zip(
        *(
            jax.tree.leaves(v["params"])
            for v in (state.variables, after.variables, after.average)
        ),
        strict=True,
    ):
        np.testing.assert_allclose(average, 0.9 * old + 0.1 * new, atol=1e-6)
    if "batch_stats" in state.variables:
        np.testing.assert_allclose(
            after.average["batch_stats"]["BatchNorm_0"]["mean"],
            X.mean(0) / 2,
            atol=1e-5,
        )


IMAGES = np.random.default_rng(0).integers(256, size=(8, 6, 6), dtype=np.uint8)
SHORT = training.FixMatch(steps=2, batch_size=4, unlabelled_batch_size=4, threshold=0.3)


def taught(x, shared, **options):
    member = members.fixmatch(models.Linear(3), SHORT, **options)
    own = IMAGES[None], np.arange(8)[None] % 3
    return training.train_ensemble(member, KEY, own, x, shared=shared)


def test_fixmatch_scales_plain_views_and_predictions_alike():
    def by_hand(key, images, shared):
        return augment.weak_view(key, images) / shared["top"]

    shared = {"pool": IMAGES, "seed": np.uint32(0), "top": np.float32(255)}
    wanted = taught(IMAGES / np.float32(255), shared, weak=by_hand, strong=by_hand)
    found = taught(
        IMAGES, {"pool": IMAGES, "seed": np.uint32(0)}, strong=augment.weak_view
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-9)
    assert wanted.std() > 1e-6


def test_fixmatch_takes_the_strong_view_as_it_is_and_a_scale():
    seen = []

    def scale(images):
        seen.append(images.dtype)
        return images / 128 - 1

    member = members.fixmatch(models.Linear(3), SHORT, scale=scale)

    def life(own, shared):
        state, _ = member.step(member.init(KEY, own, shared), 0, own, shared)
        return member.output(state, own[0])

    jax.eval_shape(life, (IMAGES, np.arange(8) % 3), {"pool": IMAGES})
    assert seen == [np.uint8] * 5  # The first batch, three views and the prediction.


@pytest.mark.parametrize(
    ("shared", "message"),
    [(None, "pass shared="), ({"pool": 1.0 * IMAGES}, "same type")],
)
def test_fixmatch_needs_a_pool_like_its_rows(shared, message):
    with pytest.raises(ValueError, match=message):
        taught(IMAGES, shared)


def test_fixmatch_stops_after_its_steps():
    recipe = training.FixMatch(steps=2)
    trainer = recipe.trainer(Normed())
    step = jax.jit(lambda s: recipe.step(trainer, s, (X[:4], X, X), Y[:4])[0])
    last = step(step(jax.jit(trainer.init)(KEY, X)))
    assert last.step == 2
    chex.assert_trees_all_equal(step(last), last)


def test_fixmatch_takes_an_optimizer_as_it_is():
    recipe = training.FixMatch(steps=2, optimizer=optax.sgd(0.5))
    trainer = recipe.trainer(models.Linear(3))
    step = jax.jit(lambda s: recipe.step(trainer, s, (X, X, X), Y)[0])
    kernel = step(trainer.init(KEY, X)).variables["params"]["Dense_0"]["kernel"]
    wanted = 0.5 * X.T @ (np.eye(3)[Y] - 1 / 3) / len(X)
    np.testing.assert_allclose(kernel, wanted, atol=1e-5)
    with pytest.raises(ValueError, match="learning_rate would have no effect"):
        training.FixMatch(steps=2, optimizer=optax.sgd(0.5), learning_rate=0.1)


@pytest.mark.parametrize("seed", [{}, {"seed": 3}])
def test_members_draw_the_same_unlabelled_rows_only_from_a_shared_seed(seed):
    # With fixed weights and labelled rows, the loss depends only on the unlabelled rows.
    model = (lambda key, x: jnp.eye(x.shape[1], 3), lambda weights, x: x @ weights)
    recipe = training.FixMatch(steps=1, batch_size=4, threshold=0.0)
    member = members.fixmatch(model, recipe, weak=lambda _, x: x, strong=lambda _, x: x)
    data = (X[:4], Y[:4]), {"pool": jnp.asarray(X)} | seed
    loss = jax.jit(lambda key: member.step(member.init(key, *data), 0, *data)[1])
    assert (loss(KEY) == loss(jax.random.key(1))) == bool(seed)
