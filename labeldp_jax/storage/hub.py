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


def require(what: str, extra: str, *modules: str) -> None:
    """Raises unless the `modules` of an extra are installed."""
    if not all(map(importlib.util.find_spec, modules)):
        raise errors.SettingsError(
            f"{what} need the extra labeldp-jax[{extra}]. Install it."
        )


@contextlib.contextmanager
def reading(name: Name, files: str) -> Iterator[None]:
    """Turns any failure into one that says which `files` a model's folder must have."""
    try:
        yield
    except errors.LabelDPError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower.
        cause = str(error).strip().partition("\n")[0][:160]
        raise errors.StorageError(
            f"Cannot load the model {name} ({cause}). Give a Hugging Face name, or a "
            f"folder with {files}."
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
