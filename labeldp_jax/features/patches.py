"""An image encoder of two layers of k-means filters, after Coates and Ng (2011).

Each layer whitens local patches, correlates them with its filters, rectifies both
signs and pools. The pooled maps of both layers then go through `spectrum`.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import array_ops
from labeldp_jax.features import spectrum, standardize
from labeldp_jax.predictors import encoders
from labeldp_jax.runtime import devices

_CANVAS = 32
_THRESHOLD = 0.4
_IMAGES_IN_CACHE = 16
_BATCH_SIZE = 256
_SAMPLE_ROWS = 12_000
_ODD_WEIGHT = 0.3

_Arrays = dict[str, Any]


class _Sizes(NamedTuple):
    contrast_floor: float
    filters: tuple[int, int]  # Of each layer, at effort 1.
    grid: int  # Cells a side after the first layer.
    channels: int  # Between the layers.
    summary_grids: tuple[int, int]  # Cells a side that each layer passes on.


def _sizes(x: Any) -> _Sizes:
    """Grey patches need fewer filters, which leaves room for finer grids."""
    if x.ndim == 3 or x.shape[3] == 1:
        return _Sizes(0.08, (40, 160), 10, 24, (5, 3))
    return _Sizes(0.016, (64, 256), 8, 32, (4, 2))


def _canvas(arrays: _Arrays, x: jax.Array) -> jax.Array:
    """Returns standardised 32x32 images; sides of 28 to 32 are padded, not resized."""
    x = encoders.standardize(arrays, x).reshape(*x.shape[:3], -1)
    sides = [min(max(side, _CANVAS - 4), _CANVAS) for side in x.shape[1:3]]
    x = jax.image.resize(x, (len(x), *sides, x.shape[3]), "linear")
    margins = [((_CANVAS - s) // 2, (_CANVAS - s + 1) // 2) for s in sides]
    return jnp.pad(x, [(0, 0), *margins, (0, 0)], "edge")


def _patches(maps: jax.Array, size: int) -> jax.Array:
    """Returns [images, places, values] of all size x size patches."""
    side = maps.shape[1] - size + 1
    shifts = [
        maps[:, i : i + side, j : j + side] for i in range(size) for j in range(size)
    ]
    return jnp.concatenate(shifts, -1).reshape(len(maps), side * side, -1)


def _tent_averages(maps: jax.Array, cells: int, axis: int) -> jax.Array:
    """Each tent covers a few places, so adding slices beats a matrix product."""
    side = maps.shape[axis]
    places = (np.arange(side) + 0.5) * cells / side - 0.5
    tents = np.maximum(0, 1 - np.abs(places - np.arange(cells)[:, None]))
    averages = []
    for tent in tents / tents.sum(1, keepdims=True):
        terms = [
            float(tent[place]) * jax.lax.index_in_dim(maps, place, axis)
            for place in np.flatnonzero(tent).tolist()
        ]
        averages.append(sum(terms[1:], terms[0]))
    return jnp.concatenate(averages, axis)


def _pool(maps: jax.Array, cells: int) -> jax.Array:
    """Averages [images, places, channels] under overlapping tents, `cells` a side."""
    side = round(maps.shape[1] ** 0.5)
    square = maps.reshape(len(maps), side, side, -1)
    pooled = _tent_averages(_tent_averages(square, cells, 1), cells, 2)
    return pooled.reshape(len(maps), cells * cells, -1)


def _layer(
    patches: jax.Array, filters: jax.Array, offsets: jax.Array, cells: int
) -> jax.Array:
    responses = patches @ filters - offsets
    halves = [
        _pool(jax.nn.relu(sign * responses - _THRESHOLD), cells) for sign in (1, -1)
    ]
    return jnp.concatenate(halves, -1)


@jax.jit
def _pixel_patches(arrays: _Arrays, x: jax.Array) -> jax.Array:
    patches = _patches(_canvas(arrays, x), 5)
    patches -= patches.mean(-1, keepdims=True)
    floor = _sizes(x).contrast_floor
    return patches * jax.lax.rsqrt(jnp.square(patches).mean(-1, keepdims=True) + floor)


@jax.jit
def _first_maps(arrays: _Arrays, x: jax.Array) -> jax.Array:
    return _layer(
        _pixel_patches(arrays, x),
        arrays["filters1"],
        arrays["offsets1"],
        _sizes(x).grid,
    )


@jax.jit
def _map_patches(arrays: _Arrays, maps: jax.Array) -> jax.Array:
    reduced = (jnp.sqrt(maps) - arrays["map_centre"]) @ arrays["map_projection"]
    side = round(maps.shape[1] ** 0.5)
    return _patches(reduced.reshape(len(maps), side, side, -1), 3)


@jax.jit
def _summaries(arrays: _Arrays, x: jax.Array) -> jax.Array:
    """Returns both layers' pooled maps."""

    def few(x: jax.Array) -> jax.Array:
        maps = _first_maps(arrays, x)
        patches = _map_patches(arrays, maps)
        second = _layer(
            patches, arrays["filters2"], arrays["offsets2"], _sizes(x).summary_grids[1]
        )
        both = (_pool(maps, _sizes(x).summary_grids[0]), second)
        return jnp.concatenate([jnp.sqrt(m).reshape(len(x), -1) for m in both], 1)

    if not devices.on_cpu():
        return few(x)
    padding = [(0, -len(x) % _IMAGES_IN_CACHE)] + [(0, 0)] * (x.ndim - 1)
    padded = jnp.pad(x, padding, "edge")
    groups = padded.reshape(-1, _IMAGES_IN_CACHE, *x.shape[1:])
    return jax.lax.map(few, groups).reshape(len(padded), -1)[: len(x)]


@jax.jit
@jax.default_matmul_precision("highest")
def _spherical_k_means(
    rows: jax.Array, jitter: jax.Array, ridge: float
) -> tuple[jax.Array, jax.Array]:
    mean = rows.mean(0)
    variances, axes = jnp.linalg.eigh(jnp.cov(rows.T))
    whiten = (axes / jnp.sqrt(jnp.maximum(variances, 0) + ridge)) @ axes.T
    white = (rows - mean) @ whiten

    def unit(filters: jax.Array) -> jax.Array:
        return filters / jnp.linalg.norm(filters, axis=1, keepdims=True)

    def improve(_: jax.Array, filters: jax.Array) -> jax.Array:
        responses = white @ filters.T
        strongest = jax.nn.one_hot(jnp.abs(responses).argmax(1), len(filters))
        return unit(filters + (responses * strongest).T @ white)

    filters = jax.lax.fori_loop(0, 8, improve, unit(white[: len(jitter)] + jitter))
    filters = whiten @ filters.T
    return filters, mean @ filters


def _learn_filters(
    rng: np.random.Generator, patches: chex.Array, count: int, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Runs spherical k-means on ZCA-whitened patches; returns filters and offsets."""
    rows = np.asarray(patches).reshape(-1, patches.shape[-1])
    rows = rows[rng.integers(len(rows), size=40_000)]
    jitter = 0.1 * rng.standard_normal((count, rows.shape[1]), np.float32)
    return jax.device_get(_spherical_k_means(rows, jitter, ridge))


def _fit_layers(x: np.ndarray, effort: int) -> _Arrays:
    rng, few = np.random.default_rng(0), spectrum.sample(x, 1024)
    arrays: _Arrays = standardize.fit(x)
    patches = _pixel_patches(arrays, few)
    arrays["filters1"], arrays["offsets1"] = _learn_filters(
        rng, patches, _sizes(x).filters[0] * effort, 0.1
    )
    maps = _first_maps(arrays, few)
    cells = np.sqrt(np.asarray(maps)).reshape(-1, maps.shape[-1])
    arrays["map_centre"], variances, axes = spectrum.components(
        cells, _sizes(x).channels
    )
    arrays["map_projection"] = axes * variances**-0.25
    patches = np.asarray(_map_patches(arrays, maps))
    ridge = 0.3 * float(patches.var()) + 1e-6
    arrays["filters2"], arrays["offsets2"] = _learn_filters(
        rng, patches, _sizes(x).filters[1] * effort, ridge
    )
    return arrays


def _all_summaries(arrays: _Arrays, x: np.ndarray) -> np.ndarray:
    size = min(_BATCH_SIZE, 1 << (len(x) - 1).bit_length())
    batches = array_ops.padded_batches(x, size)
    arrays = jax.device_put(arrays)
    parts = devices.fetched(_summaries(arrays, batch) for batch in batches)
    return np.concatenate([*parts])[: len(x)]


def _has_no_mean(odd: np.ndarray) -> bool:
    """Tells whether [rows, values] of differences have a mean of about zero."""
    return bool(
        np.square(odd.mean(0)).sum() < (0.005 + 3 / len(odd)) * odd.var(0).sum()
    )


def looks_the_same_mirrored(images: np.ndarray) -> bool:
    """Tells whether images and their mirror images have about the same mean, unlike digits."""
    few = np.asarray(spectrum.sample(images, 2048), np.float32)
    return _has_no_mean((few - few[:, :, ::-1]).reshape(len(few), -1))


@jax.default_matmul_precision("highest")
def fit(x: np.ndarray, effort: int) -> _Arrays:
    """Learns the filters and the projection.

    If the images as a set look the same mirrored, as photographs do, the features
    are split into the part that mirroring keeps and the part that it negates, and
    the second is turned down. It is not dropped: a class may still depend on it.
    """
    arrays = _fit_layers(x, effort)
    rows = spectrum.sample(x, _SAMPLE_ROWS * effort)
    plain = _all_summaries(arrays, rows)
    first = _sizes(x).summary_grids[0] ** 2 * 2 * arrays["filters1"].shape[1]
    layers = np.split(plain[:2048].var(0), [first])
    balance = np.concatenate(
        [np.full_like(v, max(v.sum(), 1e-9) ** -0.5) for v in layers]
    )

    parts = {"even": (plain, 1.0)}
    probe = plain[:2048] - _all_summaries(arrays, rows[:2048, :, ::-1])
    if _has_no_mean(probe):
        mirrored = _all_summaries(arrays, rows[:, :, ::-1])
        parts = {
            "even": (plain + mirrored, 1.0),
            "odd": (plain - mirrored, _ODD_WEIGHT),
        }

    most, spreads = spectrum.width(len(x), effort), []
    for name, (summaries, weight) in parts.items():
        summaries *= balance
        mean, variances, axes = spectrum.components(summaries, most)
        scales = (weight**2 * variances) ** 0.25 / np.sqrt(variances)
        arrays[f"{name}_centre"] = mean / balance
        projection = balance[:, None] * axes * scales
        arrays[f"{name}_projection"] = projection.astype(np.float32)
        spreads.append(weight**2 * variances)
    strongest = np.argsort(-np.concatenate(spreads), kind="stable")[:most]
    arrays["order"] = strongest.astype(np.int32)
    return arrays


def apply(arrays: _Arrays, x: jax.Array) -> jax.Array:
    """Encodes images as rows with a mean square of 1."""
    plain = _summaries(arrays, x)
    parts = {"even": plain}
    if "odd_centre" in arrays:
        mirrored = _summaries(arrays, x[:, :, ::-1])
        parts = {"even": plain + mirrored, "odd": plain - mirrored}
    projected = [
        (part - arrays[f"{name}_centre"]) @ arrays[f"{name}_projection"]
        for name, part in parts.items()
    ]
    rows = jnp.concatenate(projected, 1)[:, arrays["order"]]
    return rows * jax.lax.rsqrt(jnp.square(rows).mean(1, keepdims=True) + 1e-12)
