"""The one-call interface: fit, evaluate, randomize, generate, compare and the estimators."""
