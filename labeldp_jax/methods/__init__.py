"""Private training methods, each as an `init` and pure steps for a training loop of your own."""

from typing import TYPE_CHECKING

from labeldp_jax._exports import lazy
from labeldp_jax.methods.alibi.step import Alibi, AlibiState, alibi
from labeldp_jax.methods.dp_sgd.step import DpSgd
from labeldp_jax.methods.dp_sgd.trainable import DpSgdMethod, DpSgdState, dp_sgd
from labeldp_jax.methods.hot_pate.language_models import FunctionModel, Prompt
from labeldp_jax.methods.pate.trainable import PateMethod, PateState, StudentState, pate
from labeldp_jax.methods.pate_fm.trainable import pate_fm
from labeldp_jax.methods.pd_sgd.step import PdSgd
from labeldp_jax.methods.pd_sgd.trainable import PdSgdMethod, PdSgdState, pd_sgd

__all__ = [
    "Alibi",
    "AlibiState",
    "Comparison",
    "DpSgd",
    "DpSgdMethod",
    "DpSgdState",
    "FunctionModel",
    "Generation",
    "LlamaModel",
    "Manifest",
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
    "dp_sgd",
    "pate",
    "pate_fm",
    "pd_sgd",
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
