"""Image folders, with a subfolder for each class."""

import dataclasses
import itertools
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from labeldp_jax import errors
from labeldp_jax.data import pictures, scratch
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.data.tables.parquet import FOLDER_MARKER
from labeldp_jax.errors import DataError
from labeldp_jax.labels.class_values import Classes

MAX_SIDE = 512
_DEFAULT_SIDE, _MAX_KEPT_SIDE = 32, 64
# Systems leave one in each folder, so their number would tell how many classes occur.
_LITTER = (".", "__MACOSX", "Thumbs.db", "desktop.ini")


@dataclasses.dataclass(frozen=True)
class Images:
    """Image files that are not decoded yet, since the model decides their size.

    Attributes:
      loose: Images beside the class folders. They have no label, and are not in `paths`.
      skipped: How many other files no split reads; for a test split, in its own folder.
    """

    folder: Path
    paths: tuple[pictures.File, ...]
    loose: tuple[Path, ...] = ()
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def names(self) -> list[Path]:
        """The images' paths within the folder."""
        paths = (p if isinstance(p, Path) else p.path for p in self.paths)
        return [path.relative_to(self.folder) for path in paths]

    def warn(self) -> None:
        """Warns of what is left out, counted over all classes together. Not for private records."""
        animated, ranges = 0, set()
        for path in self.paths:
            with pictures.opened(path) as image:
                # A camera's MPO file is one photograph and its previews.
                if getattr(image, "is_animated", False) and image.format != "MPO":
                    animated += 1
                if pictures.is_deep(image):
                    ranges.add(pictures.black_and_white(image))
        counts = {
            "Files skipped: {}. They are not images of a known format, or lie outside the "
            "folders that are read. Convert or move any that you need.": self.skipped,
            "Images skipped: {}. They lie beside the class folders, and so have no label. "
            "Move each into its class's folder.": len(self.loose),
            "Files with several frames: {}. Only the first frame is read. Save any other "
            "that you need as a file of its own.": animated,
            "Images of more than 8 bits are read on {} different scales, each by its own "
            "values. If their brightness must be comparable, convert all to 8 bits on one "
            "scale.": len(ranges) if len(ranges) > 1 else 0,
        }
        for text, count in counts.items():
            if count:
                message = f"{self.folder}: {text.format(count)}"
                warnings.warn(message, errors.DataWarning, stacklevel=3)

    def shape(self, side: int | None = None) -> tuple[int, ...]:
        """Returns the shape for all images: their common size if small, or else 32 a side.

        It has no channels if all are grey. This opens every image and may `warn`, so they must
        be public.
        """
        sizes, modes = set(), set()
        for path in self.paths:
            with pictures.opened(path) as image:
                # Turning an image decodes it, so one whose size is not kept is spared.
                may_turn = (
                    image.width != image.height and max(image.size) <= _MAX_KEPT_SIDE
                )
                upright = ImageOps.exif_transpose(image) if may_turn else image
                sizes.add(upright.size[::-1])
                modes.add(Image.getmodebase(image.mode))
        if side is not None:
            sizes = {(errors.integer("image_size", side, 8, MAX_SIDE),) * 2}
        elif len(sizes) > 1 or max(max(sizes)) > _MAX_KEPT_SIDE:
            sizes = {(_DEFAULT_SIDE,) * 2}
        self.warn()
        return (*sizes.pop(), *(() if modes == {"L"} else (3,)))

    def pixels(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns uint8[images, *shape]. Each image is read by itself, without warnings."""
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
            raise DataError(f"The model takes rows of shape {shape}, not images.")
        return scratch.join_arrays(pictures.read(p, shape)[None] for p in self.paths)


def _labelled(images: Images) -> Split:
    """Labels each image by the folder that it is in; a loose one by an empty name."""
    places = (name.parts for name in images.names)
    labels = [parts[0] if len(parts) > 1 else "" for parts in places]
    return Split(images, np.array(labels) if any(labels) else None)


@dataclasses.dataclass(frozen=True)
class _Folders(Dataset):
    """A `Dataset` of class folders. Loose images are predicted, but not trained or scored on."""

    needs_labels: bool = False

    def labelled(self) -> Dataset:
        return dataclasses.replace(self, needs_labels=True)

    def with_classes(self, classes: Classes | None) -> Dataset:
        return _Folders(
            self.train,
            self.test,
            super().with_classes(classes).classes,
            needs_labels=True,
        )

    def split(self, name: str | None = None) -> Split:
        """Returns images to score or to predict. Those are public, so it warns."""
        images = super().split(name).x
        if not self.needs_labels:
            paths = tuple(sorted(images.paths + images.loose))
            images = dataclasses.replace(images, paths=paths, loose=())
        images.warn()
        return _labelled(images)


def _files(folder: Path) -> set[Path]:
    """Returns the files at any depth. The folder's own entries may be links to folders."""
    return {
        path
        for path in itertools.chain(folder.glob("*"), folder.glob("*/**/*"))
        if not any(part.startswith(_LITTER) for part in path.relative_to(folder).parts)
        and not path.name.endswith(FOLDER_MARKER)
        and not path.is_dir()
    }


def _images(folder: Path, files: set[Path]) -> Images:
    """Returns the images among `files`, with those beside the class folders set apart."""
    paths = sorted(filter(pictures.is_image, files))
    if not paths:
        raise DataError(
            f"{folder} holds no images, IDX files or parts of a table. "
            "Give a folder that does, or a file."
        )
    inside = tuple(path for path in paths if path.parent != folder)
    beside = tuple(path for path in paths if path.parent == folder)
    return Images(folder, inside, beside) if inside else Images(folder, beside)


def read_folder(folder: Path) -> Dataset:
    """Reads CLASS/image files, or train/CLASS/ and test/CLASS/, or images without labels.

    The folders' names are labels, never the class set: an absent class would show.
    """
    parts = [folder]
    if any(path.is_dir() for path in folder.glob("train/*")):
        parts = [part for part in (folder / "train", folder / "test") if part.is_dir()]
    files = {part: _files(part) for part in {folder, *parts}}
    splits = [_images(part, files[part]) for part in parts]
    unread = set().union(*files.values())
    for images in splits:
        unread.difference_update(images.paths, images.loose)
    # The test split is public even where the rest is not, so it counts only its own.
    skipped = [unread, *(unread & files[part] for part in parts[1:])]
    train, *tests = (
        _labelled(dataclasses.replace(images, skipped=len(left)))
        for images, left in zip(splits, skipped, strict=True)
    )
    return _Folders(train, tests[0] if tests else None)
