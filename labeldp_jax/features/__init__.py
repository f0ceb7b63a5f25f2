"""Feature encoders and clustering, which read no labels and so cost nothing under label DP."""

from typing import TYPE_CHECKING

from labeldp_jax._exports import lazy
from labeldp_jax.array_ops import canonical_order
from labeldp_jax.features.base import Featurizer, chain
from labeldp_jax.features.clusters import (
    cluster,
    cluster_means,
    cluster_strongest,
    strongest_columns,
)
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
    "canonical_order",
    "chain",
    "featurizer",
    "fit_encoder",
]

# These read or write files, so they are imported when they are first used.
if TYPE_CHECKING:
    from labeldp_jax.app.encoders import fit_encoder
    from labeldp_jax.data.featurizers import Columns, Pixels
    from labeldp_jax.pretrained.embedding import Pretrained
else:
    __getattr__ = lazy(
        __name__,
        Columns="data.featurizers",
        Pixels="data.featurizers",
        Pretrained="pretrained.embedding",
        fit_encoder="app.encoders",
    )
