"""PD-SGD: a noisy gradient counts only if other batches could have given it."""
