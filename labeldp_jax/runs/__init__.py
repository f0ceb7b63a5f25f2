"""Guards a run's true labels and noise key, and manages its ledger file and its folders."""

from labeldp_jax.runs.allowance import Allowance, Cost, Promise
from labeldp_jax.runs.vault import Access, Records, Vault
