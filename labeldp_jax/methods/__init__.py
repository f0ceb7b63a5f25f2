"""Private training methods: trainable ones with `init` and `step`, and functions of a learner."""

from typing import TYPE_CHECKING

from labeldp_jax._exports import lazy
from labeldp_jax.methods.alibi import Alibi, AlibiState, alibi
from labeldp_jax.methods.alibi_learner import alibi_learner
from labeldp_jax.methods.alibi_on_counts import (
    AlibiOnCounts,
    AlibiOnCountsState,
    alibi_on_counts,
)
from labeldp_jax.methods.alibi_parts import handover
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.methods.cluster_counts import cluster_counts
from labeldp_jax.methods.cluster_prior import cluster_prior
from labeldp_jax.methods.dp_sgd.step import DpSgd
from labeldp_jax.methods.dp_sgd.trainable import DpSgdMethod, DpSgdState, dp_sgd
from labeldp_jax.methods.hot_pate.language_models import FunctionModel, Prompt
from labeldp_jax.methods.hot_pate.step import HotPateMethod, HotPateState, hot_pate
from labeldp_jax.methods.label_sums import label_sums
from labeldp_jax.methods.lp_1st import lp_1st
from labeldp_jax.methods.lp_mst import lp_mst
from labeldp_jax.methods.pate import PateMethod, pate
from labeldp_jax.methods.pate_fm import pate_fm
from labeldp_jax.methods.pate_pool import choose_queries
from labeldp_jax.methods.pate_state import PateState, StudentState
from labeldp_jax.methods.pd_sgd.step import PdSgd
from labeldp_jax.methods.pd_sgd.trainable import PdSgdMethod, PdSgdState, pd_sgd
from labeldp_jax.methods.staged_counts import staged_counts
from labeldp_jax.methods.staged_sums import staged_sums
from labeldp_jax.methods.sweeps import stack, unstack
from labeldp_jax.methods.two_part import two_part

__all__ = [
    "Alibi",
    "AlibiOnCounts",
    "AlibiOnCountsState",
    "AlibiState",
    "Comparison",
    "DpSgd",
    "DpSgdMethod",
    "DpSgdState",
    "FunctionModel",
    "Generation",
    "HotPateMethod",
    "HotPateState",
    "LlamaModel",
    "Manifest",
    "MethodResult",
    "PateMethod",
    "PateState",
    "PdSgd",
    "PdSgdMethod",
    "PdSgdState",
    "Prompt",
    "Release",
    "StudentState",
    "VoteAnalysis",
    "alibi",
    "alibi_learner",
    "alibi_on_counts",
    "choose_queries",
    "cluster_counts",
    "cluster_prior",
    "dp_sgd",
    "handover",
    "hot_pate",
    "label_sums",
    "lp_1st",
    "lp_mst",
    "pate",
    "pate_fm",
    "pd_sgd",
    "stack",
    "staged_counts",
    "staged_sums",
    "two_part",
    "unstack",
]

# These read files or tables, so they are imported when they are first used.
if TYPE_CHECKING:
    from labeldp_jax.app.comparison import Comparison
    from labeldp_jax.app.generating import Generation
    from labeldp_jax.app.handover.manifest import Manifest
    from labeldp_jax.app.handover.release import Release
    from labeldp_jax.app.vote_analysis import VoteAnalysis
    from labeldp_jax.pretrained.llama_model import LlamaModel
else:
    __getattr__ = lazy(
        __name__,
        Comparison="app.comparison",
        Generation="app.generating",
        LlamaModel="pretrained.llama_model",
        Manifest="app.handover.manifest",
        Release="app.handover.release",
        VoteAnalysis="app.vote_analysis",
    )
