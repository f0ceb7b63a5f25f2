"""An additive model for tables: boosted trees, plus a piecewise linear function a column."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.predictors.models import Ramps, Trees, additive


class Additive(nn.Module):
    """The sum of trees and ramps. Its variables come from `pack`, since fitting sizes them."""

    num_classes: int

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = jnp.asarray(x, jnp.float32).reshape(len(x), -1)
        return additive(self.variables, x, self.num_classes)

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
