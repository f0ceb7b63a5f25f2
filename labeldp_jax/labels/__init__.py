"""What a label is."""

from labeldp_jax.labels.base import LabelSpace
from labeldp_jax.labels.classes import SCORES, ClassSpace
