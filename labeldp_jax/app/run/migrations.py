"""What a run that an earlier version began must keep, so that it finishes on its stored noise."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax import mechanisms
from labeldp_jax.app.run.store import stored_identity
from labeldp_jax.base import Json
from labeldp_jax.runtime import hosts
from labeldp_jax.storage import files

# The method that `auto` had chosen, by a release that only its plan names.
_METHOD_OF_RELEASE = {
    "release": "subset",
    "sums": "label-sums",
    "counts": "cluster-counts",
    "counts-1": "staged-counts",
}

PLANS = 2
"""The version of the rules by which a run holds rows out and shares its epsilon."""


class Begun(NamedTuple):
    """What an earlier attempt at a run committed it to, which may be another version's choice.

    Attributes:
      releases: The names that its plan declared.
      noise: The description of each release that it began to draw.
      is_of_first_plans: Whether it was begun before its folder named the version of the `PLANS`.
    """

    releases: tuple[str, ...] = ()
    noise: Mapping[str, Mapping[str, Any]] = {}
    is_of_first_plans: bool = False

    @property
    def identity(self) -> dict[str, int]:
        """What the run's identity says of its plans."""
        return {} if self.is_of_first_plans else {"plans": PLANS}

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


def held_out_for_sums(rows: int, sums: mechanisms.Sums, begun: Begun) -> float:
    """Returns the share of `rows` that a central method of the first plans held out by default."""
    fraction = min(max(1000 / rows, 0.03), 0.05)
    says_enough = int(fraction * rows) >= max(30, math.sqrt(sums.variance) / 0.1)
    return fraction if says_enough and begun.method != "staged-counts" else 0.0


def begun(folder: Path | None) -> Begun:
    """Reads the leader's private folder, on every host. The result holds no label or noise."""

    def read() -> files.Arrays | None:
        if folder is None or (identity := stored_identity(folder)) is None:
            return None
        noise = {name: about(folder, name) for name in identity.get("releases") or ()}
        found = {"noise": noise, "is_of_first_plans": "plans" not in identity}
        return {"json": np.frombuffer(json.dumps(found).encode(), np.uint8)}

    def about(folder: Path, release: str) -> Json:
        path = folder / f"{release}-about.safetensors"
        return (
            json.loads(files.read_arrays(path)["value"].tobytes())
            if path.exists()
            else {}
        )

    if (stored := hosts.by_leader(read)) is None:
        return Begun()
    found = json.loads(stored["json"].tobytes())
    return Begun(tuple(sorted(found["noise"])), **found)
