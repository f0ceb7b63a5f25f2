"""Sentence encoders like BERT (Devlin et al., 2019), pooled as sentence-transformers does."""

import functools
import json
import re
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax.base import Json
from labeldp_jax.pretrained import transformer
from labeldp_jax.pretrained.checkpoint import FIRST_RULES, Checkpoint
from labeldp_jax.storage import hub

FAMILIES = ("bert", "distilbert", "mpnet", "roberta", "xlm-roberta")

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
_MPNET_PARTS = (
    *(f"attention.attn.{name}" for name in "qkvo"),
    *("attention.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}


class Weights(NamedTuple):
    """The arrays of a text encoder.

    Attributes:
      places: The position embeddings.
      distances: MPNet's relative position bias, [buckets, heads].
    """

    words: np.ndarray
    places: np.ndarray
    norm: transformer.Affine
    layers: list[transformer.Layer]
    distances: np.ndarray | None


class Pooling(NamedTuple):
    """How a text's tokens become one vector: summaries side by side, perhaps at length 1.

    Attributes:
      skipped: How many tokens at the start, those of a prompt, are left out.
    """

    modes: tuple[str, ...] = ("mean",)
    is_normalised: bool = False
    skipped: int = 0

    @classmethod
    def of(cls, files: Checkpoint, prompt_tokens: int) -> "Pooling":
        """Reads the modules of sentence-transformers. Without any, it is the mean token."""
        pooling = cls()
        for module in files.settings("modules.json") or ():
            kind = module["type"].rpartition(".")[2]
            if kind == "Normalize":
                pooling = pooling._replace(is_normalised=True)
            elif kind == "Pooling":
                settings = _pooling_settings(files, module["path"])
                skipped = 0 if settings.get("include_prompt", True) else prompt_tokens
                pooling = pooling._replace(
                    modes=_modes(files, settings), skipped=skipped
                )
            elif kind != "Transformer":
                raise files.refusal(f"has a {kind} module", "pooling and normalising")
        return pooling

    def __call__(self, x: jax.Array, is_token: jax.Array) -> jax.Array:
        is_token &= jnp.arange(x.shape[1]) >= self.skipped
        counts = is_token.sum(1, keepdims=True).clip(1)
        sums = (x * is_token[..., None]).sum(1)
        summaries = {
            "cls": x[jnp.arange(len(x)), is_token.argmax(1)],
            "max": jnp.where(is_token[..., None], x, -1e9).max(1),
            "mean": sums / counts,
            "mean_sqrt_len_tokens": sums / jnp.sqrt(counts),
        }
        pooled = jnp.hstack([summaries[mode] for mode in self.modes])
        if not self.is_normalised:
            return pooled
        return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-12)


def _pooling_settings(files: Checkpoint, folder: str) -> Json:
    # No other folder is downloaded, or in the digest.
    if not re.fullmatch(r"\d_Pooling", folder):
        raise files.refusal(
            f"has its pooling in {folder}", "a folder such as 1_Pooling"
        )
    return json.loads((files.folder / folder / "config.json").read_bytes())


def _modes(files: Checkpoint, settings: Json) -> tuple[str, ...]:
    """Returns the pooling modes that `settings` turn on."""
    flags = [name for name, is_on in settings.items() if is_on is True]
    flagged = {n.removeprefix("pooling_mode_") for n in flags if "pooling_mode_" in n}
    modes = [mode for flag, mode in _POOLINGS.items() if flag in flagged]
    modes += sorted(flagged - _POOLINGS.keys())
    # Newer files name the modes, where older ones have a flag for each.
    modes = np.ravel(settings.get("pooling_mode") or modes).tolist()
    if not modes or {*modes} - {*_POOLINGS.values()}:
        raise files.refusal(f"pools by {modes}", ", ".join(_POOLINGS.values()))
    return tuple(modes)


def _buckets(length: int) -> np.ndarray:
    """Returns int[queries, keys] of T5's buckets of distance (Raffel et al., 2020).

    Each direction has 16: one for each distance below 8, then two for each doubling.
    """
    offsets = np.arange(length) - np.arange(length)[:, None]
    distances = np.abs(offsets)
    far = 8 + np.floor(2 * np.log2(distances.clip(8) / 8)).astype(int)
    return np.minimum(distances, far).clip(max=15) + 16 * (offsets > 0)


def _embed(
    design: transformer.Design,
    pooling: Pooling,
    width: int,
    weights: Weights,
    tokens: jax.Array,
) -> jax.Array:
    """Maps int[rows, length], padded on the right, to float32[rows, width]."""
    is_token = tokens != _PADDING
    x = weights.words[tokens] + weights.places[: tokens.shape[1]]
    x = transformer.normalised(weights.norm, x, design.epsilon)
    bias = None
    if weights.distances is not None:
        bias = jnp.asarray(weights.distances).T[:, _buckets(tokens.shape[1])]
    x = transformer.encode(design, weights.layers, x, is_token, bias)
    return pooling(x, is_token)[:, :width]


def _default_prompt(settings: Json) -> str:
    """Returns what sentence-transformers puts before every text."""
    prompts = settings.get("prompts") or {}
    return prompts.get(settings.get("default_prompt_name")) or ""


class Sentences:
    """A `Backbone` of texts. It reads each up to the model's limit of tokens.

    Args:
      keeps_end: Whether a longer text loses its middle, after a quarter of the limit.
    """

    takes: ClassVar[str] = "texts"
    chunk: ClassVar[int] = 4096

    def __init__(self, files: Checkpoint, *, keeps_end: bool = False) -> None:
        hub.require("Pretrained encoders of text", "pretrained", "tokenizers")
        config = files.config
        is_absolute = config.get("position_embedding_type") in (None, "absolute")
        if not is_absolute or config.get("is_decoder"):
            raise files.refusal("attends in another way", "BERT's attention")
        self._files = files
        # RoBERTa and MPNet count their places from behind the number of the padding token.
        is_bert = files.family in ("bert", "distilbert")
        self._first_place = 0 if is_bert else config["pad_token_id"] + 1
        module = files.settings("sentence_bert_config.json") or {}
        tokenizer = files.settings("tokenizer_config.json") or {}
        model = files.settings("config_sentence_transformers.json") or {}
        if module.get("processing_kwargs") and files.rules != FIRST_RULES:
            raise files.refusal("has processing_kwargs", "the tokenizer's own settings")
        places = config["max_position_embeddings"] - self._first_place
        limit = module.get("max_seq_length") or tokenizer.get("model_max_length")
        self.max_tokens = int(min(limit or places, places))
        self.reads = f"up to {self.max_tokens} tokens"
        if keeps_end:
            self.reads += " from a text's start and end"
        self._lowers = module.get("do_lower_case", False)
        self._prompt = _default_prompt(model)
        cut_side = tokenizer.get("truncation_side", "right")
        self._reads_end = keeps_end or cut_side == "left"
        self._load_tokenizer(None if keeps_end else cut_side)
        pooling = Pooling.of(files, self._count_prompt_tokens())
        width = len(pooling.modes) * (config.get("hidden_size") or config["dim"])
        self.width = min(model.get("truncate_dim") or width, width)
        design = files.design(normalises_first=False)
        self.embed = functools.partial(_embed, design, pooling, self.width)

    def keeping_end(self) -> "Sentences":
        """Returns the same model with `keeps_end`."""
        return Sentences(self._files, keeps_end=True)

    def _load_tokenizer(self, cut_side: str | None) -> None:
        """Loads a tokenizer that pads nothing, and cuts a long text on this side if any."""
        content = json.loads((self._files.folder / "tokenizer.json").read_bytes())
        truncation = cut_side and {
            "max_length": self.max_tokens,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": cut_side.capitalize(),
        }
        content |= {"padding": None, "truncation": truncation}
        self._tokenizer = hub.tokenizer(json.dumps(content))

    def _tokens(self, text: str) -> list[int]:
        return [*self._tokenizer.encode(text.lower() if self._lowers else text).ids]

    def _count_prompt_tokens(self) -> int:
        """Returns the length of any prompt, without the token that closes every text."""
        if not self._prompt:
            return 0
        tokens = self._tokens(self._prompt)
        is_closed = tokens[-1:] == self._tokens("")[-1:]
        return len(tokens) - is_closed

    def _layer(self, number: int) -> transformer.Layer:
        files = self._files
        prefix, parts = "encoder", _BERT_PARTS
        if files.family == "distilbert":
            prefix, parts = "transformer", _DISTILBERT_PARTS
        elif files.family == "mpnet":
            parts = _MPNET_PARTS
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
        distances = None
        if files.family == "mpnet":
            distances = files.tensor("encoder.relative_attention_bias.weight")
        return Weights(
            files.tensor("embeddings.word_embeddings.weight"),
            places[self._first_place :],
            files.norm("embeddings.LayerNorm"),
            [self._layer(number) for number in range(files.depth)],
            distances,
        )

    def prepared(self, item: str) -> np.ndarray:
        text = item.strip() if self._files.rules == FIRST_RULES else self._prompt + item
        characters = self.max_tokens * _CHARACTERS_PER_TOKEN
        end = text[characters:][-characters:] if self._reads_end else ""
        tokens = self._tokens(text[:characters] + end)
        # Only under `keeps_end` has the tokenizer left too many.
        if (excess := len(tokens) - self.max_tokens) > 0:
            start = self.max_tokens // 4
            del tokens[start : start + excess]
        length = next((n for n in _LENGTHS if n >= len(tokens)), self.max_tokens)
        padded = np.full(min(length, self.max_tokens), _PADDING, np.int32)
        padded[: len(tokens)] = tokens
        return padded

    def count_tokens(self, prepared: np.ndarray) -> int:
        return len(prepared)
