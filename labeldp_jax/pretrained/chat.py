"""Chat templates, rendered as Hugging Face's transformers does."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from labeldp_jax import errors
from labeldp_jax.storage import hub

if TYPE_CHECKING:
    import jinja2
    import jinja2.parser

FILES = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


def _raise(message: str) -> NoReturn:
    raise errors.SettingsError(
        f"The model's chat template refuses the prompt ({message}). Use --no-chat."
    )


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Returns JSON without the escapes for HTML that Jinja's own filter adds."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compiled(source: str) -> "jinja2.Template":
    """Returns the template in Jinja's sandbox, since it is a stranger's code."""
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and adds none."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: "jinja2.parser.Parser") -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=_now)
    return environment.from_string(source)


def _special_tokens(settings: Mapping[str, object]) -> dict[str, str]:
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
        templates = (
            path.read_text("utf8") if path.exists() else settings.get("chat_template")
        )
        if isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
        elif isinstance(templates, str):
            templates = {"default": templates}
        adds_start = bool(settings.get("add_bos_token"))
        return cls(templates or {}, _special_tokens(settings), adds_start)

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
