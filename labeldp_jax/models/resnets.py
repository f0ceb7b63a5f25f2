"""Residual networks for small images."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax

from labeldp_jax.errors import SettingsError
from labeldp_jax.models.layers import convolve, with_channels

_INIT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def _conv(x: jax.Array, width: int, size: int, stride: int = 1) -> jax.Array:
    return nn.Conv(
        width,
        (size, size),
        stride,
        size // 2,
        use_bias=False,
        kernel_init=_INIT,
        conv_general_dilated=convolve,
    )(x)


def _norm(train: bool) -> Callable[[], nn.BatchNorm]:
    return functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)


class ResNet18(nn.Module):
    """The residual network ResNet-18 (He et al., 2016), with the 3x3 stem usual on CIFAR."""

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        norm = _norm(train)
        x = nn.relu(norm()(_conv(with_channels(x), 64, 3)))
        for stage, width in enumerate((64, 128, 256, 512)):
            for stride in (2 if stage else 1, 1):
                y = nn.relu(norm()(_conv(x, width, 3, stride)))
                y = norm()(_conv(y, width, 3))
                if y.shape != x.shape:
                    x = norm()(_conv(x, width, 1, stride))
                x = nn.relu(x + y)
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


class WideResNet(nn.Module):
    """A pre-activation wide residual network (Zagoruyko and Komodakis, 2016).

    Its activation is a leaky ReLU of slope 0.1.
    """

    num_classes: int
    depth: int = 28
    width: int = 4

    def __post_init__(self) -> None:
        if self.depth < 10 or self.depth % 6 != 4 or self.width < 1:
            raise SettingsError(
                f"wrn-{self.depth}-{self.width} does not exist: the depth is 10, 16, "
                "22, 28, ... and the width is at least 1."
            )
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def activate(x: jax.Array) -> jax.Array:
            return nn.leaky_relu(_norm(train)()(x), 0.1)

        x = _conv(with_channels(x), 16, 3)
        for stage in range(3):
            width = 16 * self.width * 2**stage
            for block in range((self.depth - 4) // 6):
                stride = 2 if stage and not block else 1
                active = activate(x)
                y = _conv(activate(_conv(active, width, 3, stride)), width, 3)
                x = y + (x if y.shape == x.shape else _conv(active, width, 1, stride))
        head = nn.Dense(self.num_classes, kernel_init=nn.initializers.glorot_normal())
        return head(activate(x).mean((1, 2)))
