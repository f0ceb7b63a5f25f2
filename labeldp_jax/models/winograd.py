"""Winograd's 3x3 convolution, in a quarter of the multiplications (Lavin and Gray, 2016).

Each 6x6 tile of the input, and the kernel, are mapped to a space in which convolving
is one matrix product for each of 36 cells. The result maps back to a 4x4 tile.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.models.linear_map import Arrays, linear_map

_Carry = TypeVar("_Carry")

# Interpolation at 0, 1, -1, 2, -2 and infinity.
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
_POWERS = np.array([0, 1, -1, 2, -2])[:, None] ** np.arange(4)
_SCALES = np.array([4, -6, -6, 24, 24])[:, None]
_KERNEL = np.vstack([_POWERS[:, :3] / _SCALES, [0, 0, 1]])
_OUTPUT = np.vstack([_POWERS, [0, 0, 0, 1]]).T
_KERNEL, _OUTPUT = (np.kron(m, m).astype(np.float32) for m in (_KERNEL, _OUTPUT))

_TILES_PER_GROUP = 256  # So that a group's values stay in the processor's cache.


def _along(x: jax.Array, axis: int) -> jax.Array:
    """Maps each run of six cells, four apart, and puts the six results first."""
    last = x.shape[axis] - 5
    terms: Any = (
        _INPUT[:, r].reshape(6, *[1] * x.ndim)
        * jax.lax.slice_in_dim(x, r, r + last, 4, axis)
        for r in range(6)
    )
    return sum(terms, next(terms))


def _tiles(x: jax.Array) -> jax.Array:
    """Returns the transformed input tiles, [36, tiles, channels]."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return _along(_along(padded, 2), 2).reshape(36, -1, x.shape[-1])


def _cells(kernel: jax.Array) -> jax.Array:
    """Returns the transformed kernel, [36, channels, features]."""
    return (_KERNEL @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])


def _convolved(x: jax.Array, cells: jax.Array) -> jax.Array:
    count, height, width, _ = x.shape
    y = _OUTPUT @ (_tiles(x) @ cells).reshape(36, -1)
    y = y.reshape(4, 4, count, height // 4, width // 4, -1)
    return y.transpose(2, 3, 0, 4, 1, 5).reshape(count, height, width, -1)


def _by_groups(
    function: Callable[..., tuple[_Carry, jax.Array]],
    carried: _Carry,
    *images: jax.Array,
) -> tuple[_Carry, jax.Array]:
    """Scans over groups of images, two at a time so that two cores have work."""
    count, height, width, _ = images[0].shape
    max_size = max(1, 16 * _TILES_PER_GROUP // (height * width))
    size = max(n for n in range(1, max_size + 1) if count % n == 0)
    groups = [x.reshape(-1, size, *x.shape[1:]) for x in images]
    carried, y = jax.lax.scan(lambda c, g: function(c, *g), carried, groups, unroll=2)
    return carried, y.reshape(count, *y.shape[2:])


@jax.custom_jvp
def _whole_tiles(x: jax.Array, kernel: jax.Array) -> jax.Array:
    cells = _cells(kernel)
    return _by_groups(lambda _, x: (None, _convolved(x, cells)), None, x)[1]


def _forward(inputs: Arrays, tangents: Arrays) -> Arrays:
    """Applies the product rule, by XLA's convolution: reverse mode traces that fastest."""
    plain = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return [plain(tangents[0], inputs[1]) + plain(inputs[0], tangents[1])]


def _backward(inputs: Arrays, slopes: Arrays) -> Arrays:
    x, kernel = inputs
    turned = _cells(kernel[::-1, ::-1].swapaxes(2, 3))

    def add(
        total: jax.Array, x: jax.Array, slope: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        count, height, width, features = slope.shape
        tiles = slope.reshape(count, height // 4, 4, width // 4, 4, features)
        tiles = _OUTPUT.T @ tiles.transpose(2, 4, 0, 1, 3, 5).reshape(16, -1)
        total += jnp.einsum("cti,cto->cio", _tiles(x), tiles.reshape(36, -1, features))
        return total, _convolved(slope, turned)

    total, back = _by_groups(add, jnp.zeros_like(_cells(kernel)), x, *slopes)
    return back, (_KERNEL.T @ total.reshape(36, -1)).reshape(kernel.shape)


@_whole_tiles.defjvp
def _whole_tiles_jvp(inputs: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    (moved,) = linear_map(_forward, _backward, inputs, tangents)
    return _whole_tiles(*inputs), moved


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves [batch, height, width, channels] at stride 1, keeping its size."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
    return _whole_tiles(padded, kernel)[:, :height, :width]
