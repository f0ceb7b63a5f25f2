"""A wavelet scattering of images (Bruna and Mallat, 2013), which is fitted to nothing.

Each image is normalised by its own statistics, as in Tramer and Boneh (2021), so the
encoder is safe where the features are private.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_SIDE, _ANGLES = 32, 8


@functools.cache
def _wavelets(scale: int) -> np.ndarray:
    """Returns the spectra of Morlet wavelets, [angles, side, side], each of mean zero."""
    width, frequency = 0.8 * 2**scale, 0.75 * np.pi / 2**scale
    y, x = np.meshgrid(*[np.fft.fftfreq(_SIDE, 1 / _SIDE)] * 2, indexing="ij")
    angles = (np.pi * np.arange(_ANGLES) / _ANGLES)[:, None, None]
    along = x * np.cos(angles) + y * np.sin(angles)
    across = y * np.cos(angles) - x * np.sin(angles)
    envelope = np.exp(-(along**2 + across**2 / 4) / (2 * width**2))
    envelope /= envelope.sum((1, 2), keepdims=True)
    wave = envelope * np.exp(1j * frequency * along)
    centred = wave - envelope * wave.sum((1, 2), keepdims=True)
    return np.fft.fft2(centred).real.astype(np.float32)


def _pooled(maps: jax.Array, cells: int) -> jax.Array:
    """Averages [images, channels, ..., side, side] under Gaussians, `cells` a side."""
    places = np.arange(0, _SIDE, _SIDE // maps.shape[-1])
    centres = 1.5 + (np.arange(cells)[:, None] + 0.5) * 28 / cells
    weights = np.exp(-np.square((places - centres) * cells / 14) / 2)
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    pooled = maps.reshape(-1, len(places) ** 2) @ np.kron(weights, weights).T
    return pooled.reshape(*maps.shape[:2], -1, cells**2)


def _coarse(spectra: jax.Array) -> jax.Array:
    """Returns the modulus under each wide wavelet, at every second pixel."""
    half, filtered = _SIDE // 2, spectra[..., None, :, :] * _wavelets(1)
    rows = filtered[..., :half, :] + filtered[..., half:, :]
    return jnp.abs(jnp.fft.ifft2(rows[..., :half] + rows[..., half:])) / 4


def apply(_: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """Encodes a batch as 81 maps a channel, of 7x7 for grey images and 5x5 for others."""
    x = x.astype(jnp.float32).reshape(*x.shape[:3], -1)
    x = x / (jnp.abs(x).max((1, 2, 3), keepdims=True) + 1e-30)
    x = jax.image.resize(x, (len(x), 28, 28, x.shape[3]), "linear")
    x = jnp.pad(jnp.moveaxis(x, -1, 1), ((0, 0), (0, 0), (2, 2), (2, 2)), "edge")
    spectra = jnp.fft.fft2(x)
    fine = jnp.abs(jnp.fft.ifft2(spectra[:, :, None] * _wavelets(0)))
    layers = (x, fine, _coarse(spectra), _coarse(jnp.fft.fft2(fine)))
    maps = jnp.concatenate([_pooled(m, 7 if x.shape[1] == 1 else 5) for m in layers], 2)
    groups = maps.reshape(len(x), 27 * x.shape[1], -1)
    return jax.nn.standardize(groups, epsilon=1e-5).reshape(len(x), -1)
