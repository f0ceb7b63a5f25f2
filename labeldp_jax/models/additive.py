"""An additive model for tables: boosted trees, plus a piecewise linear function a column."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from labeldp_jax.errors import StorageError


class Trees(NamedTuple):
    """Trees of up to 32 leaves, which are numbered from the left.

    Attributes:
      columns: int32[width, trees, leaves - 1]: the column that each split reads.
      thresholds: The same shape. A row goes right if its value is above this.
      left_leaves: The same shape, in uint32: a bit for each leaf to the split's left.
      values: [width, trees, leaves].
    """

    columns: np.ndarray
    thresholds: np.ndarray
    left_leaves: np.ndarray
    values: np.ndarray

    @classmethod
    def blank(cls, width: int, trees: int = 0, leaves: int = 2) -> "Trees":
        """Returns trees that add nothing."""
        splits = (width, trees, leaves - 1)
        return cls(
            np.zeros(splits, np.int32),
            np.zeros(splits, np.float32),
            np.zeros(splits, np.uint32),
            np.zeros((width, trees, leaves), np.float32),
        )

    def outputs(self, x: jax.Array) -> jax.Array:
        """Returns the sum of the trees for each row of `x`, [rows, width].

        A row's leaf is the first that lies left of no split at which the row goes right
        (Lucchese et al., 2015). That needs no branch.
        """
        goes_right = x.T[self.columns] > self.thresholds[..., None]
        bits = jnp.where(goes_right, self.left_leaves[..., None], 0)
        passed = jnp.bitwise_or.reduce(bits, axis=2)
        leaves = jax.lax.population_count(passed ^ (passed + 1)) - 1
        return jnp.take_along_axis(self.values, leaves, -1, mode="clip").sum(1).T


class Ramps(NamedTuple):
    """Features that each rise from 0 to 1 along one column, from a start and over a width."""

    columns: np.ndarray
    starts: np.ndarray
    widths: np.ndarray

    @classmethod
    def blank(cls) -> "Ramps":
        """Returns an empty set of ramps."""
        return cls(np.zeros(0, np.int32), *np.zeros((2, 0), np.float32))

    def of(self, x: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
        """Returns each ramp's value for each row of `x`, [rows, ramps]."""
        return ((x[:, self.columns] - self.starts) / self.widths).clip(0, 1)


def width_for(num_classes: int) -> int:
    """Returns how many outputs are learnt. Of two classes, the first has the logit 0."""
    return 1 if num_classes == 2 else num_classes


def as_logits(outputs: jax.Array, num_classes: int) -> jax.Array:
    """Maps [..., width] to [..., classes]."""
    missing = num_classes - outputs.shape[-1]
    return jnp.pad(outputs, [(0, 0)] * (outputs.ndim - 1) + [(missing, 0)])


class Additive(nn.Module):
    """The sum of trees and ramps. Its variables come from `pack`, since fitting sizes them."""

    num_classes: int

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        params = self.variables["params"]
        trees = Trees(**self.variables["splits"], values=params["leaves"])
        ramps = Ramps(**self.variables["ramps"])
        x = jnp.asarray(x, jnp.float32).reshape(len(x), -1)
        outputs = trees.outputs(x) + ramps.of(x) @ params["weights"] + params["bias"]
        return as_logits(outputs, self.num_classes)

    @staticmethod
    def pack(
        trees: Trees, ramps: Ramps, weights: np.ndarray, bias: np.ndarray
    ) -> dict[str, dict[str, np.ndarray]]:
        """Returns the variables. `weights` are [ramps, width], and `bias` is [width]."""
        splits = trees._asdict()
        params = {"leaves": splits.pop("values"), "weights": weights, "bias": bias}
        return {
            "params": {name: np.float32(array) for name, array in params.items()},  # type: ignore[misc]
            "splits": splits,
            "ramps": ramps._asdict(),
        }

    @nn.nowrap
    def unpack(
        self, arrays: Mapping[str, np.ndarray], example: jax.ShapeDtypeStruct
    ) -> dict[str, dict[str, np.ndarray]]:
        """Returns the variables from their stored form, if they fit a batch like `example`."""
        variables = traverse_util.unflatten_dict(dict(arrays), sep="/")
        try:
            jax.eval_shape(self.apply, variables, example)
        except (ValueError, IndexError) as error:
            raise StorageError("The stored trees do not fit this model.") from error
        return variables
