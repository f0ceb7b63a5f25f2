"""Vision transformers: ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2024)."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from labeldp_jax import errors
from labeldp_jax.data import pictures
from labeldp_jax.pretrained import transformer
from labeldp_jax.pretrained.checkpoint import Checkpoint

FAMILIES = ("vit", "dinov2", "dinov2_with_registers")
_MAX_SIDE = 1024
_MAX_RATIO = 20  # Of an image's sides. Past it, scaling the whole would be a waste.


class Weights(NamedTuple):
    """The arrays of a vision transformer, for one size of image.

    Attributes:
      pixels: Maps bytes to normalised values, channel by channel.
      leading: The class token and any registers.
      places: The position embedding of each patch.
    """

    pixels: transformer.Affine
    patches: transformer.Affine
    leading: np.ndarray
    places: np.ndarray
    layers: list[transformer.Layer]
    norm: transformer.Affine


def _embed(
    design: transformer.Design, patch: int, weights: Weights, images: jax.Array
) -> jax.Array:
    """Maps uint8[rows, height, width, 3] to the class token beside the mean patch token."""
    rows, down, across = len(images), *(side // patch for side in images.shape[1:3])
    x = images[:, : down * patch, : across * patch].astype(jnp.float32)
    x = x * weights.pixels.weight + weights.pixels.bias
    x = x.reshape(rows, down, patch, across, patch, 3).transpose(0, 1, 3, 5, 2, 4)
    x = transformer.dense(weights.patches, x.reshape(rows, down * across, -1))
    leading = jnp.broadcast_to(weights.leading, (rows, *weights.leading.shape))
    x = jnp.concatenate([leading, x + weights.places], 1)
    x = transformer.encode(design, weights.layers, x)
    x = transformer.normalised(weights.norm, x, design.epsilon)
    return jnp.hstack([x[:, 0], x[:, len(weights.leading) :].mean(1)])


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns [new, old] of PyTorch's weights, whose kernel is sharper than that of JAX."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    gaps = np.abs(taps - centres[:, None])
    near = (1.25 * gaps - 2.25) * gaps**2 + 1
    far = -0.75 * (gaps - 1) * (gaps - 2) ** 2
    weights = np.zeros((new, old), np.float32)
    places = np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)
    np.add.at(weights, places, np.where(gaps <= 1, near, far))
    return weights


def _stretched(
    places: np.ndarray, down: int, across: int, *, smooth: bool
) -> np.ndarray:
    """Returns a square's position embeddings, interpolated to [down * across, width]."""
    side = round(len(places) ** 0.5)
    square = places.reshape(side, side, -1)
    if smooth:
        shape = down, across, square.shape[2]
        resized = np.asarray(jax.image.resize(square, shape, "bicubic"))
    else:
        steps = _bicubic(side, down), _bicubic(side, across)
        resized = np.einsum("yi,xj,ijc->yxc", *steps, square, optimize=True)
    return resized.reshape(down * across, -1)


def _layer(files: Checkpoint, prefix: str) -> transformer.Layer:
    if files.family == "vit":
        norms = "layernorm_before", "layernorm_after"
        widening, narrowing = "intermediate.dense", "output.dense"
    elif files.config.get("use_swiglu_ffn"):
        norms = "norm1", "norm2"
        widening, narrowing = "mlp.weights_in", "mlp.weights_out"
    else:
        norms = "norm1", "norm2"
        widening, narrowing = "mlp.fc1", "mlp.fc2"
    return transformer.Layer(
        query=files.dense(f"{prefix}.attention.attention.query"),
        key=files.dense(f"{prefix}.attention.attention.key"),
        value=files.dense(f"{prefix}.attention.attention.value"),
        mixing=files.dense(
            f"{prefix}.attention.output.dense", f"{prefix}.layer_scale1.lambda1"
        ),
        first_norm=files.norm(f"{prefix}.{norms[0]}"),
        widening=files.dense(f"{prefix}.{widening}"),
        narrowing=files.dense(
            f"{prefix}.{narrowing}", f"{prefix}.layer_scale2.lambda1"
        ),
        second_norm=files.norm(f"{prefix}.{norms[1]}"),
    )


def _sides(size: int | dict[str, int]) -> tuple[int, int]:
    """Returns the height and width in a preprocessor's setting."""
    if isinstance(size, int):
        return size, size
    side = size.get("shortest_edge")
    return (side, side) if side else (size["height"], size["width"])


class Framing(NamedTuple):
    """How an image is scaled to `scaled`, and its centre then cut to `shape`.

    Attributes:
      keeps_ratio: Whether only the shorter side is scaled so, and the other follows.
    """

    scaled: tuple[int, int]
    keeps_ratio: bool
    shape: tuple[int, int]
    resample: int

    @classmethod
    def of(cls, settings: dict[str, Any], side: int | None) -> "Framing":
        """Reads a preprocessor's settings. `side` replaces their size, and keeps their margin."""
        size = settings.get("size", 224)
        scaled = _sides(size)
        shape = (
            _sides(settings["crop_size"]) if settings.get("do_center_crop") else scaled
        )
        if side is not None:
            pairs = zip(scaled, shape, strict=True)
            height, width = (round(side * whole / cut) for whole, cut in pairs)
            scaled, shape = (height, width), (side, side)
        keeps_ratio = isinstance(size, dict) and bool(size.get("shortest_edge"))
        resample = settings.get("resample", Image.Resampling.BILINEAR)
        return cls(scaled, keeps_ratio, shape, resample)

    def __call__(self, image: Image.Image) -> np.ndarray:
        height, width = self.scaled
        if self.keeps_ratio:
            shorter = min(image.size)
            image = _centre(image, *(min(s, _MAX_RATIO * shorter) for s in image.size))
            width, height = (int(height * side / shorter) for side in image.size)
        image = image.resize((width, height), self.resample)
        return np.asarray(_centre(image, *self.shape[::-1]))


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _normalisation(settings: dict[str, Any]) -> transformer.Affine:
    scale = (
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", 1) else 1
    )
    mean, spread = 0.0, 1.0
    if settings.get("do_normalize", True):
        mean, spread = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    parts = np.divide(scale, spread), -np.divide(mean, spread)
    return transformer.Affine(*(np.asarray(part, np.float32) for part in parts))


class Vision:
    """A `Backbone` of images, which are scaled to `side` or else to the model's own size."""

    takes: ClassVar[str] = "images"
    chunk: ClassVar[int] = 512

    def __init__(self, files: Checkpoint, side: int | None) -> None:
        self._files = files
        self._patch = files.config["patch_size"]
        if files.config.get("num_channels", 3) != 3:
            raise files.refusal("is not for colour images", "three channels")
        if side is not None:
            errors.integer("image_size", side, self._patch, _MAX_SIDE)
        self._settings = files.settings("preprocessor_config.json")
        if self._settings is None:
            raise FileNotFoundError("it has no preprocessor_config.json")
        self._framing = Framing.of(self._settings, side)
        self.reads = "at {}x{} pixels".format(*self._framing.shape)
        self.width = 2 * files.config["hidden_size"]
        design = files.design(normalises_first=True)
        self.embed = functools.partial(_embed, design, self._patch)

    def weights(self) -> Weights:
        files = self._files
        (places,) = files.tensor("embeddings.position_embeddings")
        leading = files.tensor("embeddings.cls_token")[0] + places[0]
        if has_registers := files.has("embeddings.register_tokens"):
            leading = np.vstack([leading, *files.tensor("embeddings.register_tokens")])
        down, across = (side // self._patch for side in self._framing.shape)
        return Weights(
            _normalisation(self._settings),
            files.dense("embeddings.patch_embeddings.projection"),
            leading,
            _stretched(places[1:], down, across, smooth=has_registers),
            [_layer(files, f"encoder.layer.{n}") for n in range(files.depth)],
            files.norm("layernorm"),
        )

    def prepared(self, item: pictures.File | np.ndarray) -> np.ndarray:
        return self._framing(pictures.in_colour(item))

    def count_tokens(self, prepared: np.ndarray) -> int:
        return prepared[..., 0].size // self._patch**2
