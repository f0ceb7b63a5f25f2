"""PD-SGD, plausibly deniable stochastic gradient descent (Bao et al., 2025).

A noisy gradient is applied only if other batches could have given it.
"""
