"""ALIBI: noise on each one-hot label, and the posterior as the target (Malek et al., 2021)."""
