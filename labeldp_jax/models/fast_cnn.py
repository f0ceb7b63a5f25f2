"""A network that learns small images from scratch in a few epochs (Jordan, 2024)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft

from labeldp_jax.errors import SettingsError
from labeldp_jax.models import layers

_USUAL_SIDE = 32
_STATISTICS_DECAY = 0.6
_VARIANCE_FLOOR = 5e-4


def _shrunk(images: jax.Array) -> jax.Array:
    """Averages blocks of pixels, so that the shorter side has fewer than 64."""
    factor = min(images.shape[1:3]) // _USUAL_SIDE
    if factor < 2:
        return images
    return nn.avg_pool(images, (factor, factor), (factor, factor))


def _with_shifts(images: jax.Array) -> jax.Array:
    """Appends the images as they look when moved by a pixel, each way along the diagonal."""
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    return jnp.concatenate([images, padded[:, :-2, :-2], padded[:, 2:, 2:]])


def _frequencies(images: jax.Array) -> jax.Array:
    """Returns the cosine transform of the 2x2 patch at each pixel, over space and colour.

    For photographs that is close to the eigenbasis of the patches' covariance.
    """
    _, height, width, channels = images.shape
    padded = jnp.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0)), "edge")
    corners = [padded[:, i : i + height, j : j + width] for i in (0, 1) for j in (0, 1)]
    spatial, colour = (fft.dct(np.eye(n), norm="ortho") for n in (2, channels))
    basis = np.kron(np.kron(spatial, spatial), colour)
    return jnp.concatenate(corners, -1) @ basis.astype(images.dtype)


def _identity_first(
    key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype = jnp.float32
) -> jax.Array:
    """Initialises random filters, of which the first pass their channel on unchanged."""
    kernel = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(
        key, shape, dtype
    )
    kept = np.arange(min(shape[2:]))
    return kernel.at[..., kept].set(0).at[1, 1, kept, kept].set(1)


class FastCNN(nn.Module):
    """The convolutional network of the CIFAR-10 speed records (Jordan, 2024).

    Fixed filters and a batch norm whiten 2x2 patches. A block of two convolutions follows
    for each of `widths`, and then a global maximum and a linear layer. Train it with
    `Recipe(optimizer="muon")`. Images with 64 pixels a side or more are first shrunk by
    a whole factor, to between 32 and 63.

    Attributes:
      mirror: Whether a prediction averages the logits of the image and its mirror image.
      shift: Whether it also averages over two shifts by a pixel, which triples its time.
    """

    num_classes: int
    widths: tuple[int, ...] = (32, 96, 128)
    mirror: bool = False
    shift: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = layers.with_channels(x)
        x = _shrunk(x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32))
        if min(x.shape[1:3]) < (least := 2 ** len(self.widths)):
            raise SettingsError(
                f"fast-cnn needs images of {least} pixels a side or more. Use cnn."
            )
        rows = len(x)
        if self.shift and not train:
            x = _with_shifts(x)
        if self.mirror and not train:
            x = jnp.concatenate([x, x[:, :, ::-1]])

        norm = functools.partial(
            nn.BatchNorm, not train, momentum=_STATISTICS_DECAY, use_scale=False
        )

        def conv(x: jax.Array, width: int) -> jax.Array:
            return nn.Conv(
                width,
                (3, 3),
                padding=1,
                use_bias=False,
                kernel_init=_identity_first,
                conv_general_dilated=layers.convolve,
            )(x)

        white = norm(use_bias=False, epsilon=_VARIANCE_FLOOR)(_frequencies(x))
        x = nn.gelu(jnp.concatenate([white, -white], -1))
        for width in self.widths:
            x = nn.gelu(norm()(layers.max_pool(conv(x, width))))
            x = nn.gelu(norm()(conv(x, width)))
        head = nn.Dense(
            self.num_classes, use_bias=False, kernel_init=nn.initializers.normal(1.0)
        )
        logits = head(x.max((1, 2))) / self.widths[-1]
        return logits.reshape(-1, rows, self.num_classes).mean(0)
