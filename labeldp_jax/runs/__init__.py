"""The one door to a run's labels and noise, with its ledger file and its folders."""

from labeldp_jax.runs.allowance import Allowance, Cost, Promise
from labeldp_jax.runs.vault import Access, Records, Vault
