"""The Hugging Face hub: finds a published model's files there, or in a folder."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labeldp_jax import errors

Name = str | os.PathLike[str]

_REFUSALS = (401, 403, 404)  # The hub answers 404 for a private model too.
_LOG_IN = (
    "If the model is gated or private, ask for access on its page, and then log in with "
    "`hf auth login` or set HF_TOKEN."
)


def require(what: str, extra: str, *modules: str) -> None:
    """Raises unless the `modules` of an extra are installed."""
    if not all(map(importlib.util.find_spec, modules)):
        raise errors.SettingsError(
            f"{what} need the extra labeldp-jax[{extra}]. Install it."
        )


def _hub_answer(error: BaseException | None) -> tuple[int, str] | None:
    """Returns the HTTP status and the reason, if an answer of the hub caused the error."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None:
        return _hub_answer(error.__cause__)
    # The client's first line has only the status and the id of the request.
    lines = [line for line in str(error).splitlines() if line.strip()]
    reason = getattr(error, "server_message", None) or " ".join(lines[1:] or lines)
    return status, errors.printable(" ".join(reason.split())[:300].rstrip("."))


@contextlib.contextmanager
def reading(name: Name, files: str) -> Iterator[None]:
    """Turns any failure into one that says which `files` a model's folder must have."""
    try:
        yield
    except errors.LabelDPError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower.
        cause = str(error).strip().partition("\n")[0][:160]
        remedy = f"Give a Hugging Face name, or a folder with {files}."
        if answer := _hub_answer(error):
            status, reason = answer
            cause = f"the hub answered {status}: {reason}"
            if status in _REFUSALS:
                remedy += f" {_LOG_IN}"
        raise errors.StorageError(
            f"Cannot load the model {name} ({cause}). {remedy}"
        ) from error


def folder(
    name: Name,
    patterns: list[str],
    *,
    revision: str | None = None,
    may_download: bool = True,
) -> Path:
    """Returns the local folder `name`, or else a snapshot of the hub's files that match."""
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    snapshot = huggingface_hub.snapshot_download(
        str(name),
        allow_patterns=patterns,
        revision=revision,
        local_files_only=not may_download,
    )
    return Path(snapshot)


def settings(folder: Path, name: str) -> Any:
    """Returns the content of one of a model's JSON files, or None if there is no such file."""
    path = folder / name
    return json.loads(path.read_bytes()) if path.exists() else None


def tokenizer(tokenizer_json: str) -> Any:
    """Returns the tokenizer that a tokenizer.json with this content describes."""
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
    # From version 1, tokenizers must be compiled.
    return loaded.compile() if hasattr(loaded, "compile") else loaded
