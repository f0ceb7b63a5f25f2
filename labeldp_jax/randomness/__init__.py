"""Secret random keys, and noise samplers that are precise enough for privacy proofs."""

from labeldp_jax.randomness.discrete import discrete_laplace
from labeldp_jax.randomness.keys import (
    check_public,
    is_secret,
    named_key,
    noise_key,
    secret_key,
    unshared,
)
from labeldp_jax.randomness.samplers import (
    MIN_RELATIVE_STDDEV,
    TOTAL_WEIGHT,
    add_gaussian_noise,
    noise_grid,
    normal,
    permutation,
    sample_rows,
    sample_table,
)

__all__ = ["is_secret", "normal", "permutation"]
