"""What every featurizer provides, and how several chain."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Encode = Callable[[Any], np.ndarray]
"""Maps a table, images or an array to an array, each row on its own."""


class Featurizer(Protocol):
    """The protocol of a feature extractor, whose `fit` returns a function that encodes rows.

    It sees no label, so under label differential privacy it costs no epsilon.
    """

    @property
    def reads_data(self) -> bool:
        """Whether `fit` learns from its rows, which must then be public."""

    def fit(self, x: Any) -> Encode:
        """Returns the encoder for the public rows `x`."""


@dataclasses.dataclass(frozen=True)
class _Encoders:
    parts: tuple[Encode, ...]

    def __call__(self, x: Any) -> np.ndarray:
        for encode in self.parts:
            x = encode(x)
        return x


@dataclasses.dataclass(frozen=True)
class _Chain:
    parts: tuple[Featurizer, ...]

    @property
    def reads_data(self) -> bool:
        return any(part.reads_data for part in self.parts)

    def fit(self, x: Any) -> Encode:
        encoders = [self.parts[0].fit(x)]
        for part in self.parts[1:]:
            x = encoders[-1](x)
            encoders.append(part.fit(x))
        return _Encoders(tuple(encoders))


def chain(first: Featurizer, *others: Featurizer) -> Featurizer:
    """Joins featurizers into a pipeline, in which each is fitted to the output of the one before.

    >>> import pyarrow as pa
    >>> from labeldp_jax.features import Columns, featurizer
    >>> table = pa.table({"age": [20, 40], "ill": ["no", "yes"]})
    >>> encode = chain(Columns(ignore=["ill"]), featurizer("standardize")).fit(table)
    >>> encode(table).tolist()
    [[-1.0], [1.0]]
    """
    return _Chain((first, *others))
