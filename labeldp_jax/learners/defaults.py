"""What a user gets without asking. From public facts alone."""

import math

import jax

from labeldp_jax import mechanisms, training
from labeldp_jax.mechanisms.counts import noise_variance
from labeldp_jax.runs.job import Facts

FEW_ROWS = 5_000  # Below this a network mostly fits the noise.
_MAX_COUNTS = 2 * 10**7
_MAX_CLUSTERS = 30_000  # More take long to find, and their counts are noisier.


def model_name(facts: Facts) -> str:
    """Returns linear for few rows; otherwise cnn for images and mlp for the rest."""
    if facts.rows < FEW_ROWS:
        return "linear"
    return "cnn" if facts.is_image else "mlp"


def encoder_name(facts: Facts) -> str:
    """Returns patches for images that are large enough to have parts, else kernel."""
    return "patches" if facts.is_image and min(facts.shape[:2]) >= 16 else "kernel"


def recipe(kind: str, facts: Facts, effort: int) -> training.Recipe:
    """Returns about 9,000 steps, in 3 to 40 epochs, times `effort`."""
    batch_size = 64 if facts.rows <= 200_000 else 256
    epochs = min(max(math.ceil(9_000 * batch_size / facts.rows), 3), 40)
    return training.Recipe(
        epochs=epochs * effort,
        batch_size=batch_size,
        learning_rate=3e-3 if kind in ("linear", "cnn") else 1e-3,
        validation_fraction=0.05 if facts.rows >= 40_000 else 0.1,
        bfloat16=kind in ("cnn", "resnet18", "wrn") and jax.default_backend() != "cpu",
    )


def num_clusters(rows: int, num_classes: int, epsilon: float) -> int:
    """Returns so many that a cluster's top count stands clear of the noise.

    The largest noise among the classes grows as the log of their number. There is
    always room for more clusters than classes.
    """
    size = 5 * math.sqrt(noise_variance(epsilon)) * max(1, math.log10(num_classes))
    count = max(min(rows / max(size, 1), _MAX_CLUSTERS), 2 * num_classes)
    count = min(count, _MAX_COUNTS / num_classes)
    return max(1, round(min(count, rows)))


def num_summed_columns(rows: int, num_classes: int, stddev: float) -> int:
    """Returns how many columns can share a row's length before noise drowns them."""
    return max(round(0.7 * rows / (num_classes * stddev)), min(2 * num_classes, 64), 8)


def cell_variance(subset: mechanisms.SubsetSelection) -> float:
    """Returns the mean variance of a cell of `subset.unbiased_one_hot`."""
    (true, other), classes = subset.rates, subset.num_classes
    total = true * (1 - true) + (classes - 1) * other * (1 - other)
    return total / classes / (true - other) ** 2


def score_variance(subset: mechanisms.SubsetSelection) -> float:
    """Returns the most that one row can add to the variance of an accuracy estimate."""
    true, other = subset.rates
    return 0.25 / (true - other) ** 2
