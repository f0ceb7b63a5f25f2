"""Image decoding: turns one file into pixels, by its own content alone."""

import contextlib
import dataclasses
import functools
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from labeldp_jax.errors import DataError

# Pillow decodes these itself. EPS runs Ghostscript, and IPTC may hold an EPS file.
_STILL_FORMATS = (
    "PNG JPEG WEBP TIFF BMP GIF AVIF JPEG2000 PPM QOI BLP CUR DCX DDS DIB FITS FTEX GBR "
    "ICNS ICO MCIDAS MSP PCX PIXAR PSD SGI SUN XBM XPM XVTHUMB IM IMT PCD SPIDER TGA"
)
_FULL_SCALES = (2**8, 2**12, 2**16)


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An image file that lies inside a data set.

    Attributes:
      path: What stands for it in messages and as its id. Nothing is there on disk.
      content: uint8[bytes] of the file.
    """

    path: Path
    content: np.ndarray = dataclasses.field(repr=False)

    def read_bytes(self) -> bytes:
        """Returns the file's content, as `Path.read_bytes` does."""
        return self.content.tobytes()

    def __str__(self) -> str:
        return str(self.path)


File: TypeAlias = Path | Stored


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _STILL_FORMATS.split() if name in Image.OPEN)


@functools.cache
def _suffixes() -> frozenset[str]:
    formats = {*_formats(), "MPO"}  # The reader of JPEG opens these.
    known = Image.registered_extensions()
    return frozenset(suffix for suffix, name in known.items() if name in formats)


def _stream(path: File) -> IO[bytes]:
    return path.open("rb") if isinstance(path, Path) else io.BytesIO(path.read_bytes())


@contextlib.contextmanager
def opened(path: File) -> Iterator[Image.Image]:
    """Yields the image, whose pixels are decoded when they are first used."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's would tell of a private record.
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            # Given a path, Pillow scrambles an uncompressed TIFF that is to be turned.
            with _stream(path) as file, Image.open(file, formats=_formats()) as image:
                yield image
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise DataError(
            f"{path} has more than {Image.MAX_IMAGE_PIXELS:,} pixels. Shrink it."
        ) from None
    except Exception as error:  # Each decoder fails in its own way.
        raise DataError(
            f"{path} is damaged, or is not an image that can be read. "
            "Replace or remove it."
        ) from error


def is_image(path: Path) -> bool:
    """Tells whether a file is an image: by its suffix, or by its content if it has none."""
    if path.suffix:
        return path.suffix.lower() in _suffixes()
    if not path.is_file():
        return False
    try:
        with opened(path):
            return True
    except DataError:
        return False


def is_deep(image: Image.Image) -> bool:
    """Tells whether a grey value takes more than a byte."""
    return image.mode.startswith(("I", "F"))


def _values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)


def black_and_white(image: Image.Image) -> tuple[float, float]:
    """Returns the values that stand for black and for white in an image of over 8 bits.

    Cameras and scanners put 8 or 12 bits into 16-bit files, and do not say so.
    """
    values = _values(image)
    low, high = float(values.min()), float(values.max())
    if low < 0 or high >= _FULL_SCALES[-1]:
        return low, high
    if image.mode == "F" and high <= 1:
        return 0, 1
    return 0, next(scale for scale in _FULL_SCALES if high < scale)


def _as_bytes(image: Image.Image) -> Image.Image:
    black, white = black_and_white(image)
    levels = 256 * (_values(image) - black) / max(white - black, 1e-6)
    return Image.fromarray(levels.clip(max=255).astype(np.uint8))


def _plain(image: Image.Image, mode: str) -> Image.Image:
    """Returns the image in bytes, and on white where it is clear."""
    if is_deep(image):
        image = _as_bytes(image)
    if image.mode == "LAB":  # Pillow converts it to nothing else.
        image = image.convert("RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image.convert(mode)


def resized(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the centre of the image, scaled to uint8[*shape]."""
    image = _plain(image, "RGB" if shape[2:] == (3,) else "L")
    return np.asarray(ImageOps.fit(image, (shape[1], shape[0]))).reshape(shape)


def read(path: File, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a file's first frame, upright and scaled to uint8[*shape]."""
    with opened(path) as image:
        image.draft(None, (2 * max(shape),) * 2)
        return resized(ImageOps.exif_transpose(image), shape)


def in_colour(source: File | np.ndarray) -> Image.Image:
    """Returns an RGB image of a file's first frame, upright, or of one row of an array."""
    if isinstance(source, File):
        with opened(source) as image:
            return _plain(ImageOps.exif_transpose(image), "RGB")
    levels = source * (255.0 if source.dtype.kind == "f" else 1.0)
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise DataError(
            "Give images as integers from 0 to 255, or as floats from 0 to 1. The encoder "
            "normalises them itself."
        )
    pixels = levels.round().astype(np.uint8)
    is_grey = pixels.shape[2:] == (1,)
    return _plain(Image.fromarray(pixels[..., 0] if is_grey else pixels), "RGB")
