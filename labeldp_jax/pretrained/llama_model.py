"""A Llama model from a Hugging Face name or a folder, as a `LanguageModel`."""

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from labeldp_jax import errors
from labeldp_jax.methods.hot_pate.language_models import Prompt, Teachers
from labeldp_jax.models import llama
from labeldp_jax.pretrained import chat
from labeldp_jax.pretrained.llama_teachers import LlamaTeachers
from labeldp_jax.runtime import devices
from labeldp_jax.storage import hub, tensors

_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", *chat.FILES]
# More text than this for each token that fits is not tokenized.
_CHARACTERS_PER_TOKEN = 64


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

    def _record_tokens(self, text: str, max_tokens: int) -> list[int]:
        """Returns a teacher's tokens. It never raises, since that would reveal a record."""
        try:
            tokens = self.encode(text[: max_tokens * _CHARACTERS_PER_TOKEN])
        except Exception:  # What a tokenizer without an unknown token raises.
            return []
        # A tokenizer may have added tokens, such as <pad>, that the model has no row for.
        return [token for token in tokens if token < self.size][:max_tokens]

    def teachers(self, prompt: Prompt, records: Sequence[str]) -> Teachers:
        """Returns a teacher for each text, cut to one limit whatever the others hold."""
        before, after = self.encode(prompt.before), self.encode(prompt.after)
        if not after:  # A teacher without records needs a token to continue from.
            after = self.encode("\n")
        length = prompt.record_tokens + len(after)
        if len(before) + length + prompt.max_tokens > self.shape.context:
            raise errors.SettingsError(
                f"The prompt and the text pass the model's {self.shape.context} tokens."
            )
        prompts = [
            self._record_tokens(text, prompt.record_tokens) + after for text in records
        ]
        return LlamaTeachers(
            self.shape, self._copies, before, prompts, length, prompt.max_tokens
        )
