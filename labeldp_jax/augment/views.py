"""FixMatch's weak and strong views (Sohn et al., 2020) of a batch of uint8 images."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from labeldp_jax.augment.basic import random_crop, random_flip
from labeldp_jax.augment.operations import OPERATIONS
from labeldp_jax.errors import DataError
from labeldp_jax.runtime import devices

_Draws = tuple[jax.Array, jax.Array, jax.Array]
"""Operations, their levels and their signs."""


def check_images(shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Raises unless a row of this shape and type is a grey or RGB image of bytes."""
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or dtype != jnp.uint8.dtype:
        raise DataError(
            "FixMatch takes grey or RGB images of type uint8, from 0 to 255 and with "
            f"their channels last; a row here is {dtype} of shape {shape}."
        )


def weak_view(
    key: jax.Array, images: jax.Array, *, flip: bool = True, padding: int = 4
) -> jax.Array:
    """Applies FixMatch's weak augmentation: a random left-right flip and a random shift.

    The shift is at most `padding` pixels.
    """
    flip_key, crop_key = jax.random.split(key)
    images = random_flip(flip_key, images) if flip else images
    return random_crop(crop_key, images, padding=padding) if padding else images


def rand_augment(key: jax.Array, images: jax.Array) -> jax.Array:
    """Applies RandAugment to a batch of uint8 images.

    It draws two operations for each image, such as a rotation or a change of contrast,
    and applies each with probability 1/2.
    """
    check_images(images.shape[1:], images.dtype)
    keys = jax.random.split(key, 4)
    shape = (len(images), 2)
    operations = jax.random.randint(keys[0], shape, 0, len(OPERATIONS), jnp.int32)
    # Operation 0 is the identity.
    operations *= jax.random.bernoulli(keys[1], 0.5, shape)
    levels = jax.random.randint(keys[2], shape, 1, 10, jnp.int32)
    signs = jax.random.rademacher(keys[3], shape, jnp.int32)

    def change(row: tuple[jax.Array, _Draws]) -> jax.Array:
        def apply(image: jax.Array, draw: _Draws) -> tuple[jax.Array, None]:
            operation, level, sign = draw
            branches = [*OPERATIONS.values()]
            return jax.lax.switch(operation, branches, image, level, sign), None

        return jax.lax.scan(apply, *row)[0]

    rows = (images.reshape(*images.shape[:3], -1), (operations, levels, signs))
    # Under vmap every image takes every branch, which only an accelerator can afford.
    changed = jax.lax.map(change, rows) if devices.on_cpu() else jax.vmap(change)(rows)
    return changed.reshape(images.shape)


def cutout(key: jax.Array, images: jax.Array) -> jax.Array:
    """Applies Cutout (DeVries and Taylor, 2017), which fills a random box in each image with grey.

    The box spans about half of each side. Pixels run from 0 to 255, so grey is 127.
    """
    spans = []
    for side, side_key in zip(images.shape[1:3], jax.random.split(key), strict=True):
        centre = jax.random.uniform(side_key, (len(images), 1), maxval=side)
        offsets = jnp.arange(side) - jnp.floor(jnp.maximum(0, centre - side // 2 / 2))
        spans.append((offsets >= 0) & (offsets <= side // 2))
    box = spans[0][:, :, None] & spans[1][:, None, :]
    return jnp.where(box if images.ndim == 3 else box[..., None], 127, images)


def strong_view(
    key: jax.Array, images: jax.Array, *, flip: bool = True, padding: int = 4
) -> jax.Array:
    """Applies FixMatch's strong augmentation: `weak_view`, `rand_augment`, then `cutout`."""
    keys = jax.random.split(key, 3)
    images = weak_view(keys[0], images, flip=flip, padding=padding)
    return cutout(keys[2], rand_augment(keys[1], images))
