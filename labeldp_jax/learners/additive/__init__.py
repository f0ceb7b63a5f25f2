"""Learns a table by boosted trees and a sparse linear model, from any kind of release."""

from labeldp_jax.learners.additive.evidence import Counts, Evidence
from labeldp_jax.learners.additive.learner import (
    PARTS,
    AdditiveLearner,
    Learnt,
    as_many_as_fit,
)
from labeldp_jax.learners.additive.sums import LaplaceSums, Sums
