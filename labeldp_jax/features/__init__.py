"""Feature encoders and clustering, which read no labels and so cost nothing under label DP."""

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
from labeldp_jax.features.pretrained.choosing import is_embedder
from labeldp_jax.features.pretrained.embedding import Pretrained
from labeldp_jax.features.pretrained.items import Embedder
from labeldp_jax.features.sources import Arrays, Columns, Embeddings, Layout, Pixels

__all__ = [
    "Columns",
    "Encoder",
    "Featurizer",
    "Pixels",
    "Pretrained",
    "chain",
    "featurizer",
    "fit_encoder",
]
