"""Built-in encoders, fitted through the disk cache."""

import numpy as np

from labeldp_jax import storage
from labeldp_jax.features import Encoder, featurizer


def fit_encoder(
    kind: str, x: np.ndarray, *, effort: int = 1, cache: bool = False
) -> Encoder:
    """Fits a built-in encoder to the public features `x`, and returns it.

    `kind` is a name that `fit(encoder=...)` takes, and `effort` multiplies the
    encoder's size. The result depends on no random key. With `cache`, a
    second fit to the same rows is read from the cache folder.
    """
    return featurizer(kind).fit(
        x, effort=effort, cache=storage.cached if cache else None
    )
