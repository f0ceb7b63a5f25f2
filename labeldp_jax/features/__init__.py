"""Encoders and clusters, fitted on features alone and so free under label privacy."""

from labeldp_jax.data.tables.column_map import ColumnMap
from labeldp_jax.features.base import Featurizer, chain
from labeldp_jax.features.clusters import cluster, cluster_means
from labeldp_jax.features.encoder import (
    FEATURIZERS,
    ArrayFeaturizer,
    Encoder,
    featurizer,
    fit_encoder,
    is_planar,
)
from labeldp_jax.features.pairs import PairLayout
from labeldp_jax.features.sources import Arrays, Columns, Layout, Pixels

__all__ = [
    "Columns",
    "Encoder",
    "Featurizer",
    "Pixels",
    "chain",
    "featurizer",
    "fit_encoder",
]
