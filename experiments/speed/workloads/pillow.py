"""FixMatch's views in Pillow, an image at a time, as a PyTorch data loader makes them."""

import multiprocessing
import random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from experiments.speed.workloads.work import Work


def _enhance(kind):
    return lambda image, level, _: kind(image).enhance(0.05 + 0.09 * level)


def _affine(matrix):
    return lambda image, level, sign: image.transform(
        image.size, Image.Transform.AFFINE, matrix(0.03 * level * sign, image.width)
    )


_OPERATIONS = (
    lambda image, *_: image,
    lambda image, *_: ImageOps.autocontrast(image),
    lambda image, *_: ImageOps.equalize(image),
    _enhance(ImageEnhance.Brightness),
    _enhance(ImageEnhance.Color),
    _enhance(ImageEnhance.Contrast),
    _enhance(ImageEnhance.Sharpness),
    lambda image, level, _: ImageOps.posterize(image, 4 + 2 * level // 5),
    lambda image, level, _: ImageOps.solarize(image, 256 - 256 * level // 10),
    lambda image, level, sign: image.rotate(3 * level * sign),
    _affine(lambda v, _: (1, v, 0, 0, 1, 0)),
    _affine(lambda v, _: (1, 0, 0, v, 1, 0)),
    _affine(lambda v, side: (1, 0, int(v * side), 0, 1, 0)),
    _affine(lambda v, side: (1, 0, 0, 0, 1, int(v * side))),
)


def _weak(padded: Image.Image) -> Image.Image:
    left, top, side = random.randint(0, 8), random.randint(0, 8), padded.width - 8
    image = padded.crop((left, top, left + side, top + side))
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def _strong(padded: Image.Image) -> Image.Image:
    image = _weak(padded)
    for operation in random.choices(_OPERATIONS, k=2):
        if random.random() < 0.5:
            image = operation(image, random.randint(1, 9), random.choice((-1, 1)))
    half = image.width // 2
    x, y = (max(0, random.randrange(image.width) - half // 2) for _ in "xy")
    ImageDraw.Draw(image).rectangle((x, y, x + half, y + half), (127, 127, 127))
    return image


def _both(batch: np.ndarray) -> list[np.ndarray]:
    padded = np.pad(batch, ((0, 0), (4, 4), (4, 4), (0, 0)), "reflect")
    images = [*map(Image.fromarray, padded)]
    return [np.stack([view(image) for image in images]) for view in (_weak, _strong)]


def prepare(work: Work, form: str):
    """Returns the function to time; `form` is "loop", or "workers" for one a core."""
    batches = np.split(work.images(), work.steps)
    if form == "loop":
        return lambda: [*map(_both, batches)]
    pool = multiprocessing.get_context("fork").Pool()
    return lambda: pool.map(_both, batches, 1)
