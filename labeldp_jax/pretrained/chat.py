"""Renders a model's chat template as Hugging Face's transformers does."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from labeldp_jax import errors
from labeldp_jax.storage import hub

FILES = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


def _raise(message: str) -> NoReturn:
    raise errors.SettingsError(
        f"The model's chat template refuses the prompt ({message}). Use --no-chat."
    )


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape the characters that HTML reserves."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compiled(source: str) -> Any:
    """A template is a stranger's code, so it runs in Jinja's sandbox."""
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and adds none."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=_now)
    return environment.from_string(source)


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class Chat(NamedTuple):
    """What a model's files say about framing a message.

    Attributes:
      templates: By name. A model's only template is called "default".
      special_tokens: Their texts, by names such as "bos_token".
      adds_start: Whether a plain text is to begin with "bos_token".
    """

    templates: dict[str, str]
    special_tokens: dict[str, str]
    adds_start: bool

    @classmethod
    def of(cls, folder: Path) -> "Chat":
        """Reads those of `FILES` that the folder has."""
        settings = hub.settings(folder, "tokenizer_config.json") or {}
        if "added_tokens_decoder" not in settings:  # The older layout.
            settings |= hub.settings(folder, "special_tokens_map.json") or {}
        path = folder / "chat_template.jinja"
        given = (
            path.read_text("utf8") if path.exists() else settings.get("chat_template")
        )
        if isinstance(given, list):
            given = {entry["name"]: entry["template"] for entry in given}
        elif isinstance(given, str):
            given = {"default": given}
        adds_start = bool(settings.get("add_bos_token"))
        return cls(given or {}, _special_tokens(settings), adds_start)

    def render(self, message: str) -> str:
        """Returns the prompt that asks the model to answer a user's message."""
        if "default" not in self.templates:
            raise errors.SettingsError(
                f"None of the model's chat templates ({', '.join(self.templates)}) is "
                "its default. Use --no-chat, and write the whole prompt in --template."
            )
        return _compiled(self.templates["default"]).render(
            messages=[{"role": "user", "content": message}],
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **self.special_tokens,
        )
