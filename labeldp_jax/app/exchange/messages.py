"""Requests and their answers, as files. A request is a stranger's, so all of it is checked."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labeldp_jax import array_ops, errors, mechanisms, storage
from labeldp_jax.base import Arrays, Json
from labeldp_jax.methods.banded_sums import TERMS, BagTerms
from labeldp_jax.methods.cluster_counts import counter_for

COUNTS, COUNTS_ABOVE_ZERO = "counts", "counts above zero"

_MAX_QUERIES = 8
_MAX_EPSILON = 1e4
_MAX_COUNTS, _MAX_SUMS = 10**8, 10**6


@dataclass(frozen=True, eq=False)
class Query:
    """One release that is asked for: a noisy total of the labels in each bag.

    Attributes:
      kind: `COUNTS`, `COUNTS_ABOVE_ZERO`, or for sums one of `TERMS`.
      ids: uint64[rows] of hashes, sorted, so that their order says nothing.
      bags: int32[rows].
      lows: float64[bags]; with `width`, the interval to which a bag's labels are clipped.
    """

    kind: str
    epsilon: float
    ids: np.ndarray
    bags: np.ndarray
    lows: np.ndarray
    width: float = 1.0

    @property
    def about(self) -> Json:
        return {"kind": self.kind, "epsilon": self.epsilon, "width": self.width}

    @property
    def arrays(self) -> Arrays:
        return {"ids": self.ids, "bags": self.bags, "lows": self.lows}

    @functools.cached_property
    def digest(self) -> str:
        return array_ops.checksum(self.arrays | {"about": _as_bytes(self.about)})

    @property
    def terms(self) -> BagTerms:
        return BagTerms(self.kind, self.bags, self.lows, self.width)

    def mechanism(
        self, num_classes: int
    ) -> mechanisms.ClusterCounts | mechanisms.BoundedSums:
        """Returns what answers it. Only the epsilon and the bags are the request's to choose."""
        if self.kind in TERMS:
            return mechanisms.BoundedSums(epsilon=self.epsilon)
        classes = num_classes if self.kind == COUNTS else 2
        return counter_for(self.epsilon, classes, self.bags)

    def fault(self, num_classes: int | None) -> str | None:
        """Returns what is wrong with it, for labels of so many classes or for numbers."""
        kinds = (COUNTS_ABOVE_ZERO, *TERMS) if num_classes is None else (COUNTS,)
        if self.kind not in kinds:
            return "asks for something that these labels do not have"
        numbers = self.epsilon, self.width
        if not all(type(n) is float and 0 < n <= _MAX_EPSILON for n in numbers):
            return "has an epsilon or a width that is no usable number"
        types = [(array.dtype.name, array.ndim) for array in self.arrays.values()]
        if types != [("uint64", 1), ("int32", 1), ("float64", 1)]:
            return "has arrays of the wrong type"
        if not 0 < len(self.ids) == len(self.bags) or not np.isfinite(self.lows).all():
            return "lacks a bag for each id, or an interval for each bag"
        if (self.ids[1:] <= self.ids[:-1]).any():
            return "has an id twice, or out of order"
        count = len(self.lows)
        if self.bags.min() < 0 or not self.bags.max() + 1 == count <= len(self.ids):
            return "numbers its bags wrongly"
        most = _MAX_SUMS if self.kind in TERMS else _MAX_COUNTS // (num_classes or 2)
        return f"has more than {most:,} bags" if count > most else None


class Request(NamedTuple):
    """The queries of one round.

    Attributes:
      labels: The `classes` in the order of the counts, or the `range`.
    """

    labels: Json
    queries: tuple[Query, ...]

    def digest_of(self, query: Query) -> str:
        """Returns the name of a query's release in the answer."""
        return array_ops.digest(_as_bytes([self.labels, query.digest]))

    @property
    def digest(self) -> str:
        return array_ops.digest(_as_bytes([*map(self.digest_of, self.queries)]))

    def path(self, folder: Path, kind: str) -> Path:
        """Returns where the "request" or the "answer" lies."""
        return path_of(folder, kind, self.digest)

    def write(self, folder: Path) -> Path:
        """Writes the request into `folder`, and returns its path."""
        about = {"labels": self.labels, "queries": [q.about for q in self.queries]}
        arrays = array_ops.flatten([query.arrays for query in self.queries])
        _write(path := self.path(folder, "request"), "request", about, arrays)
        return path

    @classmethod
    def read(cls, path: Path) -> "Request":
        """Reads a request, and raises unless it is well formed."""
        about, arrays = _read(path, "request")
        try:
            listed, labels = about["queries"], about["labels"]
            if not 0 < len(listed) <= _MAX_QUERIES:
                raise ValueError(f"needs from 1 to {_MAX_QUERIES} queries")
            queries = tuple(
                Query(**(fields | array_ops.under(arrays, str(place))))
                for place, fields in enumerate(listed)
            )
            classes = labels.get("classes")
            for query in queries:
                if fault := query.fault(None if classes is None else len(classes)):
                    raise ValueError(fault)
        except ValueError as error:
            raise errors.DataError(f"The request {path} {error}.") from None
        except (AttributeError, KeyError, TypeError):
            raise errors.DataError(
                f"The request {path} lacks some of its parts."
            ) from None
        return cls(labels, queries)


class Answer(NamedTuple):
    """The release of each query, by `Request.digest_of`, and whether its noise was secret."""

    releases: Arrays
    secret_noise: bool

    def write(self, path: Path, *, private: bool = False) -> None:
        about = {"secret_noise": self.secret_noise}
        _write(path, "answer", about, self.releases, private=private)

    @classmethod
    def read(cls, path: Path) -> "Answer":
        about, releases = _read(path, "answer")
        return cls(releases, about.get("secret_noise") is True)


def path_of(folder: Path, kind: str, digest: str) -> Path:
    """Returns where the "request" or the "answer" with this digest lies."""
    return folder / f"{kind}-{digest[:16]}.safetensors"


def answers(folder: Path) -> Iterator[Answer]:
    """Yields the answers that lie in a folder."""
    return map(Answer.read, sorted(folder.glob("answer-*.safetensors")))


def unanswered(folder: Path) -> list[Path]:
    """Returns the requests in a folder that have no answer beside them."""
    return [
        path
        for path in sorted(folder.glob("request-*.safetensors"))
        if not path.with_name(path.name.replace("request", "answer", 1)).exists()
    ]


def _as_bytes(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value, sort_keys=True).encode(), np.uint8)


def _write(
    path: Path,
    kind: str,
    about: Json,
    arrays: Mapping[str, np.ndarray],
    *,
    private: bool = False,
) -> None:
    content = {**arrays, "about": _as_bytes(storage.header(kind) | about)}
    storage.write_arrays(path, content, private=private)


def _read(path: Path, kind: str) -> tuple[Json, Arrays]:
    arrays = storage.read_arrays(path)
    text = arrays.pop("about", np.zeros(0)).tobytes()
    return storage.parse_json(text, path, kind), arrays
