"""Randomizers of a label that is a number."""

from labeldp_jax.mechanisms.numbers.base import UNIT_GRID, NumberRandomizer
from labeldp_jax.mechanisms.numbers.grid_counts import GridCounts
from labeldp_jax.mechanisms.numbers.grid_laplace import GridLaplace
from labeldp_jax.mechanisms.numbers.rr_on_bins import RROnBins
from labeldp_jax.mechanisms.numbers.unbiased import OptimalUnbiased
