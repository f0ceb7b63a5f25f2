"""Estimates how good predictions are, with intervals, from noisy sums over their rows.

A `Rubric` turns public predictions into questions about the labels, and the answers into
measures. A `Source` answers them: from true labels, from a release, or with fresh noise.
"""

from labeldp_jax.evaluation.base import Json, Rubric, Source, judge
from labeldp_jax.evaluation.classes import for_classes
from labeldp_jax.evaluation.intervals import Estimate
from labeldp_jax.evaluation.numbers import Numbers
from labeldp_jax.evaluation.of_runs import (
    cross_validated,
    mean_auc,
    probabilities,
    quality,
)
from labeldp_jax.evaluation.plot import plot
from labeldp_jax.evaluation.sources import Counted, Exact, Randomized, Summed
from labeldp_jax.evaluation.two_classes import TwoClasses
from labeldp_jax.evaluation.words import in_words
