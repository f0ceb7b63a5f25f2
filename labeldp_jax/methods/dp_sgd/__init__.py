"""DP-SGD, differentially private stochastic gradient descent, which can protect whole records."""
