"""What a run that an earlier version began must keep, so that it finishes on its stored noise."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax.app.run.store import stored_identity
from labeldp_jax.runtime import hosts
from labeldp_jax.storage import files


class Begun(NamedTuple):
    """What an earlier attempt at a run committed it to, which may be another version's choice.

    Attributes:
      releases: The names that its plan declared.
      noise: The description of each release that it began to draw.
    """

    releases: tuple[str, ...] = ()
    noise: Mapping[str, Mapping[str, Any]] = {}

    def at_least(self, release: str, field: str, scale: float) -> float:
        """Returns `scale`, or the larger scale of noise that `release` was begun with."""
        return max(scale, self.noise.get(release, {}).get(field, scale))


def begun(folder: Path | None) -> Begun:
    """Reads the leader's private folder, on every host. It holds no label or noise."""

    def read() -> files.Arrays | None:
        if folder is None or (identity := stored_identity(folder)) is None:
            return None
        paths = {
            n: folder / f"{n}-about.safetensors" for n in identity.get("releases") or ()
        }
        unknown = np.frombuffer(b"{}", np.uint8)
        return {
            name: files.read_arrays(path)["value"] if path.exists() else unknown
            for name, path in paths.items()
        }

    texts = hosts.by_leader(read) or {}
    noise = {name: json.loads(text.tobytes()) for name, text in texts.items()}
    return Begun(tuple(sorted(noise)), noise)
