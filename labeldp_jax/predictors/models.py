"""The models of tables and the linear head, each written once for NumPy's arrays and JAX's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax.labels.families import Array

Variables = Mapping[str, Mapping[str, Any]]
"""A flax module's collections, in which a value is an array or a further dict."""

_SPLITS_PER_CHUNK = 2**20  # So many comparisons stay in the processor's cache.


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

    def outputs(self, x: Array) -> Array:
        """Returns the sum of the trees for each row of `x`, [rows, width].

        A row's leaf is the first that lies left of no split at which the row goes right
        (Lucchese et al., 2015). That needs no branch.
        """
        goes_right = x.T[self.columns] > self.thresholds[..., None]
        xp = x.__array_namespace__()
        passed = xp.bitwise_or.reduce(goes_right * self.left_leaves[..., None], axis=2)
        leaves = xp.bitwise_count(passed ^ (passed + 1)).astype(np.int32) - 1
        last = self.values.shape[-1] - 1
        return xp.take_along_axis(self.values, xp.minimum(leaves, last), -1).sum(1).T


class Ramps(NamedTuple):
    """Features that each rise from 0 to 1 along one column, from a start and over a width."""

    columns: np.ndarray
    starts: np.ndarray
    widths: np.ndarray

    @classmethod
    def blank(cls) -> "Ramps":
        """Returns an empty set of ramps."""
        return cls(np.zeros(0, np.int32), *np.zeros((2, 0), np.float32))

    @classmethod
    def joined(cls, *parts: "Ramps") -> "Ramps":
        """Returns the ramps of all the parts, in order."""
        return cls(*map(np.concatenate, zip(cls.blank(), *parts, strict=True)))

    def of(self, x: Array) -> Array:
        """Returns each ramp's value for each row of `x`, [rows, ramps]."""
        return ((x[:, self.columns] - self.starts) / self.widths).clip(0, 1)


def width_for(num_classes: int) -> int:
    """Returns how many outputs are learnt. Of two classes, the first has the logit 0."""
    return 1 if num_classes == 2 else num_classes


def as_logits(outputs: Array, num_classes: int) -> Array:
    """Maps [..., width] to [..., classes]."""
    if outputs.shape[-1] == num_classes:
        return outputs
    xp = outputs.__array_namespace__()
    return xp.concatenate([xp.zeros_like(outputs), outputs], -1)


def additive(variables: Variables, x: Array, num_classes: int) -> Array:
    """Returns the logits of trees plus ramps, for [rows, columns]."""
    params = variables["params"]
    trees = Trees(**variables["splits"], values=params["leaves"])
    ramps = Ramps(**variables["ramps"])
    outputs = trees.outputs(x) + ramps.of(x) @ params["weights"] + params["bias"]
    return as_logits(outputs, num_classes)


def linear(variables: Variables, x: Array, num_classes: int) -> Array:
    """Returns the logits of a linear head, for [rows, columns]."""
    dense = variables["params"]["Dense_0"]
    return x @ dense["kernel"] + dense["bias"]


KINDS: dict[str, Callable[[Variables, np.ndarray, int], np.ndarray]] = {
    "additive": additive,
    "linear": linear,
}


class NumpyModel(NamedTuple):
    """One of `KINDS`, in place of its flax module. The fields are that module's stored form."""

    kind: str
    num_classes: int

    def logits(self, variables: Variables, x: np.ndarray) -> np.ndarray:
        """Returns float32[rows, classes]."""
        x = np.asarray(x, np.float32).reshape(len(x), -1)
        splits = variables["splits"]["columns"].size if "splits" in variables else 0
        size = max(_SPLITS_PER_CHUNK // (splits + 1), 16)
        parts = (x[start : start + size] for start in range(0, len(x), size))
        forward = KINDS[self.kind]
        return np.concatenate([forward(variables, p, self.num_classes) for p in parts])
