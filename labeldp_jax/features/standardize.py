"""Zero mean and unit variance: per channel for images, per column otherwise."""

from collections.abc import Callable

import numpy as np

from labeldp_jax import array_ops


def fit(x: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the mean and scale. A constant column keeps the scale 1."""
    width = x.shape[-1] if x.ndim in (2, 4) else 1

    def mean_of(values: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        sums = (
            values(c.reshape(-1, width)).sum(0, dtype=np.float64)
            for c in array_ops.chunks(x)
        )
        return sum(sums) / (x.size // width)  # type: ignore[return-value]

    mean = mean_of(lambda chunk: chunk)
    variance = mean_of(lambda chunk: np.square(chunk - mean))
    scale = np.sqrt(variance).astype(np.float32)
    return {"mean": np.float32(mean), "scale": np.where(scale > 1e-30, scale, 1)}  # type: ignore[dict-item]
