"""Private metrics: estimates of how good predictions are, with intervals, from noisy sums.

A `Metric` turns public predictions into questions about the labels, and the answers into
measures. A `Source` answers them: from true labels, from a release, or with fresh noise.
"""

from labeldp_jax.metrics.base import Metric, Source, judge
from labeldp_jax.metrics.classes import for_classes
from labeldp_jax.metrics.intervals import Estimate
from labeldp_jax.metrics.numbers import Numbers
from labeldp_jax.metrics.of_runs import mean_auc, probabilities, quality
from labeldp_jax.metrics.rare_events import usual_threshold
from labeldp_jax.metrics.sources import Exact, Randomized, Summed
from labeldp_jax.metrics.two_classes import TwoClasses
from labeldp_jax.metrics.words import in_words
