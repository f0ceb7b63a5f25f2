"""What a run that an earlier version began must keep, so that it finishes on its stored noise."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax import mechanisms
from labeldp_jax.app.run.store import stored_identity
from labeldp_jax.runtime import hosts
from labeldp_jax.storage import files

# The method that `auto` had chosen, by a release that only its plan names.
_METHOD_OF_RELEASE = {
    "release": "subset",
    "sums": "label-sums",
    "counts": "cluster-counts",
    "counts-1": "staged-counts",
}


class Begun(NamedTuple):
    """What an earlier attempt at a run committed it to, which may be another version's choice.

    Attributes:
      releases: The names that its plan declared.
      noise: The description of each release that it began to draw.
    """

    releases: tuple[str, ...] = ()
    noise: Mapping[str, Mapping[str, Any]] = {}

    @property
    def method(self) -> str | None:
        """The method that `auto` chose for classes, if the run has begun."""
        named = (
            name
            for release, name in _METHOD_OF_RELEASE.items()
            if release in self.releases
        )
        return next(named, None)

    @property
    def counter(self) -> type[mechanisms.ClusterCounts] | None:
        """`ClusterCounts`, if the run has those. Version 0.1 used them for two classes too."""
        name = self.noise.get("counts", {}).get("name")
        return mechanisms.ClusterCounts if name == "ClusterCounts" else None

    @property
    def randomizes_held_out(self) -> bool:
        """Whether a central method randomizes its held-out labels, as in version 0.1."""
        return "validation" in self.releases

    def at_least(self, release: str, field: str, scale: float) -> float:
        """Returns `scale`, or the larger scale of noise that `release` was begun with."""
        return max(scale, self.noise.get(release, {}).get(field, scale))


def held_out_in_0_1(rows: int, subset: mechanisms.SubsetSelection) -> float:
    """Returns the share of `rows` that a central method of version 0.1 held out by default."""
    held_out = int(0.03 * rows)
    true, other = subset.rates
    margin = 1.96 * 0.5 / (true - other) / math.sqrt(max(held_out, 1))
    return 0.03 if margin <= 0.1 and held_out >= 100 else 0.0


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
