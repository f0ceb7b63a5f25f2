"""DP-SGD: clipped and noised gradients, which can hide whole records."""
