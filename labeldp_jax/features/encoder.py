"""A fitted encoder: a kind and its arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import storage
from labeldp_jax._version import __version__
from labeldp_jax.errors import SettingsError
from labeldp_jax.features import patches, scattering, standardize, vectors


class _Kind(NamedTuple):
    fit: Callable[[np.ndarray, int], dict[str, np.ndarray]]
    apply: Callable[[dict[str, Any], jax.Array], jax.Array]


# Saved models hold only a kind and its arrays, so an `apply` must never change.
_KINDS = {
    "standardize": _Kind(lambda x, _: standardize.fit(x), standardize.apply),
    "whiten": _Kind(vectors.fit_whiten, vectors.apply),
    "kernel": _Kind(vectors.fit_kernel, vectors.apply),
    "patches": _Kind(patches.fit, patches.apply),
    "scattering": _Kind(lambda *_: {}, scattering.apply),
    "bytes": _Kind(lambda *_: {}, lambda _, x: x / 127.5 - 1),
}
ENCODERS = ("none", *_KINDS)
SPECTRAL = ("whiten", "kernel", "patches")
"""Encoders that give uncorrelated columns, the strongest first."""
FIXED = ("none", "bytes", "scattering")
"""Encoders that learn nothing from the features."""

_WORTH_CACHING = 2**18  # Input values.


@functools.partial(jax.jit, static_argnums=0)
def _apply(kind: str, arrays: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return _KINDS[kind].apply(arrays, x)


def _cached(
    kind: str, x: np.ndarray, name: Callable[[], str], compute: Callable[[], Any]
) -> dict[str, np.ndarray]:
    if kind not in SPECTRAL or x.size < _WORTH_CACHING:
        return compute()
    return storage.cached(
        f"{__version__}-{kind}-{name()}-{storage.digest(x)[:32]}", compute
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """Maps rows of features to the inputs of a model."""

    kind: str = "none"
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    def __call__(self, x: np.ndarray, *, cache: bool = False) -> np.ndarray:
        """Encodes `x`; with `cache`, through the disk cache. A mere scaling of `Rows` is lazy."""
        if self.kind == "none":
            return x
        if isinstance(x, storage.Rows) and self.kind in ("standardize", "bytes"):
            return x.map(self)
        if cache:
            return _cached(
                self.kind,
                x,
                lambda: storage.checksum(self.arrays)[:32],
                lambda: {"x": self(x)},
            )["x"]
        arrays = jax.device_put(self.arrays)
        size = 16 * int(np.clip(min(2**14 // x[0].size, -(-len(x) // 16)), 1, 128))
        like = self.output(x)
        encoded = np.empty((len(x), *like.shape[1:]), like.dtype)
        for start in range(0, len(x), size):
            batch = x[np.minimum(np.arange(start, start + size), len(x) - 1)]
            encoded[start : start + size] = np.asarray(
                _apply(self.kind, arrays, batch)
            )[: len(x) - start]
        return encoded

    def traced(self, arrays: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        """Encodes a batch under `jit`, with the encoder's arrays as an argument."""
        return x if self.kind == "none" else _apply(self.kind, arrays, x)

    def output(self, x: np.ndarray) -> jax.ShapeDtypeStruct:
        """Returns the shape and type of a batch of encoded rows, computing nothing."""
        batch = jax.ShapeDtypeStruct((16, *x.shape[1:]), x.dtype)
        if self.kind == "none":
            return batch
        return jax.eval_shape(functools.partial(_apply, self.kind), self.arrays, batch)


def check_encoder(kind: str, shape: tuple[int, ...]) -> None:
    """Raises unless `kind` names an encoder that takes rows of `shape`."""
    if kind not in ENCODERS:
        raise SettingsError(f"Unknown encoder {kind!r}; use {', '.join(ENCODERS)}.")
    if kind in ("patches", "scattering") and not (
        len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    ):
        raise SettingsError(
            f"The encoder {kind} takes images with their channels last, but a row has "
            f"the shape {shape}. Use kernel or whiten."
        )


def fit_encoder(
    kind: str, x: np.ndarray, *, effort: int = 1, cache: bool = False
) -> Encoder:
    """Fits an encoder that `fit` can name, with no randomness. `effort` multiplies its size."""
    check_encoder(kind, x.shape[1:])
    if kind == "none":
        return Encoder()
    fit = functools.partial(_KINDS[kind].fit, x, effort)
    return Encoder(
        kind, _cached(kind, x, lambda: f"fit{effort}", fit) if cache else fit()
    )
