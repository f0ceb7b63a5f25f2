"""The built-in featurizers of arrays, and the fitted encoders that they return."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import array_ops
from labeldp_jax._version import __version__
from labeldp_jax.base import Arrays, Cache
from labeldp_jax.errors import SettingsError
from labeldp_jax.features import patches, scattering, standardize, vectors
from labeldp_jax.predictors import encoders
from labeldp_jax.runtime import devices


def is_planar(shape: tuple[int, ...]) -> bool:
    """Tells whether a row is [height, width] or [height, width, up to 4 channels]."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)


class ArrayFeaturizer(NamedTuple):
    """A `Featurizer` of arrays, and what the rest of the library may assume of it.

    Saved models hold only a name and the arrays, so an `apply` must never change.

    Attributes:
      learn: Maps rows and an effort to the arrays; None if it reads no data.
      ranked: Whether its columns are uncorrelated, the strongest first.
      costly: Whether it is worth caching, and too slow to run at each training step.
      flat: Whether it gives a vector, whatever the shape of a row.
      wants_images: Whether it takes nothing else.
    """

    name: str
    apply: Callable[[dict[str, Any], jax.Array], jax.Array]
    learn: Callable[[np.ndarray, int], dict[str, np.ndarray]] | None = None
    ranked: bool = False
    costly: bool = False
    flat: bool = False
    wants_images: bool = False

    @property
    def reads_data(self) -> bool:
        """Whether it is fitted to features, which must then be public."""
        return self.learn is not None

    def check(self, shape: tuple[int, ...]) -> None:
        """Raises unless it takes rows of `shape`."""
        if self.wants_images and not is_planar(shape):
            raise SettingsError(
                f"The encoder {self.name} takes images with their channels last, but a row "
                f"has the shape {shape}. Use kernel or whiten."
            )

    def example(self, shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
        """Returns a batch of about the shape that it gives for such rows."""
        dtype = dtype if self.name == "none" else "float32"
        return jax.ShapeDtypeStruct((2, 64) if self.flat else (2, *shape), dtype)

    def fit(
        self, x: np.ndarray, *, effort: int = 1, cache: Cache | None = None
    ) -> "Encoder":
        """Returns the encoder for the public rows `x`."""
        self.check(x.shape[1:])
        if self.learn is None:
            return Encoder(self.name)
        learn = functools.partial(self.learn, x, effort)
        arrays = _cached(cache, self.name, x, lambda: f"fit{effort}", learn)
        return Encoder(self.name, arrays)


_PRINCIPAL = {"ranked": True, "costly": True, "flat": True}
FEATURIZERS = {
    kind.name: kind
    for kind in (
        ArrayFeaturizer("none", encoders.unchanged),
        ArrayFeaturizer(
            "standardize", encoders.standardize, lambda x, _: standardize.fit(x)
        ),
        ArrayFeaturizer("whiten", encoders.principal, vectors.fit_whiten, **_PRINCIPAL),
        ArrayFeaturizer("kernel", encoders.principal, vectors.fit_kernel, **_PRINCIPAL),
        ArrayFeaturizer(
            "patches", patches.apply, patches.fit, **_PRINCIPAL, wants_images=True
        ),
        ArrayFeaturizer("scattering", scattering.apply, flat=True, wants_images=True),
        ArrayFeaturizer("bytes", encoders.from_bytes),
    )
}

_WORTH_CACHING = 2**18  # Input values.
_ACCELERATED_BATCHES = 8  # An accelerator takes so many of a CPU's at once.


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")  # So that every device gives the same columns.
def _apply(kind: str, arrays: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return FEATURIZERS[kind].apply(arrays, x)


def _cached(
    cache: Cache | None,
    kind: str,
    x: np.ndarray,
    name: Callable[[], str],
    compute: Callable[[], Arrays],
) -> dict[str, np.ndarray]:
    if cache is None or not FEATURIZERS[kind].costly or x.size < _WORTH_CACHING:
        return compute()
    return cache(f"{__version__}-{kind}-{name()}-{array_ops.digest(x)[:32]}", compute)


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """A fitted feature encoder: call it on rows of features to get the inputs of a model."""

    kind: str = "none"
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def featurizer(self) -> ArrayFeaturizer:
        """What fitted it."""
        return FEATURIZERS[self.kind]

    def __call__(self, x: np.ndarray, *, cache: Cache | None = None) -> np.ndarray:
        """Encodes `x`, through any `cache`. A mere scaling of `Rows` is lazy."""
        if self.kind == "none":
            return x
        if isinstance(x, array_ops.Rows) and not self.featurizer.flat:
            return x.map(self)
        if cache:
            return _cached(
                cache,
                self.kind,
                x,
                lambda: array_ops.checksum(self.arrays)[:32],
                lambda: {"x": self(x)},
            )["x"]
        arrays = jax.device_put(self.arrays)
        most = int(np.clip(2**14 // x[0].size, 1, 128))
        most *= 1 if devices.on_cpu() else _ACCELERATED_BATCHES
        size = 16 * min(most, -(-len(x) // 16))
        like = self.output(x)
        encoded = np.empty((len(x), *like.shape[1:]), like.dtype)
        batches = array_ops.padded_batches(x, size)
        parts = devices.fetched(_apply(self.kind, arrays, batch) for batch in batches)
        for start, part in zip(range(0, len(x), size), parts, strict=True):
            encoded[start : start + size] = part[: len(x) - start]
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


def featurizer(name: str) -> ArrayFeaturizer:
    """Returns the built-in `Featurizer` of arrays called `name`, as `fit(encoder=name)` uses it."""
    if name not in FEATURIZERS:
        raise SettingsError(f"Unknown encoder {name!r}; use {', '.join(FEATURIZERS)}.")
    return FEATURIZERS[name]
