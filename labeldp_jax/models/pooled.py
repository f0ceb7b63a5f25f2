"""A 3x3 convolution and a 2x2 max pool together, on [channels, height, width, batch].

A pooled cell depends on a 4x4 patch. With the batch last, each of its 16 places is a wide
matrix, and XLA's CPU backend runs their small, independent products side by side.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.models.linear_map import Arrays, linear_map

# Winograd's F(2x2, 3x3): 16 products in place of 36 (Lavin and Gray, 2016).
_INPUT, _KERNEL, _OUTPUT = (
    np.kron(np.array(matrix), np.array(matrix)).astype(np.float32)
    for matrix in (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    )
)
_THIN = 3  # Up to so many channels, 16 products would each be too small.


def _sliced(x: jax.Array) -> list[jax.Array]:
    """Returns what each patch has in each of its 16 places. Both sides are even."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return [
        x[:, i : i + height - 1 : 2, j : j + width - 1 : 2]
        for i in range(4)
        for j in range(4)
    ]


def _overlap(parts: Sequence[jax.Array], axis: int) -> list[jax.Array]:
    """Adds up four places along `axis`, into the even cells and the odd ones."""

    def shifted(part: jax.Array, by: int) -> jax.Array:
        widths = [(by, -by, 0) if a == axis else (0, 0, 0) for a in range(part.ndim)]
        return jax.lax.pad(part, part.dtype.type(0), widths)

    return [parts[1] + shifted(parts[3], 1), parts[2] + shifted(parts[0], -1)]


def _places_backward(_: Arrays, slopes: Arrays) -> Arrays:
    channels, rows, columns, batch = slopes[0].shape
    halves = zip(*(_overlap(slopes[j::4], 1) for j in range(4)), strict=True)
    cells = jnp.stack([jnp.stack(_overlap(half, 2), 3) for half in halves], 2)
    return (cells.reshape(channels, 2 * rows, 2 * columns, batch),)


_places = jax.custom_jvp(_sliced)


@_places.defjvp
def _places_jvp(
    primals: Arrays, tangents: Arrays
) -> tuple[list[jax.Array], list[jax.Array]]:
    moved = linear_map(lambda _, x: _sliced(*x), _places_backward, (), tangents)
    return _places(*primals), list(moved)


@jax.custom_jvp
def _largest(*corners: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, corners)


@_largest.defjvp
def _largest_jvp(corners: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    top = _largest(*corners)
    square = jnp.float32(9)
    for index in (2, 1, 0):
        square = jnp.where(corners[index] == top, index**2, square)
    # XLA will not repeat a square root, so it stores the winner and not its 16 inputs.
    winner = jnp.sqrt(square)
    parts = (jnp.where(jnp.abs(winner - i) < 0.5, t, 0) for i, t in enumerate(tangents))
    return top, functools.reduce(jnp.add, parts)


def _signed_sums(signs: np.ndarray, parts: Sequence[jax.Array]) -> list[jax.Array]:
    return [
        functools.reduce(
            jnp.add, (p if s > 0 else -p for s, p in zip(row, parts, strict=True) if s)
        )
        for row in signs
    ]


def conv_pool(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns [features, height // 2, width // 2, batch], for a kernel in flax's layout."""
    channels, height, width, batch = x.shape
    places = _places(jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0))))
    if channels <= _THIN:
        patches = jnp.concatenate(places).reshape(16 * channels, -1)
        moved = (
            jnp.pad(
                jnp.moveaxis(kernel, 3, 0), ((0, 0), (i, 1 - i), (j, 1 - j), (0, 0))
            )
            for i in range(2)
            for j in range(2)
        )
        corners = [k.reshape(len(k), -1) @ patches for k in moved]
    else:
        cells = _KERNEL @ kernel.swapaxes(2, 3).reshape(9, -1)
        pairs = zip(jnp.unstack(cells), _signed_sums(_INPUT, places), strict=True)
        products = [k.reshape(-1, channels) @ v.reshape(channels, -1) for k, v in pairs]
        corners = _signed_sums(_OUTPUT, products)
    pooled = _largest(*corners).reshape(-1, *places[0].shape[1:3], batch)
    return pooled[:, : height // 2, : width // 2]
