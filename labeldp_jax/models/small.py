"""Networks that train in minutes on a CPU."""

import flax.linen as nn
import jax

from labeldp_jax.models.layers import ConvPool, Dropout, wants_batch_last, with_channels


class Linear(nn.Module):
    """A linear classifier (softmax regression), whose weights start at zero."""

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        head = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros)
        return head(x.reshape(len(x), -1))


class MLP(nn.Module):
    """A multilayer perceptron: dense layers of the given `widths`, with ReLU and dropout."""

    num_classes: int
    widths: tuple[int, ...] = (256, 128)
    dropout: float = 0.2

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
            x = Dropout(self.dropout)(x, train)
        return nn.Dense(self.num_classes)(x)


class CNN(nn.Module):
    """A small convolutional neural network for images.

    It has a 3x3 convolution and a 2x2 max pool for each of `widths`, then dropout and
    one hidden dense layer.
    """

    num_classes: int
    widths: tuple[int, ...] = (16, 32)
    hidden: int = 64
    dropout: float = 0.3

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = with_channels(x)
        batch_last = wants_batch_last(x)
        x = x.swapaxes(0, 3) if batch_last else x
        for width in self.widths:
            if min(x.shape[1:3]) >= 2:
                x = nn.relu(ConvPool(width, batch_last)(x))
        drop = Dropout(self.dropout)
        if batch_last:  # Transposed last of all, which the dense layer does for free.
            x = drop(x.transpose(1, 2, 0, 3).reshape(-1, x.shape[3]), train).T
        else:
            x = drop(x.reshape(len(x), -1), train)
        return nn.Dense(self.num_classes)(nn.relu(nn.Dense(self.hidden)(x)))
