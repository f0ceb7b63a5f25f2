"""The Llama architecture, for inference on many prompts that share a prefix.

The weights are a plain tree. Layers are a Python loop over one compiled function, so
compiling does not grow with depth. Everything runs on the device that holds the weights.
Only their products are in the weights' type: sums, caches and logits are float32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from labeldp_jax.base import Json
from labeldp_jax.errors import SettingsError

# A few prompts at a time keep the values in a CPU's cache. An accelerator needs more work.
_TOKENS_ON_A_CPU = 1024
_TOKENS_ON_AN_ACCELERATOR = 8192

Weights = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]
"""One layer's keys and values: [prompts, heads, places, head size] each."""


def _frequencies(config: Json, size: int) -> np.ndarray:
    """Returns the rotary embedding's frequencies for heads of this size, float[size / 2]."""
    rope: Json = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta: float = (config | rope).get("rope_theta", 1e4)
    rates = theta ** (-np.arange(0, size, 2) / size)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return rates
    if kind != "llama3":
        raise SettingsError(
            f"The position scaling {kind!r} is not supported; plug the model in as a function."
        )
    turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return rates * (kept + (1 - kept) / rope["factor"])


@dataclasses.dataclass(frozen=True)
class Shape:
    """The part of a Hugging Face `config.json` that the computation needs."""

    vocabulary: int
    layers: int
    heads: int
    shared_heads: int
    frequencies: tuple[float, ...]
    norm_epsilon: float
    context: int

    @classmethod
    def of(cls, config: Json) -> "Shape":
        """Reads a configuration, and refuses one that it would compute wrongly."""
        is_plain = config.get("hidden_act", "silu") == "silu" and not (
            config.get("attention_bias") or config.get("mlp_bias")
        )
        if config.get("model_type") != "llama" or not is_plain:
            raise SettingsError(
                f"Only plain Llama models run here, and this is {config.get('model_type')!r}. "
                "Plug any other in from Python, as a FunctionModel."
            )
        heads = config["num_attention_heads"]
        size = config.get("head_dim") or config["hidden_size"] // heads
        return cls(
            config["vocab_size"],
            config["num_hidden_layers"],
            heads,
            config.get("num_key_value_heads") or heads,
            tuple(_frequencies(config, size).tolist()),
            config.get("rms_norm_eps", 1e-6),
            config.get("max_position_embeddings", 2048),
        )


def arrange(
    shape: Shape,
    tensor: Callable[[str], ArrayLike],
    is_tied: bool,
    dtype: DTypeLike = np.float32,
) -> Weights:
    """Builds the weights on the host from Hugging Face's tensors, which `tensor` gives by name."""

    def joined(*names: str) -> np.ndarray:
        parts = [np.asarray(tensor(f"{name}.weight"), dtype) for name in names]
        return np.concatenate(parts)

    def layer(name: str) -> Weights:
        return {
            "first_norm": joined(f"{name}.input_layernorm"),
            "inputs": joined(*(f"{name}.self_attn.{letter}_proj" for letter in "qkv")),
            "output": joined(f"{name}.self_attn.o_proj"),
            "second_norm": joined(f"{name}.post_attention_layernorm"),
            "gate": joined(f"{name}.mlp.gate_proj"),
            "up": joined(f"{name}.mlp.up_proj"),
            "down": joined(f"{name}.mlp.down_proj"),
        }

    embedding = joined("model.embed_tokens")
    return {
        "embedding": embedding,
        "layers": [layer(f"model.layers.{index}") for index in range(shape.layers)],
        "norm": joined("model.norm"),
        "head": embedding if is_tied else joined("lm_head"),
    }


def placed(weights: Weights, device: jax.Device) -> Weights:
    """Copies the weights to a device, but for the embedding, which the host looks up."""
    moved = {name: part for name, part in weights.items() if name != "embedding"}
    return weights | jax.device_put(moved, device)


def _device(weights: Weights) -> jax.Device:
    return weights["norm"].device


def _normed(shape: Shape, x: jax.Array, scale: jax.Array) -> jax.Array:
    return (
        x
        * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + shape.norm_epsilon)
        * scale
    )


def _einsum(spec: str, *operands: jax.Array) -> jax.Array:
    # Accelerators multiply in less than float32 unless told otherwise.
    return jnp.einsum(
        spec, *operands, precision="highest", preferred_element_type=jnp.float32
    )


def _dense(x: jax.Array, weights: jax.Array) -> jax.Array:
    return _einsum("ri,oi->ro", x.astype(weights.dtype), weights)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _layer(
    shape: Shape,
    weights: Weights,
    x: jax.Array,
    cache: Cache,
    prefix: Cache,
    place: jax.Array,
    padding: jax.Array,
    turns: jax.Array,
) -> tuple[jax.Array, Cache]:
    """Applies one layer to [prompts, tokens, width], caching them from `place` on."""
    prompts, tokens, _ = x.shape
    places = place + jnp.arange(tokens)

    def rotated(heads: jax.Array) -> jax.Array:
        first, second = jnp.split(heads, 2, -1)
        cos, sin = turns
        return jnp.concatenate(
            [first * cos - second * sin, second * cos + first * sin], -1
        )

    size = 2 * len(shape.frequencies)
    x = x.reshape(prompts * tokens, -1)
    heads = _dense(_normed(shape, x, weights["first_norm"]), weights["inputs"])
    heads = heads.reshape(prompts, tokens, -1, size).swapaxes(1, 2)
    queries, keys, values = jnp.split(
        heads, [shape.heads, shape.heads + shape.shared_heads], 1
    )
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], rotated(keys), place, 2)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], values, place, 2)

    queries = (
        rotated(queries).reshape(prompts, shape.shared_heads, -1, size) * size**-0.5
    )
    slots = jnp.arange(keys.shape[2])
    is_seen = (slots >= padding[:, None, None]) & (
        slots <= jnp.tile(places, shape.heads // shape.shared_heads)[:, None]
    )
    # On the CPU this order, with the places first, is three times faster for one token.
    prompt_scores = jnp.where(
        is_seen[:, None],
        _einsum("bhsd,bhqd->bhsq", keys, queries).swapaxes(2, 3),
        -1e30,
    )
    attention = jax.nn.softmax(
        jnp.concatenate(
            [prompt_scores, _einsum("bhqd,hsd->bhqs", queries, prefix[0][0])], -1
        )
    )
    mixed = _einsum("bhqs,bhsd->bhqd", attention[..., : len(slots)], values)
    mixed += _einsum("bhqs,hsd->bhqd", attention[..., len(slots) :], prefix[1][0])
    mixed = mixed.reshape(prompts, shape.heads, tokens, size).swapaxes(1, 2)

    x += _dense(mixed.reshape(len(x), -1), weights["output"])
    hidden = _normed(shape, x, weights["second_norm"])
    x += _dense(
        jax.nn.silu(_dense(hidden, weights["gate"])) * _dense(hidden, weights["up"]),
        weights["down"],
    )
    return x.reshape(prompts, tokens, -1), (keys, values)


@functools.partial(jax.jit, static_argnums=0)
def _logits(shape: Shape, norm: jax.Array, head: jax.Array, x: jax.Array) -> jax.Array:
    return _dense(_normed(shape, x[:, -1], norm), head)


class Prompts(NamedTuple):
    """The key-value caches of a batch of prompts. `extend` uses up its `caches`."""

    caches: list[Cache]
    prefix: list[Cache]
    padding: np.ndarray


def _empty(shape: Shape, prompts: int, places: int, device: jax.Device) -> list[Cache]:
    size = (prompts, shape.shared_heads, places, 2 * len(shape.frequencies))
    zeros = functools.partial(jnp.zeros, size, jnp.float32, device=device)
    return [(zeros(), zeros()) for _ in range(shape.layers)]


def extend(
    shape: Shape, weights: Weights, state: Prompts, tokens: np.ndarray, place: int
) -> tuple[jax.Array, Prompts]:
    """Reads int[prompts, tokens] from `place` on, and returns the next token's logits.

    Whatever the cache holds from that place on is forgotten.
    """
    embedded = weights["embedding"][tokens].astype(np.float32)
    positions = (
        state.prefix[0][0].shape[2]
        + place
        + np.arange(tokens.shape[1])
        - state.padding[:, None]
    )
    angles = positions[:, None, :, None] * np.array(shape.frequencies)
    turns = np.array([np.cos(angles), np.sin(angles)], np.float32)
    x, *where = jax.device_put(
        (embedded, np.int32(place), state.padding, turns), _device(weights)
    )
    caches = []
    for layer, cache, prefix in zip(
        weights["layers"], state.caches, state.prefix, strict=True
    ):
        x, cache = _layer(shape, layer, x, cache, prefix, *where)
        caches.append(cache)
    logits = _logits(shape, weights["norm"], weights["head"], x)
    return logits, state._replace(caches=caches)


def read_prefix(shape: Shape, weights: Weights, tokens: Sequence[int]) -> list[Cache]:
    """Returns the caches of the tokens that every prompt starts with."""
    device = _device(weights)
    state = Prompts(
        _empty(shape, 1, len(tokens), device),
        _empty(shape, 1, 0, device),
        np.zeros(1, np.int32),
    )
    if tokens:
        _, state = extend(shape, weights, state, np.array([tokens]), 0)
    return state.caches


@functools.partial(jax.jit, static_argnums=(1, 2))
def _joined(parts: Sequence[jax.Array], prompts: int, room: int) -> jax.Array:
    return jnp.pad(
        jnp.concatenate(parts)[:prompts], ((0, 0), (0, 0), (0, room), (0, 0))
    )


def read_prompts(
    shape: Shape,
    weights: Weights,
    prefix: list[Cache],
    prompts: Sequence[Sequence[int]],
    length: int,
    room: int,
) -> tuple[jax.Array, Prompts]:
    """Reads what follows the prefix in each prompt, with `room` for more tokens.

    All are padded on the left to `length`, so no prompt's shape depends on another's.
    """
    padding = np.array([length - len(prompt) for prompt in prompts], np.int32)
    tokens = np.array(
        [[0] * pad + [*prompt] for pad, prompt in zip(padding, prompts, strict=True)]
    )
    device = _device(weights)
    is_cpu = device.platform == "cpu"
    at_once = _TOKENS_ON_A_CPU if is_cpu else _TOKENS_ON_AN_ACCELERATOR
    size = math.ceil(len(prompts) / math.ceil(tokens.size / at_once))
    count = math.ceil(len(prompts) / size)
    groups = np.arange(count * size).reshape(count, size) % len(prompts)
    read = [
        extend(
            shape,
            weights,
            Prompts(_empty(shape, size, length, device), prefix, padding[g]),
            tokens[g],
            0,
        )
        for g in groups
    ]

    def joined(parts: Sequence[jax.Array]) -> jax.Array:
        return _joined(parts, len(prompts), room)

    caches = []
    for _ in range(shape.layers):
        keys, values = zip(*(state.caches.pop(0) for _, state in read), strict=True)
        caches.append((joined(keys), joined(values)))
    logits = jnp.concatenate([logits for logits, _ in read])[: len(prompts)]
    return logits, Prompts(caches, prefix, padding)
