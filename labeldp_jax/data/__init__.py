"""Data sets, from files, folders, built-in names and objects in memory."""

from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.data.numpy_files import read_array, read_votes
from labeldp_jax.data.sources import is_table, is_tabular, read

__all__ = ["Dataset", "Split", "read"]
