"""Sentence encoders like BERT (Devlin et al., 2019), pooled as sentence-transformers does."""

import functools
import json
import re
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.pretrained import transformer
from labeldp_jax.pretrained.checkpoint import Checkpoint
from labeldp_jax.storage import hub

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")

_PADDING = -1
# Texts are padded to one of these, so that few programs are compiled.
_LENGTHS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
# More text than this for each token that fits is not tokenized.
_CHARACTERS_PER_TOKEN = 64

# In the order of the fields of `transformer.Layer`.
_BERT_PARTS = (
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_PARTS = (
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}


class Weights(NamedTuple):
    """The arrays of a text encoder. `places` are the position embeddings."""

    words: np.ndarray
    places: np.ndarray
    norm: transformer.Affine
    layers: list[transformer.Layer]


class Pooling(NamedTuple):
    """How a text's tokens become one vector: summaries side by side, perhaps at length 1."""

    modes: tuple[str, ...] = ("mean",)
    is_normalised: bool = False

    @classmethod
    def of(cls, files: Checkpoint) -> "Pooling":
        """Reads the modules of sentence-transformers. Without any, it is the mean token."""
        pooling = cls()
        for module in files.settings("modules.json") or ():
            kind = module["type"].rpartition(".")[2]
            if kind == "Normalize":
                pooling = pooling._replace(is_normalised=True)
            elif kind == "Pooling":
                pooling = pooling._replace(modes=_modes(files, module["path"]))
            elif kind != "Transformer":
                raise files.refusal(f"has a {kind} module", "pooling and normalising")
        return pooling

    def __call__(self, x: jax.Array, is_token: jax.Array) -> jax.Array:
        counts = is_token.sum(1, keepdims=True).clip(1)
        sums = (x * is_token[..., None]).sum(1)
        summaries = {
            "cls": x[:, 0],
            "max": jnp.where(is_token[..., None], x, -1e9).max(1),
            "mean": sums / counts,
            "mean_sqrt_len_tokens": sums / jnp.sqrt(counts),
        }
        pooled = jnp.hstack([summaries[mode] for mode in self.modes])
        if not self.is_normalised:
            return pooled
        return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-12)


def _modes(files: Checkpoint, folder: str) -> tuple[str, ...]:
    """Returns the pooling modes that the configuration in `folder` turns on."""
    # No other folder is downloaded, or in the digest.
    if not re.fullmatch(r"\d_Pooling", folder):
        raise files.refusal(
            f"has its pooling in {folder}", "a folder such as 1_Pooling"
        )
    settings = json.loads((files.folder / folder / "config.json").read_bytes())
    flags = [name for name, is_on in settings.items() if is_on is True]
    flagged = {n.removeprefix("pooling_mode_") for n in flags if "pooling_mode_" in n}
    modes = [mode for flag, mode in _POOLINGS.items() if flag in flagged]
    modes += sorted(flagged - _POOLINGS.keys())
    # Newer files name the modes, where older ones have a flag for each.
    modes = np.ravel(settings.get("pooling_mode") or modes).tolist()
    if not modes or {*modes} - {*_POOLINGS.values()}:
        raise files.refusal(f"pools by {modes}", ", ".join(_POOLINGS.values()))
    return tuple(modes)


def _embed(
    design: transformer.Design, pooling: Pooling, weights: Weights, tokens: jax.Array
) -> jax.Array:
    """Maps int[rows, length], padded on the right, to a vector for each row."""
    is_token = tokens != _PADDING
    x = weights.words[tokens] + weights.places[: tokens.shape[1]]
    x = transformer.normalised(weights.norm, x, design.epsilon)
    return pooling(transformer.encode(design, weights.layers, x, is_token), is_token)


class Sentences:
    """A `Backbone` of texts. It reads each up to the model's limit of tokens."""

    takes: ClassVar[str] = "texts"
    chunk: ClassVar[int] = 4096

    def __init__(self, files: Checkpoint) -> None:
        hub.require("Pretrained encoders of text", "pretrained", "tokenizers")
        config = files.config
        is_absolute = config.get("position_embedding_type") in (None, "absolute")
        if not is_absolute or config.get("is_decoder"):
            raise files.refusal("attends in another way", "BERT's attention")
        self._files = files
        # RoBERTa counts its places from behind the number of its padding token.
        self._first_place = (
            config["pad_token_id"] + 1 if "roberta" in files.family else 0
        )
        settings = files.settings("sentence_bert_config.json") or {}
        places = config["max_position_embeddings"] - self._first_place
        self.max_tokens = min(settings.get("max_seq_length") or places, places)
        self.reads = f"up to {self.max_tokens} tokens"
        self._lowers = settings.get("do_lower_case", False)
        tokenizer_json = json.loads((files.folder / "tokenizer.json").read_bytes())
        truncation = {
            "max_length": self.max_tokens,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        tokenizer_json |= {
            "padding": None,
            "truncation": truncation | {"direction": "Right"},
        }
        self._tokenizer = hub.tokenizer(json.dumps(tokenizer_json))
        pooling = Pooling.of(files)
        self.width = len(pooling.modes) * (config.get("hidden_size") or config["dim"])
        design = files.design(normalises_first=False)
        self.embed = functools.partial(_embed, design, pooling)

    def _layer(self, number: int) -> transformer.Layer:
        files = self._files
        prefix, parts = "encoder", _BERT_PARTS
        if files.family == "distilbert":
            prefix, parts = "transformer", _DISTILBERT_PARTS
        names = (f"{prefix}.layer.{number}.{part}" for part in parts)
        return transformer.Layer(
            *(
                files.norm(n) if n.lower().endswith("norm") else files.dense(n)
                for n in names
            )
        )

    def weights(self) -> Weights:
        files = self._files
        places = files.tensor("embeddings.position_embeddings.weight")
        if files.has(segments := "embeddings.token_type_embeddings.weight"):
            places = places + files.tensor(segments)[0]
        return Weights(
            files.tensor("embeddings.word_embeddings.weight"),
            places[self._first_place :],
            files.norm("embeddings.LayerNorm"),
            [self._layer(number) for number in range(files.depth)],
        )

    def prepared(self, item: str) -> np.ndarray:
        text = item.strip()[: self.max_tokens * _CHARACTERS_PER_TOKEN]
        tokens = self._tokenizer.encode(text.lower() if self._lowers else text).ids
        length = next((n for n in _LENGTHS if n >= len(tokens)), self.max_tokens)
        padded = np.full(min(length, self.max_tokens), _PADDING, np.int32)
        padded[: len(tokens)] = tokens
        return padded

    def count_tokens(self, prepared: np.ndarray) -> int:
        return len(prepared)
