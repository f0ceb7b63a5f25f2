import jax
import numpy as np
import optax
import pytest

import labeldp_jax as ldp
from labeldp_jax import models, training
from labeldp_jax.runtime import devices

CPUS = jax.devices("cpu")
X, Y = (part[:200] for part in ldp.data.read("digits").train)
LOSS = optax.softmax_cross_entropy_with_integer_labels
PIXELS = X.astype(np.float32) / 16

PATE_FM = {
    "teacher_steps": 1,
    "steps": 4,
    "teachers": 2,
    "batch_size": 8,
    "model": "linear",
}
SETTINGS = {
    "a network": {
        "method": "alibi",
        "model": "mlp",
        "epochs": 2,
        "batch_size": 30,
        "mixup": 1,
    },
    "a head": {
        "method": "rr",
        "encoder": "whiten",
        "epochs": 3,
        "validation_fraction": 0,
    },
    "dp-sgd": {"method": "dp-sgd", "delta": 1e-5, "epochs": 1},
    "pd-sgd": {
        "method": "pd-sgd",
        "epsilon": None,
        "sigma": 0.1,
        "gamma": 999,
        "threshold": 1,
        "epochs": 4,
    },
    "pate-fm": {"method": "pate-fm", "encoder": "bytes", **PATE_FM},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_four_devices_train_the_model_that_one_does(name, monkeypatch):
    options, spread = {"epsilon": 4, "noise_seed": 0, **SETTINGS[name]}, []
    constrain = jax.lax.with_sharding_constraint
    monkeypatch.setattr(
        jax.lax,
        "with_sharding_constraint",
        lambda *a: spread.append(a) or constrain(*a),
    )
    with jax.default_device(CPUS[0]):
        alone = ldp.fit(X, Y, classes=10, **options).predict_proba(X)
        assert not spread
        monkeypatch.setattr(devices, "local", lambda: CPUS)
        together = ldp.fit(X, Y, classes=10, **options).predict_proba(X)
    assert spread and np.ptp(alone, axis=0).max() > 2e-3
    np.testing.assert_allclose(together, alone, atol=2e-4)


@pytest.mark.parametrize(
    "model", [models.CNN(10), models.WideResNet(10, 10, 1)], ids=["cnn", "wrn"]
)
@pytest.mark.slow
def test_devices_share_a_batch_without_copying_it_and_share_its_statistics(model):
    trainer, team = training.Trainer(model, optax.sgd(0.1), LOSS), devices.Team(CPUS)
    with jax.default_device(CPUS[0]):
        state, batch = (
            jax.jit(trainer.init)(jax.random.key(0), PIXELS[:2]),
            (PIXELS[:32], Y[:32]),
        )
        alone = jax.jit(trainer.step)(state, *batch)
        inputs = team.copy(state), *team.deal(batch)
        step = team.jit(trainer.step).lower(*inputs).compile()
    assert "all-reduce" in step.as_text() and "f32[32,8,8" not in step.as_text()
    for found, wanted in zip(
        *map(jax.tree.leaves, (step(*inputs), alone)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_bfloat16_reaches_the_model_and_not_the_state():
    model = models.WideResNet(10, 10, 1)
    trainer = training.Trainer(model, optax.sgd(0.1), LOSS, bfloat16=True)
    state = jax.eval_shape(trainer.init, jax.random.key(0), PIXELS[:2])
    traced = jax.jit(trainer.step).trace(state, PIXELS[:8], Y[:8])
    logits = jax.eval_shape(trainer.logits, state, PIXELS[:8])
    convolutions = [
        e for e in traced.jaxpr.eqns if e.primitive.name == "conv_general_dilated"
    ]
    assert {e.outvars[0].aval.dtype.name for e in convolutions} == {"bfloat16"}
    kinds = {leaf.dtype.name for leaf in jax.tree.leaves((traced.out_info, logits))}
    assert kinds == {"float32", "int32", "uint32"}


def test_bfloat16_changes_neither_the_release_nor_the_guarantee(tmp_path):
    options = {"method": "alibi", "model": "linear", "encoder": "standardize"}
    options |= {"epsilon": 8, "noise_seed": 0, "epochs": 10}
    half, full = (
        ldp.fit(
            X, Y, classes=10, bfloat16=on, private_dir=tmp_path / str(on), **options
        )
        for on in (True, False)
    )
    releases = {path.read_bytes() for path in tmp_path.glob("*/release.safetensors")}
    assert len(releases) == 1 and half.guarantee == full.guarantee
    assert 1e-5 < np.abs(half.predict_proba(X) - full.predict_proba(X)).max() < 0.05
    with pytest.raises(ValueError, match="takes no bfloat16"):
        ldp.fit(X, Y, classes=10, method="dp-sgd", epsilon=1, delta=1e-5, bfloat16=True)
