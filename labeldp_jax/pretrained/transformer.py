"""Transformer encoder layers, as pure functions of frozen weights."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def _swiglu(x: jax.Array) -> jax.Array:
    gate, value = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * value


def _gelu(x: jax.Array) -> jax.Array:
    return x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2


ACTIVATIONS = {
    "gelu": _gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "swiglu": _swiglu,
}


class Design(NamedTuple):
    """The settings of a transformer that cannot be read from its weights.

    Attributes:
      epsilon: What layer normalisation adds to the variance.
      normalises_first: Whether a layer normalises its inputs, as ViT does, or its sums.
    """

    heads: int
    epsilon: float
    activation: str
    normalises_first: bool


class Affine(NamedTuple):
    """A dense layer's [inputs, outputs] and bias, or a normalisation's scale and bias."""

    weight: ArrayLike
    bias: ArrayLike


class Layer(NamedTuple):
    """Attention and a two-layer perceptron."""

    query: Affine
    key: Affine
    value: Affine
    mixing: Affine
    first_norm: Affine
    widening: Affine
    narrowing: Affine
    second_norm: Affine


_product = functools.partial(
    jnp.einsum, precision="highest", preferred_element_type=jnp.float32
)


def dense(layer: Affine, x: jax.Array) -> jax.Array:
    """Returns a dense layer's outputs, multiplied in the weight's precision, in float32."""
    weight = jnp.asarray(layer.weight)
    return _product("...i,io->...o", x.astype(weight.dtype), weight) + layer.bias


def normalised(norm: Affine, x: jax.Array, epsilon: float) -> jax.Array:
    """Applies layer normalisation."""
    x = x - x.mean(-1, keepdims=True)
    variance = jnp.square(x).mean(-1, keepdims=True) + epsilon
    return x * jax.lax.rsqrt(variance) * norm.weight + norm.bias


def _attention(
    design: Design,
    layer: Layer,
    x: jax.Array,
    is_token: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    rows, length, width = x.shape
    query, key, value = (
        dense(part, x).reshape(rows, length, design.heads, -1).swapaxes(1, 2)
        for part in (layer.query, layer.key, layer.value)
    )
    scores = _product("rhqd,rhkd->rhqk", query * query.shape[-1] ** -0.5, key)
    if bias is not None:
        scores += bias
    if is_token is not None:
        scores = jnp.where(is_token[:, None, None], scores, -1e30)
    mixed = _product("rhqk,rhkd->rhqd", jax.nn.softmax(scores), value)
    return dense(layer.mixing, mixed.swapaxes(1, 2).reshape(rows, length, width))


def encode(
    design: Design,
    layers: Sequence[Layer],
    x: jax.Array,
    is_token: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Returns the layers' outputs, [rows, tokens, width].

    Args:
      is_token: bool[rows, tokens], false for padding.
      bias: [heads, queries, keys], added to the attention scores of every layer.
    """
    norm = functools.partial(normalised, epsilon=design.epsilon)
    attention = functools.partial(_attention, design, is_token=is_token, bias=bias)

    def mlp(layer: Layer, x: jax.Array) -> jax.Array:
        hidden = ACTIVATIONS[design.activation](dense(layer.widening, x))
        return dense(layer.narrowing, hidden)

    for layer in layers:
        if design.normalises_first:
            x += attention(layer, norm(layer.first_norm, x))
            x += mlp(layer, norm(layer.second_norm, x))
        else:
            x = norm(layer.first_norm, x + attention(layer, x))
            x = norm(layer.second_norm, x + mlp(layer, x))
    return x
