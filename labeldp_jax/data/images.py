"""Reads folders of PNG and JPEG files, with a folder for each class."""

import collections
import dataclasses
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from labeldp_jax import errors
from labeldp_jax.data import scratch
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.errors import DataError

MAX_SIDE = 512
_SUFFIXES = (".png", ".jpg", ".jpeg")
_USUAL_SIDE, _LARGEST_KEPT = 32, 64


def _open(path: Path, shape: tuple[int, ...] | None = None) -> Image.Image:
    """Returns the file's header; or with `shape`, its pixels at about that size."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=("PNG", "JPEG")) as image:
                if shape is None:
                    return image
                image.draft(None, (2 * max(shape),) * 2)
                return ImageOps.exif_transpose(image)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise DataError(
            f"{path} has more than {Image.MAX_IMAGE_PIXELS:,} pixels. Shrink it."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(
            f"{path} is damaged, or is not PNG or JPEG. Replace or remove it."
        ) from error


def resized(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """Returns bytes of `shape`: the centre of the image, scaled, on white where clear."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    image = image.convert("RGB" if shape[2:] == (3,) else "L")
    return np.asarray(ImageOps.fit(image, (shape[1], shape[0]))).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Images:
    """Files that are not read yet, since their size is for the model to say."""

    folder: Path
    paths: tuple[Path, ...]

    def __len__(self) -> int:
        return len(self.paths)

    def shape(self, side: int | None = None) -> tuple[int, ...]:
        """Returns their common size if it is small, or else 32 a side; grey if all are."""
        headers = collections.Counter((i.size, i.mode) for i in map(_open, self.paths))
        sizes = {size[::-1] for size, _ in headers}
        if side is not None:
            sizes = {(errors.integer("image_size", side, 8, MAX_SIDE),) * 2}
        elif len(sizes) > 1 or max(max(sizes)) > _LARGEST_KEPT:
            sizes = {(_USUAL_SIDE,) * 2}
        is_grey = all(mode[0] in "1LI" for _, mode in headers)
        return (*sizes.pop(), *(() if is_grey else (3,)))

    def pixels(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns uint8[images, *shape]."""
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
            raise DataError(f"The model takes rows of shape {shape}, not images.")
        return scratch.join_arrays(
            resized(_open(p, shape), shape)[None] for p in self.paths
        )


def _split(folder: Path) -> Split:
    found = (path.relative_to(folder) for path in folder.glob("*/**/*"))
    # Images beside the folders are strays, unless there are no others.
    for candidates in (found, (path.relative_to(folder) for path in folder.iterdir())):
        paths = sorted(
            path
            for path in candidates
            if path.suffix.lower() in _SUFFIXES
            and not any(part.startswith((".", "__MACOSX")) for part in path.parts)
        )
        if paths:
            labels = (
                np.array([path.parts[0] for path in paths])
                if len(paths[0].parts) > 1
                else None
            )
            return Split(Images(folder, tuple(folder / path for path in paths)), labels)
    raise DataError(f"{folder} holds no PNG, JPEG or IDX files.")


def read_folder(folder: Path) -> Dataset:
    """Reads CLASS/image files, or train/CLASS/ and test/CLASS/, or images without labels.

    The folders' names are labels, never the class set: an absent class would show.
    """
    if any(path.is_dir() for path in folder.glob("train/*")):
        test = folder / "test"
        return Dataset(
            _split(folder / "train"), _split(test) if test.is_dir() else None
        )
    return Dataset(_split(folder))
