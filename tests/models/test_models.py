import json

import flax.linen as nn
import jax
import numpy as np
import pytest

from labeldp_jax import models, training
from labeldp_jax.errors import SettingsError
from labeldp_jax.models import layers

BATCH = jax.ShapeDtypeStruct((2, 32, 32, 3), np.float32)


@pytest.mark.parametrize(
    ("name", "classes", "published"),
    [
        ("wrn-28-4", 10, 5_849_050),
        ("wrn-28-8", 100, 23_401_012),
        ("resnet18", 10, 11_173_962),
    ],
)
def test_parameter_counts(name, classes, published):
    variables, _ = training.abstract_variables(models.build(name, classes), BATCH)
    assert sum(p.size for p in jax.tree.leaves(variables["params"])) == published


@pytest.mark.parametrize(
    "name", ["linear", "mlp", "cnn", "fast-cnn", "resnet18", "wrn-10-1"]
)
def test_models_take_odd_grey_images_and_survive_json(name):
    model = models.build(name, 7)
    _, logits = training.abstract_variables(model, np.zeros((2, 9, 11), np.uint8))
    assert logits.shape == (2, 7)
    assert models.restore(json.loads(json.dumps(models.describe(model)))) == model


@pytest.mark.parametrize(
    "form", [layers.conv_pool_by_patches, layers.conv_pool_by_convolution]
)
def test_fast_forms_agree_with_flax(form):
    def plain(x, kernel):
        y = nn.Conv(4, (3, 3), use_bias=False).apply({"params": {"kernel": kernel}}, x)
        return nn.max_pool(y, (2, 2), (2, 2))

    def value_and_grads(function):
        return jax.jit(
            jax.value_and_grad(lambda *a: (function(*a) ** 3).mean(), (0, 1))
        )(x, kernel)

    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 7, 10, 3)), rng.normal(size=(3, 3, 3, 4))
    x[0] = 1  # A flat image, in which every pool is a tie.
    (found, (_, found_grad)), (expected, (_, expected_grad)) = map(
        value_and_grads, (form, plain)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    np.testing.assert_allclose(found_grad, expected_grad, rtol=1e-3, atol=1e-3)


def test_a_cnn_gives_one_row_what_a_batch_gets_and_avoids_slow_convolutions():
    model, x = models.CNN(3), np.random.default_rng(0).normal(size=(16, 8, 8))
    variables, apply = jax.jit(model.init)(jax.random.key(0), x), jax.jit(model.apply)
    np.testing.assert_allclose(
        apply(variables, x[:1]), apply(variables, x)[:1], atol=1e-5
    )
    if jax.default_backend() == "cpu":
        gradient = jax.grad(lambda v: model.apply(v, x[:1]).sum())
        assert "conv_general_dilated" not in str(jax.make_jaxpr(gradient)(variables))


@pytest.mark.parametrize("name", ["vgg", "wrn", "wrn-27-4", "wrn-28-0"])
def test_unknown_models(name):
    with pytest.raises(SettingsError):
        models.build(name, 10)


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 5), "takes images"), ((2, 3, 8, 8), "first")]
)
def test_a_cnn_says_what_is_wrong_with_its_input(shape, message):
    with pytest.raises(SettingsError, match=message):
        training.abstract_variables(models.CNN(3), np.zeros(shape))
