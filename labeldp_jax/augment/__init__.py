"""Data augmentations of a batch of images, as pure functions that run on the device."""

from labeldp_jax.augment.basic import mixup, random_crop, random_flip
from labeldp_jax.augment.views import cutout, rand_augment, strong_view, weak_view

__all__ = [
    "cutout",
    "mixup",
    "rand_augment",
    "random_crop",
    "random_flip",
    "strong_view",
    "weak_view",
]
