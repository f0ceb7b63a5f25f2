"""Layers whose fastest form depends on the backend."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.errors import SettingsError
from labeldp_jax.models import pooled, winograd
from labeldp_jax.runtime import devices

_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))


def with_channels(images: jax.Array) -> jax.Array:
    """Returns [batch, height, width, channels], adding the last axis to grey images."""
    if images.ndim not in (3, 4):
        raise SettingsError(
            f"This model takes images, but a row has the shape {images.shape[1:]}. "
            "Use the model linear or mlp."
        )
    if images.ndim == 4 and images.shape[1] <= 3 < images.shape[3]:
        raise SettingsError(
            f"Images of shape {images.shape[1:]} seem to have their channels first. "
            "Move them last, with numpy.moveaxis(x, 1, -1)."
        )
    return images if images.ndim == 4 else images[..., None]


def conv_by_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Returns a convolution, padded by half its kernel, as one matrix product."""
    size = len(kernel)
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), *[(size // 2, size // 2)] * 2, (0, 0)))
    shifted = [
        jax.lax.slice(
            x,
            (0, i, j, 0),
            (len(x), i + height, j + width, x.shape[3]),
            (1, stride, stride, 1),
        )
        for i in range(size)
        for j in range(size)
    ]
    patches = jnp.concatenate(shifted, -1)
    y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(*patches.shape[:3], -1)


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], *rest: Any, **options: Any
) -> jax.Array:
    """Takes the place of `lax.conv_general_dilated` in a square, half-padded `nn.Conv`.

    On the CPU, XLA's gradient of a convolution is up to 20 times slower than these forms.
    """
    if not devices.on_cpu() or x.dtype != jnp.float32:
        return jax.lax.conv_general_dilated(x, kernel, strides, *rest, **options)
    if (
        len(kernel) == 3
        and strides[0] == 1
        and min(x.shape[1:3]) >= 4
        and x.shape[3] >= 16
    ):
        return devices.on_own_rows(winograd.convolve, x, kernel, axis=0)
    return conv_by_patches(x, kernel, strides[0])


def _larger(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the maximum, with a gradient of one selection; `jnp.maximum` shares ties."""
    return jnp.where(a >= b, a, b)


def max_pool(x: jax.Array) -> jax.Array:
    """Returns the 2x2 max pool of [batch, height, width, channels]."""
    batch, height, width, _ = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    # On the CPU the gradient of `nn.max_pool` is several times slower than this.
    return x.reshape(batch, height // 2, 2, width // 2, 2, -1).max((2, 4))


def conv_pool_by_convolution(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns the 2x2 max pool of a 3x3 convolution."""
    y = jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return max_pool(y)


def conv_pool_by_patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns the 2x2 max pool of a 3x3 convolution, as four products on 4x4 patches."""
    batch, height, width, channels = x.shape
    rows, columns = height // 2, width // 2
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifted = [
        x[:, i : i + 2 * rows - 1 : 2, j : j + 2 * columns - 1 : 2]
        for i in range(4)
        for j in range(4)
    ]
    patches = jnp.concatenate(shifted, -1).reshape(-1, 16 * channels)
    a, b, c, d = (
        patches
        @ jnp.pad(kernel, ((i, 1 - i), (j, 1 - j), (0, 0), (0, 0))).reshape(
            16 * channels, -1
        )
        for i, j in _CORNERS
    )
    return _larger(_larger(a, b), _larger(c, d)).reshape(batch, rows, columns, -1)


def wants_batch_last(images: jax.Array) -> bool:
    """Tells whether `ConvPool` is faster on [channels, height, width, batch]."""
    is_plain = images.dtype != jnp.bfloat16
    return devices.on_cpu() and is_plain and len(images) >= 16


class ConvPool(nn.Module):
    """A 3x3 convolution and a 2x2 max pool."""

    features: int
    batch_last: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels = x.shape[0 if self.batch_last else -1]
        shape = (3, 3, channels, self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x = x.astype(kernel.dtype)
        if self.batch_last:
            y = devices.on_own_rows(pooled.conv_pool, x, kernel, axis=3)
            return y + bias[:, None, None, None]
        if not devices.on_cpu():
            return conv_pool_by_convolution(x, kernel) + bias
        # The gradient of XLA's CPU convolution is ten times slower, in DP-SGD above all.
        if channels <= 3:
            return conv_pool_by_patches(x, kernel) + bias
        return max_pool(conv_by_patches(x, kernel, 1)) + bias


class Dropout(nn.Module):
    """Dropout of a matrix, from one random byte a value, where flax's draws four."""

    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if not train or not (dropped := min(round(256 * self.rate), 255)):
            return x
        shape = (-(-len(x) // 4), x.shape[1])
        words = jax.random.bits(self.make_rng("dropout"), shape, jnp.uint32)
        draws = words >> np.arange(0, 32, 8, dtype=np.uint32)[:, None, None] & 255
        is_kept = draws.reshape(-1, x.shape[1])[: len(x)] >= dropped
        return jnp.where(is_kept, x * (256 / (256 - dropped)), 0)
