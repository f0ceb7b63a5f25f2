"""Feature encoders and clustering, which read no labels and so cost nothing under label DP."""

from labeldp_jax._exports import lazy
from labeldp_jax.features.base import Featurizer, chain
from labeldp_jax.features.clusters import cluster, cluster_means
from labeldp_jax.features.column_map import ColumnMap
from labeldp_jax.features.encoder import (
    FEATURIZERS,
    ArrayFeaturizer,
    Encoder,
    featurizer,
    is_planar,
)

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

# These read or write files.
__getattr__ = lazy(
    __name__,
    {
        "Columns": "data.featurizers",
        "Pixels": "data.featurizers",
        "Pretrained": "pretrained.embedding",
        "fit_encoder": "app.encoders",
    },
)
