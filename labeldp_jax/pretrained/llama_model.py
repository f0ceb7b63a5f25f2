"""A Llama model from a Hugging Face name or a folder, as a `LanguageModel`."""

import bisect
import contextlib
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from labeldp_jax import errors
from labeldp_jax.methods.hot_pate.language_models import Prompt, Teachers
from labeldp_jax.models import llama
from labeldp_jax.pretrained import chat
from labeldp_jax.pretrained.llama_teachers import LlamaTeachers, shared_length
from labeldp_jax.runtime import devices
from labeldp_jax.storage import hub, tensors

_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", *chat.FILES]
# More text than this for each token that fits is not tokenized.
_CHARACTERS_PER_TOKEN = 64
# So many tokens before the records may merge with them, so each teacher reads its own.
_SEAM = 4


def _end_tokens(*configs: dict[str, Any]) -> tuple[int, ...]:
    """Returns the end-of-text tokens of the first configuration that names any."""
    for config in configs:
        if (ends := config.get("eos_token_id")) is not None:
            return tuple(np.ravel(ends).tolist())
    return ()


def _weight_type(team: Sequence[jax.Device], bfloat16: bool | None) -> DTypeLike:
    if bfloat16 is None:
        bfloat16 = team[0].platform != "cpu"
    return jnp.bfloat16 if bfloat16 else np.float32


def _fitted(
    tokens_with: Callable[[str], list[int]], text: str, length: int
) -> list[int]:
    """Returns `tokens_with` a start of `text`, at most `length`. With "" they must fit.

    It never raises, since that would reveal a record.
    """
    try:
        if len(tokens := tokens_with(text)) <= length:
            return tokens
        # Bisection ends just past a start that fits, even where a longer one has fewer tokens.
        too_long = bisect.bisect(
            range(len(text)), length, lo=1, key=lambda n: len(tokens_with(text[:n]))
        )
        return tokens_with(text[: too_long - 1])
    except Exception:  # What a tokenizer without an unknown token raises.
        return tokens_with("")


class LlamaModel:
    """Reads the configuration at once, and the weights when they are first needed.

    Each of this host's devices gets a copy of the weights and a share of the teachers.

    Args:
      name: A folder with config.json, tokenizer.json and .safetensors files, or the name
        of such a model on the Hugging Face hub.
      bfloat16: Whether to keep the weights, and multiply by them, in that type. By default
        an accelerator does and a CPU does not. Sums and logits are float32 either way.
    """

    def __init__(
        self, name: str | os.PathLike[str], *, bfloat16: bool | None = None
    ) -> None:
        modules = "tokenizers", "huggingface_hub", "jinja2"
        hub.require("Language models", "text", *modules)
        self._name = name
        self._bfloat16 = bfloat16
        with self._reading():
            folder = hub.folder(name, _SMALL_FILES)
            self._config = json.loads((folder / "config.json").read_bytes())
            self.shape = llama.Shape.of(self._config)
            if tensors.is_quantized(self._config):
                raise self._quantized()
            tokenizer_json = json.loads((folder / "tokenizer.json").read_bytes())
            tokenizer_json |= {"padding": None, "truncation": None}
            self._tokenizer = hub.tokenizer(json.dumps(tokenizer_json))
            self._chat = chat.Chat.of(folder)
            generation = hub.settings(folder, "generation_config.json") or {}
            self.ends = _end_tokens(generation, self._config)
        self.size = self.shape.vocabulary

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return hub.reading(
            self._name, "config.json, tokenizer.json and .safetensors files"
        )

    def _quantized(self) -> errors.SettingsError:
        return errors.SettingsError(
            f"The model {self._name} is quantized. Give one with weights of 16 or 32 bits, "
            "or plug it in from Python, as a FunctionModel."
        )

    @functools.cached_property
    def _copies(self) -> list[llama.Weights]:
        """The weights, on each device."""
        team = devices.local()
        with self._reading():
            paths = tensors.files(functools.partial(hub.folder, self._name))
            weights = llama.arrange(
                self.shape,
                tensors.Tensors(paths, self._quantized()).read,
                bool(self._config.get("tie_word_embeddings")),
                _weight_type(team, self._bfloat16),
            )
        return [llama.placed(weights, device) for device in team]

    def framed(self, message: str, *, chat: bool) -> str:
        """Applies the chat template, if there is one; or else starts as the tokenizer would."""
        if chat and self._chat.templates:
            with self._reading():
                return self._chat.render(message)
        if self._chat.adds_start or self._tokenizer.encode("").ids:
            return self._chat.special_tokens.get("bos_token", "") + message
        return message

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a text."""
        return [
            int(token)
            for token in self._tokenizer.encode(text, add_special_tokens=False).ids
        ]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([*tokens])

    def _known_tokens(self, text: str) -> list[int]:
        # A tokenizer may have added tokens, such as <pad>, that the model has no row for.
        return [token for token in self.encode(text) if token < self.size]

    def teachers(self, prompt: Prompt, records: Sequence[str]) -> Teachers:
        """Returns a teacher for each text, cut to one limit whatever the others hold.

        Each prompt is tokenized whole. Public text alone decides the shared start and the limit.
        """
        # A teacher without records needs a token to continue from.
        after = prompt.after if self.encode(prompt.after) else "\n"
        before = self._known_tokens(prompt.before)
        public = self._known_tokens(prompt.before + after)
        shared = shared_length(before[:-_SEAM], public)
        if len(public) + prompt.record_tokens + prompt.max_tokens > self.shape.context:
            raise errors.SettingsError(
                f"The prompt and the text pass the model's {self.shape.context} tokens."
            )

        def rest_with(text: str) -> list[int]:
            whole = self._known_tokens(prompt.before + text + after)
            if whole[:shared] != before[:shared]:  # A merge has reached past the seam.
                whole = before + self._known_tokens(text + after)
            return whole[shared:]

        length = len(public) - shared + prompt.record_tokens
        characters = prompt.record_tokens * _CHARACTERS_PER_TOKEN
        prompts = [_fitted(rest_with, text[:characters], length) for text in records]
        return LlamaTeachers(
            self.shape,
            self._copies,
            before[:shared],
            prompts,
            length,
            prompt.max_tokens,
        )
