"""Label randomizers, central releases, and the losses that learn from what they release."""

from typing import Any

from labeldp_jax.mechanisms.aggregators import (
    ConfidentGNMax,
    GNMax,
    InteractiveGNMax,
    LNMax,
    build_aggregator,
)
from labeldp_jax.mechanisms.bounded_sums import BoundedSums, GaussianSums, Summand, Sums
from labeldp_jax.mechanisms.cluster_counts import BinaryCounts, ClusterCounts
from labeldp_jax.mechanisms.count_likelihood import count_log_likelihood
from labeldp_jax.mechanisms.gaussian import Gaussian
from labeldp_jax.mechanisms.label_sums import LabelSums
from labeldp_jax.mechanisms.laplace import Laplace
from labeldp_jax.mechanisms.losses import (
    estimate_accuracy,
    marginal_loss,
    posterior,
    posterior_loss,
)
from labeldp_jax.mechanisms.numbers import (
    GridCounts,
    GridLaplace,
    NumberRandomizer,
    OptimalUnbiased,
    RROnBins,
)
from labeldp_jax.mechanisms.pair_losses import debiased_pair_loss, pair_loss
from labeldp_jax.mechanisms.plausibility import PrivacyTest
from labeldp_jax.mechanisms.post_processing import POST_PROCESSINGS, release_loss
from labeldp_jax.mechanisms.protocol import (
    Likelihood,
    Mechanism,
    Randomizer,
    Totals,
    check_totals_shape,
    checked_randomizer,
    checked_totals,
    describe,
    is_local,
    randomize_rows,
)
from labeldp_jax.mechanisms.randomized_response import RandomizedResponse
from labeldp_jax.mechanisms.rr_with_prior import RRWithPrior
from labeldp_jax.mechanisms.sharpening import (
    contrast_with,
    keep_min_p,
    keep_top_p,
    sharpen,
)
from labeldp_jax.mechanisms.subset import SubsetSelection
from labeldp_jax.mechanisms.tokens import (
    Heterogeneous,
    Homogeneous,
    coordinated_votes,
    independent_votes,
)
from labeldp_jax.mechanisms.voting import (
    NO_ANSWER,
    Aggregator,
    Answers,
    cast_votes,
    check_aggregator,
    count_votes,
    describe_aggregator,
)

PURE: dict[str, Any] = {
    "rr": RandomizedResponse,
    "subset": SubsetSelection,
    "laplace": Laplace,
}
"""The pure randomizers that need only an epsilon and a number of classes."""

OF_NUMBERS: dict[str, type[OptimalUnbiased | GridLaplace]] = {
    "unbiased": OptimalUnbiased,
    "laplace": GridLaplace,
}
"""The unbiased randomizers of numbers, which need only an epsilon and a grid."""

__all__ = [
    "NO_ANSWER",
    "POST_PROCESSINGS",
    "Aggregator",
    "Answers",
    "BinaryCounts",
    "BoundedSums",
    "ClusterCounts",
    "ConfidentGNMax",
    "GNMax",
    "Gaussian",
    "GridCounts",
    "GridLaplace",
    "Heterogeneous",
    "Homogeneous",
    "InteractiveGNMax",
    "LNMax",
    "LabelSums",
    "Laplace",
    "OptimalUnbiased",
    "PrivacyTest",
    "RROnBins",
    "RRWithPrior",
    "RandomizedResponse",
    "Randomizer",
    "SubsetSelection",
    "Summand",
    "Totals",
    "cast_votes",
    "check_aggregator",
    "contrast_with",
    "coordinated_votes",
    "count_log_likelihood",
    "count_votes",
    "debiased_pair_loss",
    "estimate_accuracy",
    "independent_votes",
    "keep_min_p",
    "keep_top_p",
    "marginal_loss",
    "pair_loss",
    "sharpen",
]
