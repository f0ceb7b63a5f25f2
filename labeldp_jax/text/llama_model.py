"""A Llama model from a Hugging Face name or a folder, as a `LanguageModel`."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors

from labeldp_jax import errors
from labeldp_jax.models import llama
from labeldp_jax.storage import hub
from labeldp_jax.text.language_models import Prompt, Teachers

_SMALL_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_TOKENS_PER_CHUNK = 24_000
_CHARACTERS_PER_TOKEN = (
    64  # More text than this for each token that fits is not tokenized.
)


class LlamaModel:
    """Reads the configuration at once, and the weights when they are first needed.

    Args:
      name: A folder with config.json, tokenizer.json and .safetensors files, or the name
        of such a model on the Hugging Face hub.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        modules = "tokenizers", "huggingface_hub", "jinja2"
        hub.require("Language models", "text", *modules)
        self._name = name
        with self._reading():
            folder = hub.folder(self._name, _SMALL_FILES)
            self._config = json.loads((folder / "config.json").read_bytes())
            self.shape = llama.Shape.of(self._config)
            described = (folder / "tokenizer.json").read_text("utf8")
            self._tokenizer = hub.tokenizer(described)
            settings, template = (
                folder / "tokenizer_config.json",
                folder / "chat_template.jinja",
            )
            self._settings = (
                json.loads(settings.read_bytes()) if settings.exists() else {}
            )
            self._template = (
                template.read_text("utf8")
                if template.exists()
                else self._settings.get("chat_template")
            )
        self.size = self.shape.vocabulary
        self.ends = tuple(
            token
            for token in np.ravel(self._config.get("eos_token_id")).tolist()
            if token is not None
        )

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return hub.reading(
            self._name, "config.json, tokenizer.json and .safetensors files"
        )

    @functools.cached_property
    def weights(self) -> llama.Weights:
        with self._reading(), contextlib.ExitStack() as stack:
            paths = hub.folder(self._name, ["model*.safetensors"]).glob("*.safetensors")
            opened = [
                stack.enter_context(safetensors.safe_open(path, "numpy"))
                for path in paths
            ]
            homes = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
            is_tied = bool(self._config.get("tie_word_embeddings"))
            return llama.arrange(
                self.shape, lambda name: homes[name].get_tensor(name), is_tied
            )

    def _special(self, name: str) -> str:
        token = self._settings.get(name) or ""
        return token["content"] if isinstance(token, dict) else token

    def framed(self, message: str, *, chat: bool) -> str:
        """Applies the chat template, if there is one; or else starts as the tokenizer would."""
        if not (chat and isinstance(self._template, str)):
            starts = (
                self._settings.get("add_bos_token")
                or len(self._tokenizer.encode("").ids) > 0
            )
            return self._special("bos_token") + message if starts else message
        from jinja2 import sandbox

        with self._reading():
            template = sandbox.ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True
            ).from_string(self._template)
            specials = {
                name: self._special(name) for name in ("bos_token", "eos_token")
            }
            return template.render(
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                **specials,
            )

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a text."""
        return [
            int(token)
            for token in self._tokenizer.encode(text, add_special_tokens=False).ids
        ]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([*tokens])

    def teachers(self, prompt: Prompt, records: Sequence[str]) -> Teachers:
        """Each teacher's records are cut to the same limit, whatever the others hold."""
        before, after = self.encode(prompt.before), self.encode(prompt.after)
        if not after:  # A teacher without records needs a token to continue from.
            after = self.encode("\n")
        length, most = prompt.record_tokens + len(after), prompt.record_tokens
        if len(before) + length + prompt.max_tokens > self.shape.context:
            raise errors.SettingsError(
                f"The prompt and the text pass the model's {self.shape.context} tokens."
            )
        own = [
            self.encode(text[: most * _CHARACTERS_PER_TOKEN])[:most] + after
            for text in records
        ]
        prefix = llama.read_prefix(self.shape, self.weights, before)
        size = math.ceil(len(own) / math.ceil(len(own) * length / _TOKENS_PER_CHUNK))
        read = [
            llama.read_prompts(
                self.shape,
                self.weights,
                prefix,
                own[i : i + size],
                length,
                prompt.max_tokens,
            )
            for i in range(0, len(own), size)
        ]
        first, states = [logits for logits, _ in read], [state for _, state in read]
        cached: list[int] = []

        def logits(response: Sequence[int]) -> list[Any]:
            found, known = first, max(len(response) - 1, 0)
            known *= cached[:known] == [*response[:known]]
            for place in range(known, len(response)):
                found = []
                for index, state in enumerate(states):
                    tokens = np.full((len(state.padding), 1), response[place])
                    part, states[index] = llama.extend(
                        self.shape, self.weights, state, tokens, length + place
                    )
                    found.append(part)
            cached[:] = response
            return found

        return logits
