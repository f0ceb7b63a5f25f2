"""An additive model of a table: gradient-boosted trees plus a sparse linear model."""

from labeldp_jax.learners.additive.learner import PARTS, AdditiveLearner, as_many_as_fit
