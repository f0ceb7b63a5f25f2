"""The built-in networks, as flax linen modules called as `model(x, train)`."""

from labeldp_jax.models.fast_cnn import FastCNN
from labeldp_jax.models.registry import build, describe, restore
from labeldp_jax.models.resnets import ResNet18, WideResNet
from labeldp_jax.models.small import CNN, MLP, Linear

__all__ = ["CNN", "MLP", "FastCNN", "Linear", "ResNet18", "WideResNet"]
