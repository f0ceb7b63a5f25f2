"""Reads data sets from files, folders, built-in names and objects in memory."""

from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.data.sources import is_table, is_tabular, read
from labeldp_jax.data.votes import read_array, read_votes

__all__ = ["Dataset", "Split", "read"]
