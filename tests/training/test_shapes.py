import functools

import jax
import numpy as np
import optax
import pytest

from labeldp_jax import augment, models, training
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.training import members

KEY = jax.random.key(0)
X = np.ones((6, 4), np.float32)
Y = np.eye(3, dtype=np.float32)[np.arange(6) % 3]
MODEL = models.Linear(3)


def trainer(loss=optax.softmax_cross_entropy, **options):
    return training.Trainer(MODEL, optax.sgd(0.1), loss, **options)


def trace_step(trainer, x, targets):
    return jax.eval_shape(lambda: trainer.step(trainer.init(KEY, X), x, targets))


@pytest.mark.parametrize(("x", "y"), [(X, Y[:1]), (X[:1], Y), (X[:0], Y[:0])])
def test_a_step_needs_a_target_for_each_row(x, y):
    with pytest.raises(DataError, match="a target for each"):
        trace_step(trainer(), x, y)


def mean_loss(logits, targets):
    return ((logits - targets) ** 2).mean()


def test_a_loss_may_reduce_and_take_constants_unless_rows_are_mixed():
    weighted = trainer(lambda logits, t: t[1] * (logits - t[0]) ** 2)
    trace_step(weighted, X, (Y, np.ones(3)))
    trace_step(trainer(mean_loss), X, Y)
    mix = functools.partial(augment.mixup, alpha=1.0)
    with pytest.raises(SettingsError, match="one value for each of 6 rows"):
        trace_step(trainer(mean_loss, mix=mix), X, Y)


@pytest.mark.parametrize(
    ("y", "rows", "message"),
    [
        (Y, [0, 6], "from 0 to 5"),
        (Y, [0, -1], "from 0 to 5"),
        (Y, [True] * 6, "flatnonzero"),
        (Y, [], "one or more"),
        (np.tile(Y, (2, 1)), [0, 1], "one length"),
    ],
)
def test_train_refuses_rows_that_are_not_there(y, rows, message):
    with pytest.raises(DataError, match=message):
        training.train(trainer(), training.Recipe(epochs=1), KEY, X, y, rows=rows)


SUPERVISED = members.supervised(trainer(), steps=1, batch_size=2)


@pytest.mark.parametrize(
    ("member", "own", "message"),
    [
        (SUPERVISED, (X[None], np.stack([Y, Y])), "arrays of own"),
        (SUPERVISED, (X[None, :4], Y[None]), "features and labels"),
        (training.Member(lambda *_: 0, lambda _, x: x[:2]), X, "member's output"),
    ],
)
def test_an_ensemble_refuses_axes_that_differ(member, own, message):
    with pytest.raises(DataError, match=message):
        training.train_ensemble(member, KEY, own, X)


@pytest.mark.parametrize("views", [(X[:1], X, X), (X, X[:0], X)])
def test_fixmatch_refuses_views_that_do_not_pair_up(views):
    recipe = training.FixMatch(steps=1)
    with pytest.raises(DataError, match="one length"):
        recipe.step(recipe.trainer(MODEL), None, views, Y.argmax(1))


def test_a_model_must_predict_each_row():
    pair = (lambda key, x: 1.0, lambda scale, x: scale * x.sum(0))
    with pytest.raises(SettingsError, match="logits for each row"):
        training.predict_logits(pair, {"params": {"value": 1.0}}, X)
