"""`subset`: subset selection (Ye and Barg, 2018), and the posterior loss."""

from labeldp_jax import mechanisms
from labeldp_jax.app.plans import local

METHOD = local.method_of(mechanisms.SubsetSelection)
