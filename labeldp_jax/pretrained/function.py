"""The user's function as an `Embedder`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import array_ops, errors
from labeldp_jax.base import Progress
from labeldp_jax.data import pictures
from labeldp_jax.data.images import MAX_SIDE
from labeldp_jax.pretrained.items import Bar, Distinct, Items

_BATCH_SIZE = 64
_DEFAULT_SIDE = 224


@dataclasses.dataclass(frozen=True)
class FunctionEmbedder:
    """An `Embedder` that calls `function` on a list of texts, or on a batch of an array.

    Attributes:
      function: None if a saved model was loaded without it.
      image_size: The side to which image files are scaled.
    """

    function: Callable[[Any], ArrayLike] | None
    image_size: int | None = None
    is_private: bool = False
    bar: Bar = dataclasses.field(default=Progress().bar, compare=False)

    description = "your own encoder"

    def __post_init__(self) -> None:
        if self.image_size is not None:
            errors.integer("image_size", self.image_size, 8, MAX_SIDE)

    def describe(self) -> dict[str, Any]:
        return {"name": None, "image_size": self.image_size, "private": self.is_private}

    def showing(self, bar: Bar) -> "FunctionEmbedder":
        return dataclasses.replace(self, bar=bar)

    def for_private_items(self) -> "FunctionEmbedder":
        return dataclasses.replace(self, is_private=True)

    def for_pairs(self) -> "FunctionEmbedder":
        return self

    def _batch(
        self, items: Items, rows: np.ndarray
    ) -> np.ndarray | list[str | pictures.File]:
        if not isinstance(items, Sequence):
            return items[rows]
        shape = (*(self.image_size or _DEFAULT_SIDE,) * 2, 3)
        batch = [items[row] for row in rows]
        paths = [item for item in batch if isinstance(item, pictures.File)]
        return np.stack([pictures.read(p, shape) for p in paths]) if paths else batch

    def vectors(self, items: Items) -> np.ndarray:
        if self.function is None:
            raise errors.SettingsError(
                "The model was trained on an encoder of your own. Pass that function, as in "
                "labeldp_jax.load(path, encoder=function)."
            )
        if self.is_private:  # In a batch, one record could change another's vector.
            rows = places = np.arange(len(items))
        else:  # The items' order may tell their labels, so the function never sees it.
            _, rows, places = Distinct.of(items)
        size = 1 if self.is_private else _BATCH_SIZE
        parts: list[np.ndarray] = []
        with self.bar("encoding with your own function", len(rows)) as advance:
            for batch_rows in np.split(rows, range(size, len(rows), size)):
                vectors = np.array(
                    self.function(self._batch(items, batch_rows)), np.float32
                )
                width = (parts[0] if parts else vectors).shape[-1:]
                if vectors.ndim != 2 or vectors.shape != (len(batch_rows), *width):
                    raise errors.SettingsError(
                        "An encoder must return a vector of one length for each row. For "
                        f"{len(batch_rows)} rows, yours gave the shape {vectors.shape}."
                    )
                parts.append(vectors)
                for _ in batch_rows:
                    advance()
        return array_ops.check_features(
            np.concatenate(parts)[places], name="encoder's vectors"
        )
