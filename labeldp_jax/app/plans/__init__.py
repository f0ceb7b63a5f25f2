"""Turns the options of `fit` into a public method, a learner and a planned guarantee."""
