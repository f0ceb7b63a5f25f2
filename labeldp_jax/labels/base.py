"""What every kind of label provides."""

from typing import Protocol

import jax
import numpy as np
import pyarrow as pa


class LabelSpace(Protocol):
    """The public set of values that a label may take, and how a model speaks of them."""

    @property
    def outputs(self) -> int:
        """The numbers that a model gives for one row."""

    def encode(self, column: np.ndarray | pa.ChunkedArray, *, name: str) -> np.ndarray:
        """Returns the labels as mechanisms and losses take them."""

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns each row's loss on an encoded label without noise."""

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """Returns each row's label in the user's terms."""

    def score(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
        """Returns the report's figures on encoded labels that were declared public."""
