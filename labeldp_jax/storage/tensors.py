"""Safetensors checkpoints: a published model's weights, whole or in shards."""

import glob
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors

from labeldp_jax.storage import hub

_INDEX = "model.safetensors.index.json"
_NUMBERED = "model-*-of-*.safetensors"
_WHOLE = "model.safetensors"
_FLOATS = ("F16", "BF16", "F32", "F64")


def is_quantized(config: Mapping[str, object]) -> bool:
    """Tells whether a config.json says that its weights need scales to be read."""
    return bool(config.get("quantization_config") or config.get("quantization"))


def _shards(folder: Path) -> list[str]:
    """Returns the names of the files that the index lists, if there is one."""
    index = hub.settings(folder, _INDEX)
    names = sorted(set(index["weight_map"].values())) if index else []
    if any(Path(name).name != name for name in names):
        raise ValueError(f"{_INDEX} names a file in another folder")
    return names


def files(fetch: Callable[[list[str]], Path]) -> list[Path]:
    """Returns the files that hold the weights, and none that only lies beside them.

    Args:
      fetch: Returns the model's folder, with at least the files that match some patterns.
    """
    # The hub warns if no file matches, and every model has a config.json.
    if shards := _shards(fetch(["config.json", _INDEX])):
        folder = fetch([*map(glob.escape, shards)])
        listed = [folder / name for name in shards]
        # Saving a model whole over its shards can leave their index behind.
        if any(path.exists() for path in listed):
            return listed
    folder = fetch([_WHOLE])
    if (folder / _WHOLE).exists():
        return [folder / _WHOLE]
    numbered = sorted(fetch(["config.json", _NUMBERED]).glob(_NUMBERED))
    others = [*folder.glob("*.safetensors")]
    if not numbered and len(others) != 1:
        raise FileNotFoundError(f"it has no {_WHOLE}")
    return numbered or others


class Tensors:
    """The tensors of some files, each read when it is asked for.

    Args:
      refusal: What to raise for a tensor of integers or of 8 bits, which is quantized.
      rename: Maps a stored name to the name that `read` takes.
    """

    def __init__(
        self,
        paths: list[Path],
        refusal: Exception,
        rename: Callable[[str], str] = str,
    ) -> None:
        self._refusal = refusal
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in paths:
            with safetensors.safe_open(path, "numpy") as file:
                names = file.keys()
            self._locations |= {rename(name): (path, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor in the type in which it is stored."""
        if name not in self:
            raise LookupError(f"its weights lack {name}")
        path, stored = self._locations[name]
        with safetensors.safe_open(path, "numpy") as file:
            if file.get_slice(stored).get_dtype() not in _FLOATS:
                raise self._refusal
            return file.get_tensor(stored)
