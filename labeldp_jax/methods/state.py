"""The base of states that pass through JAX whole, and into a checkpoint without their key."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Self

import flax.serialization
import jax
import numpy as np

from labeldp_jax import randomness, training
from labeldp_jax.errors import SettingsError
from labeldp_jax.runtime import devices

STATIC = {"static": True}
"""The metadata of a field that belongs to the tree's structure."""

_KEY = "noise_key"


class State:
    """A base for frozen dataclasses, which makes them pytrees that can be checkpointed.

    Orbax, `flax.serialization` and pickle leave out a field named `noise_key`. The first
    two restore it as a fresh `secret_key()`, since the template's may have drawn noise
    already. Only a seeded key, which protects nothing, is taken from the template.
    """

    def __init_subclass__(cls) -> None:
        unflatten = functools.partial(_unflatten, cls)
        jax.tree_util.register_pytree_with_keys(cls, _flatten, unflatten)
        flax.serialization.register_serialization_state(cls, _saved, _restored)

    def __getstate__(self) -> dict[str, object]:
        return {n: None if n == _KEY else value for n, value in vars(self).items()}

    def replace(self, **fields: object) -> Self:
        """Returns a copy with these fields changed."""
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]


def checked_key(noise_key: jax.Array | None, *, must_be_secret: bool) -> jax.Array:
    """Returns a state's noise key, if it has one of the kind that its ledger states."""
    remedy = "from state.replace(noise_key=labeldp_jax.secret_key())."
    if noise_key is None:
        raise SettingsError(
            "This state has no noise key. If it is a template, restore a checkpoint "
            f"into it. Otherwise go on {remedy}"
        )
    if must_be_secret and not randomness.is_secret(noise_key):
        raise SettingsError(
            "This state's ledger states secret noise, and its key is not secret. "
            f"Go on {remedy}"
        )
    return noise_key


@functools.lru_cache(maxsize=8)
def compiled_init(trainer: training.Trainer) -> Callable[..., training.TrainState]:
    """Returns `trainer.init` under jit, so that many runs of one method compile it once."""
    return jax.jit(trainer.init)


def has_shapes(tree: object) -> bool:
    """Tells whether a pytree holds a `jax.ShapeDtypeStruct` in place of an array."""
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))


def mark(content: bytes) -> np.ndarray:
    """Returns a digest, int32[4], by which a checkpoint recalls a static setting."""
    return np.frombuffer(hashlib.sha256(content).digest()[:16], "<i4")


@dataclasses.dataclass(frozen=True)
class _Structure:
    """A state's part of a tree's structure.

    Attributes:
      names: The fields that are its children.
      static: The other fields, with their values.
      is_for_orbax: Whether the noise key was left out of the children.
      seeded_key: That key, unless it was secret.
    """

    names: tuple[str, ...]
    static: tuple[tuple[str, object], ...]
    is_for_orbax: bool = dataclasses.field(compare=False, repr=False)
    seeded_key: jax.Array | None = dataclasses.field(compare=False, repr=False)


def _fields(state: State) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the fields that hold arrays, and the static ones.

    A ledger of None is left out, so that such a template fits a checkpoint without one.
    """
    arrays, static = {}, {}
    for field in dataclasses.fields(state):  # type: ignore[arg-type]
        value = getattr(state, field.name)
        if field.metadata.get("static"):
            static[field.name] = value
        elif value is not None or field.name != "ledger":
            arrays[field.name] = value
    return arrays, static


def _is_typed_key(value: object) -> bool:
    return isinstance(value, jax.Array) and devices.is_key(value)


def _seeded(state: State) -> jax.Array | None:
    """Returns a state's seeded key, if it has a ledger that would refuse that for a secret run."""
    key = getattr(state, _KEY, None)
    is_seeded = isinstance(key, jax.Array) and not randomness.is_secret(key)
    return key if is_seeded and getattr(state, "ledger", None) is not None else None


def _resumed_key(
    seeded_key: jax.Array | None, taken: jax.typing.ArrayLike
) -> jax.Array:
    """Returns the key of a restored state, with one for each lane of `taken`."""
    if seeded_key is not None:
        return seeded_key
    key = randomness.secret_key()
    return jax.random.split(key, np.shape(taken)) if np.ndim(taken) else key


def _is_orbax_calling() -> bool:
    """Tells whether orbax is among the callers.

    It writes every leaf of a tree, and offers a tree no way to keep one back.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("orbax."):
        frame = frame.f_back
    return frame is not None


def _flatten(state: State) -> tuple[list[tuple[object, object]], _Structure]:
    arrays, static = _fields(state)
    key = arrays.get(_KEY)
    is_for_orbax = _KEY in arrays and _is_orbax_calling()
    # Orbax also makes trees of this shape that hold its own notes on each leaf.
    if is_for_orbax and isinstance(key, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        arrays[_KEY] = None
    seeded_key = _seeded(state) if is_for_orbax else None
    structure = _Structure(tuple(arrays), (*static.items(),), is_for_orbax, seeded_key)
    children = [(jax.tree_util.GetAttrKey(n), value) for n, value in arrays.items()]
    return children, structure  # type: ignore[return-value]


def _unflatten(cls: type, structure: _Structure, children: Iterable[object]) -> State:
    arrays: dict[str, Any] = dict(zip(structure.names, children, strict=True))
    if structure.is_for_orbax and arrays[_KEY] is None:
        arrays[_KEY] = structure.seeded_key
        if isinstance(arrays["taken"], jax.Array | np.ndarray | np.integer | int):
            arrays[_KEY] = _resumed_key(structure.seeded_key, arrays["taken"])
    return cls(**arrays, **dict(structure.static))


def _public(state: State) -> dict[str, Any]:
    return {name: value for name, value in _fields(state)[0].items() if name != _KEY}


def _saved(state: State) -> dict[str, object]:
    """Returns the arrays but for the noise key, with a public key as its words."""
    saved = flax.serialization.to_state_dict(_public(state))
    for name, value in saved.items():
        if _is_typed_key(value):
            saved[name] = jax.random.key_data(value)
    return saved | ({"rows": state.rows} if hasattr(state, "rows") else {})


def _restored(template: State, saved: dict[str, Any]) -> State:
    like = _public(template)
    if "ledger" not in like and saved.get("ledger") is not None:
        raise SettingsError("This checkpoint holds a ledger; give the template one.")
    fields = flax.serialization.from_state_dict(like, saved)
    for name, value in like.items():
        if _is_typed_key(value):
            impl = jax.random.key_impl(value)
            fields[name] = jax.random.wrap_key_data(fields[name], impl=impl)
    if hasattr(template, "rows"):
        fields["rows"] = int(saved["rows"])
    if hasattr(template, _KEY):
        fields[_KEY] = _resumed_key(_seeded(template), fields["taken"])
    return template.replace(**fields)
