"""Methods: a mechanism, a ledger and a trainer put together."""

from labeldp_jax.methods.alibi_step import Alibi, AlibiState, alibi
from labeldp_jax.methods.comparison import Comparison, compare
from labeldp_jax.methods.fitting import fit
from labeldp_jax.methods.gradients.dp_step import DpSgd
from labeldp_jax.methods.gradients.pd_step import PdSgd
from labeldp_jax.methods.handover.manifest import Manifest
from labeldp_jax.methods.handover.randomizing import Release, randomize
from labeldp_jax.methods.pate.analysis import VoteAnalysis, account
from labeldp_jax.methods.result import Result, load
from labeldp_jax.methods.text.generating import Generation, generate
from labeldp_jax.methods.text.language_models import FunctionModel, Prompt
from labeldp_jax.methods.text.llama_model import LlamaModel

__all__ = [
    "Alibi",
    "AlibiState",
    "Comparison",
    "DpSgd",
    "FunctionModel",
    "Generation",
    "LlamaModel",
    "Manifest",
    "PdSgd",
    "Prompt",
    "Release",
    "VoteAnalysis",
    "alibi",
]
