"""Reads data sets from files, folders, built-in names and objects in memory."""

from labeldp_jax.data.checks import check_features
from labeldp_jax.data.classes import Classes, class_values, encode_labels
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.data.order import canonical_order
from labeldp_jax.data.sources import is_table, is_tabular, read
from labeldp_jax.data.votes import check_votes, read_array

__all__ = ["Dataset", "Split", "read"]
