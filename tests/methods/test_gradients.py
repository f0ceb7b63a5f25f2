import json
import shutil

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import optax
import pyarrow as pa
import pytest
from helpers import blobs, chacha_key, hold_releases, published
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax import accounting
from labeldp_jax.accounting import SampledGaussianEvent
from labeldp_jax.mechanisms import PrivacyTest

X, Y = blobs(640)
TEST = blobs(100, seed=1)
# From the PRV accountant of Opacus 1.6.0, at delta 1e-5 and eps_error 0.002.
OPACUS = [
    (1.1, 0.00426667, 14063, 2.3838),
    (0.6, 0.01, 1000, 7.4362),
    (2.0, 0.06666667, 300, 2.6559),
    (8.0, 0.1, 200, 0.648),
]


def epsilon(noise, rate, steps, replaces=False):
    ledger = accounting.Ledger("record", "replace-one" if replaces else "add-remove")
    return (
        ledger.add(
            SampledGaussianEvent(noise, rate, replaces), count=steps, secret_noise=True
        )
        .guarantee(1e-5)
        .epsilon
    )


@pytest.mark.parametrize(("noise", "rate", "steps", "expected"), OPACUS)
def test_epsilon_agrees_with_opacus(noise, rate, steps, expected):
    assert epsilon(noise, rate, steps) == pytest.approx(expected, rel=0.02)


def test_replacing_a_row_doubles_the_sensitivity():
    # Full batches are the plain Gaussian mechanism, which needs 3.7306 at (1, 1e-5).
    assert epsilon(2 * 3.7306 * 3, 0.99999, 9, replaces=True) == pytest.approx(
        1, rel=1e-3
    )
    assert epsilon(2, 0.02, 500, replaces=True) > 1.8 * epsilon(2, 0.02, 500)
    with pytest.raises(ValueError, match="add-remove"):
        accounting.Ledger("label", "replace-one").add(
            SampledGaussianEvent(1, 0.1, False), secret_noise=True
        )


def linear_trainer(optimizer, outputs=1):
    """Its gradient for a row is the row, once for each output."""
    model = nn.Dense(outputs, use_bias=False, kernel_init=nn.initializers.zeros)
    return ldp.training.Trainer(model, optimizer, lambda logits, _: logits.sum(-1))


def weights(state):
    return np.array(state.variables["params"]["kernel"]).ravel()


def test_a_step_clips_samples_and_divides_by_the_expected_size():
    x = 1000 * np.eye(2000, dtype=np.float32)
    x[0] = np.nan
    trainer = linear_trainer(optax.sgd(1.0))
    stepper = ldp.methods.DpSgd(
        trainer, SampledGaussianEvent(0.1, 0.25, False), 2.0, 500, 64
    )
    state, taken, noise = trainer.init(jax.random.key(0), x[:2]), [], []
    for seed in range(20):
        before, state = (
            weights(state),
            stepper.step(chacha_key(seed), state, jnp.asarray(x), jnp.zeros(2000)),
        )
        total = 500 * (before - weights(state))
        taken.append(total.round())
        noise.append(total - total.round())
    taken, noise = np.array(taken), np.ravel(noise)
    assert set(taken.ravel()) == {0, 1} and not taken[:, 0].any()
    assert (
        stats.binomtest(int(taken.sum()), taken.size, 0.25).pvalue > 1e-3
        and taken.sum(1).std() > 10
    )
    assert (
        stats.kstest(noise / 0.1, "norm").pvalue
        > 1e-3
        > stats.kstest(noise / 0.11, "norm").pvalue
    )
    assert stepper._compiled._cache_size() == 1


class Tied(nn.Module):
    """Has dense layers that are called twice, on a sequence, and inside wrappers."""

    @nn.compact
    def __call__(self, x):
        twice = nn.Dense(8)
        x = twice(nn.tanh(twice(nn.Dense(8)(x).mean(1))))
        x = nn.remat(lambda _, x: nn.Dense(4)(x))(self, nn.WeightNorm(nn.Dense(4))(x))
        return nn.Dense(3, name="head")(x)


@pytest.mark.parametrize(
    "model", [ldp.models.CNN(3, (2,), 4, 0.0), Tied()], ids=["cnn", "tied"]
)
def test_the_clipped_sum_is_jax_privacys(model):
    x = (
        np.random.default_rng(0).normal(size=(6, 8, 8))
        * np.geomspace(0.01, 10, 6)[:, None, None]
    )
    x, y, is_padding = x.astype(np.float32), Y[:6], np.arange(6) == 3
    trainer = ldp.training.Trainer(
        model, optax.sgd(1), optax.softmax_cross_entropy_with_integer_labels
    )
    params = jax.jit(trainer.init)(jax.random.key(0), x).variables["params"]
    stepper = ldp.methods.DpSgd(trainer, SampledGaussianEvent(1, 1, False), 2.0, 6)
    found = jax.jit(stepper.clipped_sum)(jax.random.key(0), params, x, y, is_padding)
    theirs = jax_privacy.clipped_grad(
        lambda p, x, y: trainer.loss(model.apply({"params": p}, x), y).sum(),
        l2_clip_norm=2.0,
        normalize_by=2.002,
        batch_argnums=(1, 2),
    )
    chex.assert_trees_all_close(
        found,
        jax.jit(lambda *a: theirs(*a))(params, x[~is_padding], y[~is_padding]),
        atol=1e-5,
    )


def test_an_ensemble_of_dp_sgd_has_fresh_noise_for_each_member_and_step():
    trainer, x = linear_trainer(optax.sgd(1.0)), np.eye(500, dtype=np.float32)
    member = ldp.methods.DpSgd(
        trainer, SampledGaussianEvent(3.0, 1.0, True), 1.0, 1
    ).member(4)
    own = np.zeros((6, 2, 500), np.float32), np.zeros((6, 2))
    noise = ldp.training.train_ensemble(member, chacha_key(0), own, x)[..., 0]
    assert noise.std() == pytest.approx(3 * 4**0.5, rel=0.04)
    assert np.abs(np.corrcoef(noise) - np.eye(6)).max() < 0.15


def fit(out=None, x=X, y=Y, **options):
    usual = {
        "classes": 3,
        "epsilon": 3.0,
        "delta": 1e-5,
        "method": "dp-sgd",
        "epochs": 3,
    }
    return ldp.fit(x, y, out=out, **usual | options)


def test_dp_sgd_learns_states_both_relations_and_resumes_without_drawing(tmp_path):
    result = fit(out := tmp_path / "a", test=TEST, learning_rate=0.1)
    step = result.report["chosen"]["mechanism"]
    assert result.guarantee == ldp.Guarantee("record", "add-remove", 3, 1e-5, True)
    assert 2.99 < epsilon(step["noise_multiplier"], step["rate"], step["steps"]) <= 3
    assert (
        result.report["other_guarantees"][0]["epsilon"] > 4
        and result.report["test_accuracy"] > 0.7
    )
    before = published(out)
    shutil.rmtree(out)
    (tmp_path / "a.private/checkpoint.safetensors").unlink()
    fit(out, test=TEST, learning_rate=0.1)
    assert published(out) == before
    labels = fit(protect="label", encoder="standardize")
    assert labels.guarantee == ldp.Guarantee("label", "replace-one", 3, 1e-5, True)
    assert (
        labels.report["chosen"]["mechanism"]["noise_multiplier"]
        > 1.2 * step["noise_multiplier"]
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "method": "pd-sgd",
            "epsilon": None,
            "delta": None,
            "sigma": 0.1,
            "gamma": 1e3,
        },
    ],
    ids=["dp", "pd"],
)
def test_with_the_weights_fixed_no_published_byte_depends_on_the_records(
    tmp_path, monkeypatch, options
):
    hold_releases(monkeypatch)
    fit(tmp_path / "a", **options)
    fit(tmp_path / "b", 2 * X + 1, 0 * Y, **options)
    assert published(tmp_path / "a") == published(tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"encoder": "standardize"}, "--public"),
        ({"x": pa.table({"a": X[:, 0], "label": Y}), "y": None}, "--public"),
        ({"x": np.zeros((640, 8, 8)), "model": "wrn-10-1"}, "GroupNorm"),
        ({"model": nn.Dense(3, param_dtype=jnp.bfloat16)}, "float32"),
        ({"delta": None}, "needs a delta"),
        ({"noise_multiplier": 0.5}, "past the budget"),
        ({"mixup": 1.0}, "takes no mixup"),
        ({"group": np.arange(640) // 2}, "pure DP or Gaussian"),
        ({"method": "pd-sgd"}, "takes no epsilon"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(options, remedy):
    with pytest.raises(ValueError, match=remedy):
        fit(**options)


def test_the_hybrid_reports_each_guarantee_by_itself():
    options = {
        "method": "pate",
        "epochs": None,
        "epsilon": 30.0,
        "teachers": 8,
        "teacher_epsilon": 6.0,
        "encoder": "whiten",
    }
    result = fit(public=blobs(100, seed=2)[0], test=TEST, noise_seed=0, **options)
    other = result.report["other_guarantees"][0]
    assert (result.guarantee.protects, result.guarantee.epsilon) == ("record", 30)
    assert (other["protects"], other["secret_noise"]) == (
        "record",
        False,
    ) and 5.99 < other["epsilon"] <= 6
    assert result.report["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("r", "gamma", "rate"),
    [(1, 1, 0.625), (2, 1, 0.242), (4, 1, 0.028), (10, 50, 0.5), (12, 50, 0.033)],
)
def test_the_pass_rate_follows_the_closed_form(r, gamma, rate):
    test, seed = PrivacyTest(0.5, gamma, 1), np.full(25, 0.5 * r / 5, np.float32)
    noise = 0.5 * np.random.default_rng(0).normal(size=(100_000, 25))
    passed = int(
        jax.vmap(test.is_plausible, (None, None, 0))(seed, 0 * seed, noise).sum()
    )
    assert test.pass_rate(0.5 * r) == pytest.approx(rate, abs=5e-4)
    exact, wrong = (
        stats.binomtest(passed, 100_000, test.pass_rate(0.5 * r * s)).pvalue
        for s in (1, 1.1)
    )
    assert exact > 1e-3 > wrong


def test_the_gap_is_stable_in_many_dimensions_and_nan_is_implausible():
    seed, noise = (
        np.random.default_rng(0).normal(size=(2, 4_000_000)).astype(np.float32)
    )
    other, test = seed + np.float32(5e-4), PrivacyTest(1.0, np.inf, 1)
    exact = (
        np.square(noise + (seed.astype(float) - other)).sum()
        - np.square(noise.astype(float)).sum()
    ) / 2
    assert test.gap(seed, other, noise) == pytest.approx(exact, abs=1e-3)
    assert not any(
        test.is_plausible(seed, other * bad, noise) for bad in (np.nan, np.inf)
    )


def test_an_outlier_is_rejected_a_rejection_changes_nothing_and_the_test_stops_early():
    x = np.ones((40, 3), np.float32)
    x[7] = 100
    trainer = linear_trainer(optax.adamw(0.1))
    step, state = (
        jax.jit(ldp.methods.PdSgd(trainer, 5).step),
        trainer.init(jax.random.key(0), x[:2]),
    )
    outcomes = set()
    for seed in range(30):
        after, info = step(
            chacha_key(seed), state, PrivacyTest(0.1, 1.0, 3), x, np.zeros(40)
        )
        same = all(map(np.array_equal, jax.tree.leaves(state), jax.tree.leaves(after)))
        outcomes.add((7 in info.rows, bool(info.accepted), same, int(info.checked)))
        state = after
    # Of 7 others, 5 failures put 3 out of reach; a pass may meet the outlier's batch.
    assert outcomes == {
        (True, False, True, 5),
        (False, True, False, 3),
        (False, True, False, 4),
    }


def test_pd_sgd_tunes_itself_and_keeps_its_rejections_private(tmp_path):
    result = fit(
        tmp_path / "a",
        method="pd-sgd",
        epsilon=None,
        delta=None,
        epochs=15,
        learning_rate=0.03,
        rejection=0.3,
        test=TEST,
        noise_seed=0,
    )
    log = json.loads((tmp_path / "a.private/rejections.json").read_text())
    assert result.guarantee.epsilon is None and result.report["seconds"] is None
    assert 0 < log["rejection_rate"] < 0.5 and result.report["test_accuracy"] > 0.9
    assert sum(log["accepted_updates"]) == round((1 - log["rejection_rate"]) * 15 * 640)
    assert "sigma" not in (tmp_path / "a/report.json").read_text()
