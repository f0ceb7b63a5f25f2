"""Encoders and clusters, fitted on features alone and so free under label privacy."""

from labeldp_jax.features.clusters import cluster, cluster_means
from labeldp_jax.features.encoder import (
    ENCODERS,
    FIXED,
    SPECTRAL,
    Encoder,
    check_encoder,
    fit_encoder,
)

__all__ = ["Encoder", "fit_encoder"]
