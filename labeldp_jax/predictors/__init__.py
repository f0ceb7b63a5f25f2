"""Fitted models as functions of their arrays. Importing them needs NumPy, and not JAX."""
