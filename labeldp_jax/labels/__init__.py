"""Defines the kinds of label: classes, numbers in a range, and preferences between two items."""

from labeldp_jax.labels.base import SCORES, LabelSpace
from labeldp_jax.labels.classes import ClassSpace, PairSpace
from labeldp_jax.labels.numbers import NumberSpace
