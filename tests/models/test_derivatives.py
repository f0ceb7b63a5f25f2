"""Forward mode and second derivatives through the fast layers, against XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from labeldp_jax import models
from labeldp_jax.models import layers, pooled, small, winograd
from labeldp_jax.runtime import devices


def plain(x, kernel):
    names = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=names
    )


def batch_last(x, kernel):
    return pooled.conv_pool(x.swapaxes(0, 3), kernel).swapaxes(0, 3)


def like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: jnp.float32(rng.standard_normal(a.shape)), tree)


def derivatives(function, point):
    """Returns a JVP, and a Hessian-vector product by both routes."""
    direction = like(point, 1)
    gradient = jax.grad(lambda point: jnp.sin(function(point) / 8).sum())

    def slope(point):
        return ravel_pytree(gradient(point))[0] @ ravel_pytree(direction)[0]

    return (
        jax.jvp(function, (point,), (direction,))[1],
        jax.jvp(gradient, (point,), (direction,))[1],
        jax.grad(slope)(point),
    )


def assert_alike(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        a, b = ravel_pytree(a)[0], ravel_pytree(b)[0]
        np.testing.assert_allclose(a, b, atol=1e-3 * b.std())


FORMS = pytest.mark.parametrize(
    ("form", "reference"),
    [(winograd.convolve, plain), (batch_last, layers.conv_pool_by_convolution)],
    ids=["winograd", "pooled"],
)


@FORMS
def test_a_fast_form_has_every_derivative_of_a_convolution(form, reference):
    point = like((np.empty((2, 5, 4, 4)), np.empty((3, 3, 4, 2))), 0)

    def results(layer):
        return jax.jit(lambda p: derivatives(lambda p: layer(*p), p))(point)

    assert_alike(results(form), results(reference))


@FORMS
def test_derivatives_pass_through_vmap_and_through_each_other(form, reference):
    x, kernel = like((np.empty((1, 3, 4, 4, 1)), np.empty((3, 3, 1, 2))), 0)

    def results(layer):
        def loss(x, kernel):
            return jnp.sin(jax.vmap(layer, (1, None))(x, kernel)).sum()

        def slope(kernel):
            return jax.jvp(loss, (x, kernel), (x, kernel))[1]

        return jax.jit(
            lambda: (*jax.grad(loss, (0, 1))(x, kernel), jax.grad(slope)(kernel))
        )()

    assert_alike(results(form), results(reference))


def test_the_cnn_has_the_derivatives_of_its_plain_form_in_a_large_batch(monkeypatch):
    model = models.CNN(3, widths=(2, 2), hidden=4)
    x = like(np.empty((16, 4, 4)), 2)
    variables = like(jax.eval_shape(model.init, jax.random.key(0), x), 0)

    def results(team):
        return team.jit(lambda v: derivatives(lambda v: model.apply(v, x), v))(
            variables
        )

    found = results(devices.Team(jax.devices("cpu")[:2]))
    monkeypatch.setattr(small, "wants_batch_last", lambda _: False)
    assert_alike(found, results(devices.ALONE))


@pytest.mark.parametrize("name", ["resnet18", "wrn-10-1"])
def test_forward_mode_traces_through_the_residual_networks(name):
    model = models.build(name, 3)
    x = jnp.ones((16, 4, 4, 3))
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    moved = jax.eval_shape(
        lambda v: jax.jvp(lambda v: model.apply(v, x), (v,), (v,))[1], variables
    )
    assert moved.shape == (16, 3)
