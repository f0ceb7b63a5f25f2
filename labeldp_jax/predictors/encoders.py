"""The fitted encoders of vectors, each written once for NumPy's arrays and JAX's.

Saved models hold only an encoder's name and its arrays, so none of these may ever change.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax.base import Arrays, Cache
from labeldp_jax.labels.families import Array
from labeldp_jax.predictors.models import Ramps

_CLIP = 6.0


def standardize(arrays: Mapping[str, Array], x: Array) -> Array:
    """Standardises a batch."""
    return (x - arrays["mean"]) / arrays["scale"]


def clipped(arrays: Mapping[str, Array], x: Array) -> Array:
    """Returns standardised columns without their far outliers, or a random projection of them."""
    x = standardize(arrays, x.reshape(len(x), -1)).clip(-_CLIP, _CLIP)
    return x @ arrays["sketch"] if "sketch" in arrays else x


def blocks(arrays: Mapping[str, Array], x: Array) -> list[Array]:
    """Returns the columns themselves, waves across them, and ramps along each."""
    z = clipped(arrays, x)
    found = [z]
    if "frequencies" in arrays:
        angles = z @ arrays["frequencies"] + arrays["phases"]
        found.append(z.__array_namespace__().cos(angles))
    if "ramp_columns" in arrays:
        ramps = Ramps._make(arrays[f"ramp_{name}"] for name in Ramps._fields)
        found.append(ramps.of(x.reshape(len(x), -1)))
    return found


def expanded(arrays: Mapping[str, Array], x: Array) -> Array:
    """Returns the `blocks` side by side, each with a variance of 1 in all."""
    scaled = [b * arrays["block_scales"][i] for i, b in enumerate(blocks(arrays, x))]
    return x.__array_namespace__().concatenate(scaled, 1)


def principal(arrays: Mapping[str, Array], x: Array) -> Array:
    """Encodes a batch by `whiten` or `kernel`."""
    return (expanded(arrays, x) - arrays["centre"]) @ arrays["projection"]


def unchanged(arrays: Mapping[str, Array], x: Array) -> Array:
    """Returns a batch as it is."""
    return x


def from_bytes(arrays: Mapping[str, Array], x: Array) -> Array:
    """Maps 0 to 255 onto -1 to 1."""
    return x / 127.5 - 1


KINDS: dict[str, Callable[..., Any]] = {
    "none": unchanged,
    "standardize": standardize,
    "whiten": principal,
    "kernel": principal,
    "bytes": from_bytes,
}


class NumpyEncoder(NamedTuple):
    """One of `KINDS`, in place of its `features.Encoder`."""

    kind: str
    arrays: Arrays

    def __call__(self, x: np.ndarray, *, cache: Cache | None = None) -> np.ndarray:
        return KINDS[self.kind](self.arrays, np.asarray(x, np.float32))

    def traced(self, arrays: Mapping[str, Array], x: Array) -> Array:
        """Encodes a batch of either library, with the encoder's arrays as an argument."""
        return KINDS[self.kind](arrays, x)
