import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from labeldp_jax import models
from labeldp_jax.models import layers, pooled, winograd


def plain(x, kernel, stride=1):
    padding = [(len(kernel) // 2,) * 2] * 2
    names = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=names
    )


def plain_pool(x, kernel):
    window = (1, 2, 2, 1)
    return jax.lax.reduce_window(
        plain(x, kernel), -np.inf, jax.lax.max, window, window, "VALID"
    )


def batch_last(x, kernel):
    return pooled.conv_pool(x.swapaxes(0, 3), kernel).swapaxes(0, 3)


@pytest.mark.parametrize(
    ("form", "reference", "shape"),
    [
        (winograd.convolve, plain, (6, 33, 30, 5)),
        (
            lambda *a: layers.conv_by_patches(*a, 2),
            lambda *a: plain(*a, 2),
            (2, 7, 8, 3),
        ),
        (batch_last, plain_pool, (3, 7, 6, 2)),
        (batch_last, plain_pool, (3, 6, 9, 5)),
    ],
    ids=["winograd", "strided", "thin pooled", "thick pooled"],
)
def test_a_fast_form_has_the_values_and_gradients_of_a_convolution(
    form, reference, shape
):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.standard_normal(s, np.float32) for s in (shape, (3, 3, shape[3], 4))
    )
    slope = rng.standard_normal(jax.eval_shape(reference, x, kernel).shape, np.float32)

    def results(function):
        def both(*inputs):
            y, back = jax.vjp(function, *inputs)
            return y, *back(slope)

        with jax.default_matmul_precision("highest"):
            return jax.jit(both)(x, kernel)

    for found, wanted in zip(results(form), results(reference), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-4 * wanted.std())


def test_the_cnn_gives_a_row_the_same_logits_in_a_small_batch_as_in_a_large_one():
    x, model = np.random.default_rng(0).random((16, 9, 8), np.float32), models.CNN(3)
    variables, apply = (
        jax.jit(model.init)(jax.random.key(0), x[:2]),
        jax.jit(model.apply),
    )
    np.testing.assert_allclose(
        apply(variables, x)[:2], apply(variables, x[:2]), atol=1e-3
    )


def test_dropout_keeps_the_mean_and_drops_values_independently():
    keys, ones = {"dropout": jax.random.key(0)}, jnp.ones((7, 20_000))
    kept = np.asarray(layers.Dropout(0.25).apply({}, ones, True, rngs=keys))
    assert np.unique(kept) == pytest.approx([0, 4 / 3])

    def p_value(rate):
        counts = np.bincount((kept > 0).sum(0), minlength=8)
        law = stats.binom.pmf(range(8), 7, 1 - rate)
        return stats.chisquare(counts, 20_000 * law / law.sum()).pvalue

    assert p_value(0.25) > 1e-3 and p_value(0.26) < 1e-6
