import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from labeldp_jax import augment
from labeldp_jax.augment.operations import OPERATIONS


def pillow(name, image, level, sign):
    def affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    if name in ("brightness", "color", "contrast", "sharpness"):
        return getattr(ImageEnhance, name.title())(image).enhance(0.05 + 0.09 * level)
    across, down = (sign * int(0.03 * level * side + 1e-9) for side in image.size)
    return {
        "identity": lambda: image,
        "autocontrast": lambda: ImageOps.autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
        "posterize": lambda: ImageOps.posterize(image, 4 + int(0.4 * level)),
        "solarize": lambda: ImageOps.solarize(image, 256 - int(25.6 * level)),
        "rotate": lambda: image.rotate(3 * level * sign),
        "shear_x": lambda: affine(1, 0.03 * level * sign, 0, 0, 1, 0),
        "shear_y": lambda: affine(1, 0, 0, 0.03 * level * sign, 1, 0),
        "translate_x": lambda: affine(1, 0, across, 0, 1, 0),
        "translate_y": lambda: affine(1, 0, 0, 0, 1, down),
    }[name]()


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 22, 1)], ids=["colour", "grey"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_matches_pillow(name, shape):
    rng, operation = np.random.default_rng(0), jax.jit(OPERATIONS[name])
    for level in range(1, 10):
        sign = (-1) ** level
        image = (20 + 220 * rng.random(shape) ** 2).astype(np.uint8)
        image[:] = image[0, 0] if level == 4 else image  # A blank image.
        expected = np.reshape(
            pillow(name, Image.fromarray(image.squeeze()), level, sign), shape
        )
        gaps = np.abs(np.asarray(operation(image, level, sign), int) - expected)
        # Pillow truncates floats where we have integers, and places pixels in fixed point.
        if name in ("rotate", "shear_x", "shear_y"):
            assert np.mean(gaps > 0) < 0.01
        else:
            assert gaps.max() <= 1 and np.mean(gaps) < 0.07


def test_cutout_is_one_grey_box_of_17_pixels_unless_the_edge_cuts_it():
    boxes = (
        np.asarray(
            augment.cutout(jax.random.key(0), np.zeros((4000, 32, 32), np.uint8))
        )
        == 127
    )
    starts, heights = boxes.any(2).argmax(1), boxes.any(2).sum(1)
    np.testing.assert_array_equal(heights, np.minimum(17, 32 - starts))
    np.testing.assert_array_equal(boxes.sum((1, 2)), heights * boxes.any(1).sum(1))
    assert (
        np.mean(starts == 0) == pytest.approx(9 / 32, abs=0.02) and starts.max() == 23
    )


def test_each_image_draws_its_own_operations_in_either_form(monkeypatch):
    image = np.random.default_rng(0).integers(30, 200, (34, 34, 1), np.uint8)
    images = np.tile(image, (500, 1, 1, 1))
    changed = np.asarray(jax.jit(augment.rand_augment)(jax.random.key(0), images))
    # A draw changes nothing if it is skipped, is the identity, or is "color".
    assert np.mean((changed == image).all((1, 2, 3))) == pytest.approx(
        (16 / 28) ** 2, abs=0.05
    )
    monkeypatch.setattr("labeldp_jax.runtime.devices.platform", lambda: "gpu")
    vmapped = jax.jit(lambda *a: augment.rand_augment(*a))(jax.random.key(0), images)
    assert np.mean(vmapped != changed) < 1e-3
