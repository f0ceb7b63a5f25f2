"""Encoders and clusters, fitted on features alone and so free under label privacy."""

from labeldp_jax.features.clusters import cluster, cluster_means
from labeldp_jax.features.encoder import (
    FEATURIZERS,
    Encoder,
    Featurizer,
    featurizer,
    fit_encoder,
    is_planar,
)

__all__ = ["Encoder", "fit_encoder"]
