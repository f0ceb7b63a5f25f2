"""ALIBI, Additive Laplace with Iterative Bayesian Inference (Malek et al., 2021)."""
