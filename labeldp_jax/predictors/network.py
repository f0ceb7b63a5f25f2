"""Predictors: a fitted encoder followed by a trained network, and mixtures of those."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from labeldp_jax import array_ops
from labeldp_jax._exports import Deferred
from labeldp_jax.base import Cache, Json
from labeldp_jax.labels.families import Array
from labeldp_jax.predictors import encoders, links
from labeldp_jax.predictors.encoders import NumpyEncoder
from labeldp_jax.predictors.models import KINDS, NumpyModel
from labeldp_jax.runtime import forks

if TYPE_CHECKING:
    import chex
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    from scipy import sparse

    from labeldp_jax import features, models, training
else:
    chex = Deferred("chex")
    nn = Deferred("flax.linen")
    jax = Deferred("jax")
    jnp = Deferred("jax.numpy")
    sparse = Deferred("scipy.sparse")
    features = Deferred("labeldp_jax.features")
    models = Deferred("labeldp_jax.models")
    training = Deferred("labeldp_jax.training")


SparseRows: TypeAlias = "sparse.csr_array | None"

_ROWS_PER_CHUNK = 16_384
_VALUES_PER_CHUNK = 2**25


def _has_numpy_form(description: Json) -> bool:
    return (
        description["encoder"] in encoders.KINDS
        and description["model"]["kind"] in KINDS
    )


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns log-probabilities. SciPy's function would double the time that loading takes."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """Maps raw features to logits.

    Attributes:
      sparse_weights: [sparse features, classes]: what a table's ids and n-grams add to the logits.
      link: What turns those into the output for a number, if they are not that.
    """

    encoder: features.Encoder | NumpyEncoder
    model: nn.Module | NumpyModel
    variables: dict[str, Any] = dataclasses.field(repr=False)
    sparse_weights: np.ndarray | None = dataclasses.field(default=None, repr=False)
    link: links.Link | None = None

    @property
    def joined_width(self) -> int:
        """The number of columns that `joined` adds."""
        return 0 if self.sparse_weights is None else self.sparse_weights.shape[1]

    @property
    def needs_jax(self) -> bool:
        return not isinstance(self.model, NumpyModel)

    @property
    def module(self) -> nn.Module:
        """The model as a flax module."""
        if isinstance(self.model, NumpyModel):
            return models.restore(self._described_model)
        return self.model

    @property
    def _described_model(self) -> Json:
        if isinstance(self.model, NumpyModel):
            return self.model._asdict()
        return models.describe(self.model)

    def in_numpy(self) -> Self:
        """Returns a network that predicts with NumPy alone, if its encoder and model can."""
        if not _has_numpy_form(self.describe()):
            return self
        return dataclasses.replace(
            self,
            encoder=NumpyEncoder(self.encoder.kind, self.encoder.arrays),
            model=NumpyModel(**self._described_model),
            variables=jax.tree.map(np.asarray, self.variables),
        )

    def joined(self, x: np.ndarray, sparse_x: SparseRows) -> np.ndarray:
        """Returns `x`, followed by what `sparse_x` add to each logit if the model reads them."""
        if self.sparse_weights is None or sparse_x is None:
            return x
        return np.hstack([x, sparse_x @ self.sparse_weights], dtype=np.float32)

    def _parted(self, x: Array) -> tuple[Array, Array | float]:
        """Undoes `joined`."""
        if not self.joined_width:
            return x, 0.0
        return x[:, : -self.joined_width], x[:, -self.joined_width :]

    def _linked(self, outputs: Array) -> Array:
        return outputs if self.link is None else self.link(outputs)

    def logits(
        self, x: np.ndarray, sparse_x: SparseRows = None, *, cache: Cache | None = None
    ) -> np.ndarray:
        """Returns [rows, classes]. Without `sparse_x`, the rows must be `joined` already."""
        size = min(max(_VALUES_PER_CHUNK // x[0].size, 1), _ROWS_PER_CHUNK)
        parts = []
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            chunk = self.joined(x[rows], None if sparse_x is None else sparse_x[rows])
            dense, added = self._parted(chunk)
            encoded = self.encoder(dense, cache=cache)
            if isinstance(self.model, NumpyModel):
                logits = self.model.logits(self.variables, encoded)
            else:
                logits = training.predict_logits(self.model, self.variables, encoded)
            parts.append(self._linked(logits + added))
        return np.concatenate(parts)

    def apply(self, params: chex.ArrayTree, x: jax.Array) -> jax.Array:
        """Returns the logits of one `joined` batch under other parameters. Pure."""
        x, added = self._parted(x)
        encoded = self.encoder.traced(jax.tree.map(jnp.asarray, self.encoder.arrays), x)
        variables = {**self.variables, "params": params}
        return self._linked(
            training.eval_logits(self.module, variables, encoded) + added
        )

    def describe(self) -> dict[str, Any]:
        """Returns the JSON half of the stored form."""
        link = {} if self.link is None else {"link": links.describe(self.link)}
        return {
            "encoder": self.encoder.kind,
            "model": self._described_model,
            **link,
        }

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the array half of the stored form."""
        return array_ops.flatten(
            {
                "encoder": self.encoder.arrays,
                "model": self.variables,
                "terms": self.sparse_weights,
            }
        )

    @classmethod
    def restore(
        cls,
        description: dict[str, Any],
        arrays: dict[str, np.ndarray],
        example: np.ndarray,
        own: nn.Module | None,
    ) -> Network:
        """Rebuilds a network from both halves and one row of input."""
        fitted = description["encoder"], array_ops.under(arrays, "encoder")
        stored = array_ops.under(arrays, "model")
        link = links.restore(description["link"]) if "link" in description else None
        if _has_numpy_form(description):
            parts = NumpyEncoder(*fitted), NumpyModel(**description["model"])
            return cls(*parts, array_ops.nested(stored), arrays.get("terms"), link)
        forks.check_jax_runs()
        encoder = features.Encoder(*fitted)
        model = models.restore(description["model"], own)
        if description["model"]["kind"] == "additive":
            # Fitting has sized its variables.
            return cls(
                encoder, model, array_ops.nested(stored), arrays.get("terms"), link
            )
        like = training.abstract_variables(model, encoder.output(example))[0]
        return cls(encoder, model, array_ops.unflatten(like, stored), link=link)


@dataclasses.dataclass(frozen=True, eq=False)
class PairNetwork(Network):
    """Maps [rows, 2, ...] of items to their rewards, which are the logits of a preference.

    Each side takes a pass of its own, so swapping the sides swaps the logits exactly.
    """

    @property
    def of_items(self) -> Network:
        """The network that gives one item its reward."""
        return Network(self.encoder, self.model, self.variables, self.sparse_weights)

    def joined(self, x: np.ndarray, sparse_x: SparseRows) -> np.ndarray:
        if self.sparse_weights is None or sparse_x is None:
            return x
        items = x.reshape(2 * len(x), -1)
        joined = self.of_items.joined(items, sparse_x.reshape((len(items), -1)).tocsr())
        return joined.reshape(len(x), 2, -1)

    def logits(
        self, x: np.ndarray, sparse_x: SparseRows = None, *, cache: Cache | None = None
    ) -> np.ndarray:
        x = self.joined(np.asarray(x), sparse_x)
        return np.hstack([self.of_items.logits(x[:, i], cache=cache) for i in (0, 1)])

    def apply(self, params: chex.ArrayTree, x: jax.Array) -> jax.Array:
        return jnp.hstack([self.of_items.apply(params, x[:, i]) for i in (0, 1)])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"paired": True}

    @classmethod
    def restore(
        cls,
        description: dict[str, Any],
        arrays: dict[str, np.ndarray],
        example: np.ndarray,
        own: nn.Module | None,
    ) -> Network:
        return super().restore(description, arrays, example[:, 0], own)


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """A weighted average of networks' probabilities, or of their one output.

    A network that reads sparse features stands alone.
    """

    networks: tuple[Network, ...]
    weights: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, networks: Sequence[Network], weights: Sequence[float]) -> Mixture:
        """Returns the mixture of those networks that have any weight."""
        kept = [pair for pair in zip(networks, weights, strict=True) if pair[1]]
        return cls(*zip(*kept, strict=True))

    @property
    def needs_jax(self) -> bool:
        return any(network.needs_jax for network in self.networks)

    def in_numpy(self) -> Mixture:
        """Returns it with each network `in_numpy`."""
        return Mixture(tuple(n.in_numpy() for n in self.networks), self.weights)

    def input_shape(self, dense: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of a `joined` row, for dense features of the shape `dense`."""
        return (*dense[:-1], dense[-1] + self.networks[0].joined_width)

    def joined(self, x: np.ndarray, sparse_x: SparseRows) -> np.ndarray:
        """Returns rows that hold all that the model reads, as `Network.joined` does."""
        return self.networks[0].joined(x, sparse_x)

    def logits(
        self, x: np.ndarray, sparse_x: SparseRows = None, *, cache: Cache | None = None
    ) -> np.ndarray:
        """Returns [rows, classes] of log-probabilities, or [rows, 1] of outputs."""
        return mix(
            [n.logits(x, sparse_x, cache=cache) for n in self.networks], self.weights
        )

    @property
    def params(self) -> chex.ArrayTree:
        """The parameters of the only network, or a tuple with those of each."""
        each = tuple(network.variables["params"] for network in self.networks)
        return each[0] if len(each) == 1 else each

    def apply(self, params: Any, x: jax.Array) -> jax.Array:
        """Returns the log-probabilities of one batch under other `params`. Pure."""
        each = (params,) if len(self.networks) == 1 else params
        logits = [n.apply(own, x) for n, own in zip(self.networks, each, strict=True)]
        if logits[0].shape[1] == 1:
            return jnp.tensordot(jnp.array(self.weights), jnp.stack(logits), 1)
        parts = [
            jax.nn.log_softmax(own) + math.log(weight)
            for own, weight in zip(logits, self.weights, strict=True)
        ]
        return functools.reduce(jnp.logaddexp, parts)

    def describe(self) -> list[dict[str, Any]]:
        """Returns the JSON half of the stored form."""
        pairs = zip(self.networks, self.weights, strict=True)
        return [{"weight": weight, **network.describe()} for network, weight in pairs]

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the array half of the stored form."""
        return array_ops.flatten([network.arrays() for network in self.networks])

    @classmethod
    def restore(
        cls,
        descriptions: list[dict[str, Any]],
        arrays: dict[str, np.ndarray],
        example: np.ndarray,
        own: nn.Module | None,
    ) -> Mixture:
        """Rebuilds a mixture from both halves and one row of input."""
        networks = (
            (PairNetwork if description.get("paired") else Network).restore(
                description, array_ops.under(arrays, str(index)), example, own
            )
            for index, description in enumerate(descriptions)
        )
        return cls(tuple(networks), tuple(d["weight"] for d in descriptions))


def mix(logits: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """Returns the log of the weighted mean of the softmaxes; of one output, that mean."""
    if logits[0].shape[1] == 1:
        return np.tensordot(weights, logits, 1)
    parts = [
        log_softmax(part) + math.log(weight)
        for part, weight in zip(logits, weights, strict=True)
        if weight > 0
    ]
    return functools.reduce(np.logaddexp, parts)
