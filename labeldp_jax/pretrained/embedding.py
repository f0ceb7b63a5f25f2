"""Pretrained embeddings: runs a published network over many items, in cached batches."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import chex
import jax
import numpy as np

from labeldp_jax import array_ops, data, errors
from labeldp_jax._version import __version__
from labeldp_jax.base import Progress
from labeldp_jax.data.images import Images
from labeldp_jax.features.encoder import is_planar
from labeldp_jax.pretrained import sentences, vision
from labeldp_jax.pretrained.checkpoint import FIRST_RULES, RULES, Checkpoint
from labeldp_jax.pretrained.items import Bar, Distinct, Item, Items
from labeldp_jax.runtime import devices
from labeldp_jax.storage import cache, hub

_FILES = (
    "config.json, model.safetensors, and preprocessor_config.json or tokenizer.json"
)
_IDENTITY = ("sha256", "image_size", "bfloat16", "rules", "keeps_end")
_IF_UNRECORDED = {"rules": FIRST_RULES, "keeps_end": False}
_MIN_CACHED = 16  # Items.
_TOKENS_ON_A_CPU = 640  # In a batch. More fall out of the processor's cache.
_TOKENS_ON_AN_ACCELERATOR = 16_384


class Backbone(Protocol):
    """One architecture, with the settings of one model."""

    takes: ClassVar[str]
    chunk: ClassVar[int]
    """So many items share an entry of the cache, and are the most that a kill loses."""

    width: int
    reads: str
    """How much of an item it sees, in words."""

    @property
    def embed(self) -> Callable[[Any, jax.Array], jax.Array]:
        """Maps the weights and a batch of prepared items to vectors. Pure."""

    def weights(self) -> chex.ArrayTree:
        """Returns the pytree of weights, read from the model's files."""

    def prepared(self, item: Any) -> np.ndarray:
        """Returns pixels or tokens, in one of a few shapes that the item alone decides."""

    def count_tokens(self, prepared: np.ndarray) -> int:
        """Returns the length of the sequence that the network sees."""


def identity_of(described: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of an encoder's `describe` that decide its vectors."""
    complete = {**_IF_UNRECORDED, **described}
    return {name: complete[name] for name in _IDENTITY}


class _Engine:
    """A backbone on this host's devices. It reads the weights when they are first needed."""

    def __init__(self, name: str, backbone: Backbone) -> None:
        self._name = name
        self.backbone = backbone
        self._team = devices.Team(devices.local())
        self._embed = self._team.jit(backbone.embed)

    @functools.cached_property
    def _weights(self) -> chex.ArrayTree:
        with hub.reading(self._name, _FILES):
            return self._team.copy(self.backbone.weights())

    def _batch_size(self, prepared: np.ndarray, singly: bool) -> int:
        is_cpu = self._team.devices[0].platform == "cpu"
        tokens = _TOKENS_ON_A_CPU if is_cpu else _TOKENS_ON_AN_ACCELERATOR
        per_device = (
            1 if singly else max(1, tokens // self.backbone.count_tokens(prepared))
        )
        return per_device * len(self._team.devices)

    def _batches(
        self, items: Iterable[Item], singly: bool
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields the places of items of one shape, and those items padded to a whole batch."""
        waiting: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
        for place, prepared in enumerate(map(self.backbone.prepared, items)):
            alike = waiting.setdefault(prepared.shape, {})
            alike[place] = prepared
            if len(alike) == self._batch_size(prepared, singly):
                yield [*alike], np.stack([*waiting.pop(prepared.shape).values()])
        for alike in waiting.values():
            rows = [*alike.values()]
            rows += rows[:1] * (self._batch_size(rows[0], singly) - len(rows))
            yield [*alike], np.stack(rows)

    def run(
        self,
        items: Items,
        rows: np.ndarray,
        advance: Callable[[], None],
        *,
        singly: bool,
    ) -> np.ndarray:
        """Returns float32[rows, width] for `rows` of the items, while more are being read."""
        weights = self._weights

        def encoded(
            batch: tuple[list[int], np.ndarray],
        ) -> tuple[list[int], np.ndarray]:
            places, prepared = batch
            return places, np.asarray(self._embed(weights, self._team.deal(prepared)))

        vectors = np.empty((len(rows), self.backbone.width), np.float32)
        batches = self._batches((items[row] for row in rows), singly)
        for places, batch_vectors in array_ops.prefetched(encoded, batches):
            vectors[places] = batch_vectors[: len(places)]
            for _ in places:
                advance()
        return vectors


class Pretrained:
    """A frozen pretrained network that embeds images or texts as vectors. It is a `Featurizer`.

    Call it on a list of texts, an array of images, or a folder of images. It runs on all
    of this host's devices, and caches its vectors.

    Args:
      name: A model on the Hugging Face hub, which is downloaded; or a folder with its files.
      image_size: The side to which images are scaled, in place of the model's own.
      bfloat16: Whether to multiply in that precision, which is faster where hardware has it.
      revision: A commit of the hub's model; by default, the latest.
      may_download: If not, the hub's model must have been downloaded before.
      rules: The version of the rules for reading texts. 1 ignores the tokenizer's limit, a
        default prompt and `truncate_dim`, and has no form `for_pairs`.
    """

    reads_data = False
    _is_private = False
    _bar: Bar = Progress().bar

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        image_size: int | None = None,
        bfloat16: bool = False,
        revision: str | None = None,
        may_download: bool = True,
        rules: int = RULES,
    ) -> None:
        rules = errors.integer("rules", rules, FIRST_RULES, RULES)
        is_folder = Path(name).is_dir()
        self.name = str(Path(name).resolve() if is_folder else name)
        with hub.reading(name, _FILES):
            if not is_folder:
                hub.require("Models from the hub", "pretrained", "huggingface_hub")
            files = Checkpoint(
                self.name,
                (*vision.FAMILIES, *sentences.FAMILIES),
                revision=revision,
                may_download=may_download,
                bfloat16=bfloat16,
                rules=rules,
            )
            is_vision = files.family in vision.FAMILIES
            if image_size is not None and not is_vision:
                raise errors.SettingsError(f"{name} reads texts; leave image_size out.")
            backbone = (
                vision.Vision(files, image_size)
                if is_vision
                else sentences.Sentences(files)
            )
            self._identity: dict[str, Any] = {
                "sha256": files.digest,
                "image_size": image_size,
                "bfloat16": bool(bfloat16),
                "rules": FIRST_RULES if is_vision else rules,
                "keeps_end": False,
            }
        self._revision = None if is_folder else files.folder.name
        self._engine = _Engine(self.name, backbone)

    def describe(self) -> dict[str, Any]:
        """Returns what a saved model keeps to identify this encoder."""
        source = {"name": self.name, "revision": self._revision}
        return source | self._identity | {"private": self._is_private}

    @property
    def description(self) -> str:
        """The encoder's name and how much of an item it reads, for messages."""
        return f"{self.name}, {self._engine.backbone.reads}"

    @classmethod
    def saved(cls, described: Mapping[str, Any]) -> "Pretrained":
        """Returns the encoder whose `describe` gave this JSON. Its weights load on first use."""
        encoder = cls.__new__(cls)
        encoder.name, encoder._revision = described["name"], described["revision"]
        encoder._identity = identity_of(described)
        encoder._is_private = described["private"]
        has_name = isinstance(encoder.name, str)
        if not (has_name and isinstance(encoder._revision, str | None)):
            raise TypeError("the encoder's name is not text")
        return encoder

    def __reduce__(self) -> tuple[object, ...]:
        return self.saved, (self.describe(),)

    def _reloaded(self, rules: int) -> "Pretrained":
        return Pretrained(
            self.name,
            image_size=self._identity["image_size"],
            bfloat16=self._identity["bfloat16"],
            revision=self._revision,
            may_download=False,
            rules=rules,
        )

    @functools.cached_property
    def _engine(self) -> _Engine:
        """Loads the network of an encoder that `saved` made.

        A model's file may name anything, so nothing is downloaded.
        """
        try:
            loaded = self._reloaded(self._identity["rules"])
        except errors.StorageError as error:
            download = f", or download them with --encoder pretrained:{self.name}"
            raise errors.StorageError(
                f"The model needs the weights of {self.name}, which are not on this machine. "
                "Give predict or load their folder as --encoder pretrained:FOLDER"
                f"{download if self._revision else ''}."
            ) from error
        return loaded.matching(self.describe())._engine

    def under(self, rules: int) -> "Pretrained":
        """Returns the encoder under these `rules`, if they are earlier than its own."""
        if rules >= self._identity["rules"]:
            return self
        return self._reloaded(rules)._with(_is_private=self._is_private)

    def matching(self, described: Mapping[str, Any]) -> "Pretrained":
        """Returns the encoder as a saved model used it. Raises if that model had another."""
        identity = identity_of(described)
        encoder = self.under(identity["rules"])
        if identity["keeps_end"]:
            encoder = encoder.for_pairs()
        if encoder._identity != identity:
            raise errors.StorageError(
                f"{self.name} is not the encoder that the model was trained on: its files or "
                f"settings differ. That was {json.dumps(described)}."
            )
        return encoder

    def _with(self, **fields: object) -> "Pretrained":
        other = self.saved(self.describe())
        vars(other).update(vars(self), **fields)
        return other

    def showing(self, bar: Bar) -> "Pretrained":
        """Returns a copy that reports its progress to `bar`."""
        return self._with(_bar=bar)

    def for_private_items(self) -> "Pretrained":
        """Returns a copy for private features, which encodes each item alone and caches nothing."""
        return self._with(_is_private=True)

    def for_pairs(self) -> "Pretrained":
        """Returns a copy that reads the start and the end of a text that is over the limit.

        The start gets a quarter of the tokens. Two answers to one long prompt then still differ.
        """
        if self._identity["rules"] == FIRST_RULES:
            return self
        backbone = self._engine.backbone
        assert isinstance(backbone, sentences.Sentences)
        return self._with(
            _identity=self._identity | {"keeps_end": True},
            _engine=_Engine(self.name, backbone.keeping_end()),
        )

    def fit(self, x: object) -> "Pretrained":
        """Returns the encoder itself, since it learns nothing from `x`."""
        return self

    def __call__(self, x: Any) -> np.ndarray:
        """Returns float32[items, width] for texts, an array of images, or their folder."""
        if isinstance(x, str | os.PathLike):
            x = data.read(x).split().x
        if isinstance(x, Images):
            return self.vectors(x.paths)
        is_text = len(x) and all(isinstance(item, str) for item in x)
        return self.vectors([*x] if is_text else array_ops.check_features(x))

    def _check(self, items: Items) -> None:
        if not len(items):
            raise errors.DataError("There are no rows to encode.")
        takes = self._engine.backbone.takes
        received = "texts" if isinstance(items[0], str) else "images"
        shape = getattr(items[0], "shape", None)
        if shape is not None and not is_planar(shape):
            received = f"rows of the shape {shape}"
        if received != takes:
            form = ", with their channels last" * (takes == "images")
            raise errors.SettingsError(
                f"The encoder {self.name} takes {takes}{form}, and was given {received}."
            )

    def vectors(self, items: Items) -> np.ndarray:
        """Returns float32[items, width] for texts, image files or the rows of an array."""
        self._check(items)
        backbone = self._engine.backbone
        title = f"encoding {backbone.takes} with {self.name}"
        if self._is_private:
            # In a batch, a record's place could change how another's vector is rounded.
            with self._bar(title, len(items)) as advance:
                return self._engine.run(
                    items, np.arange(len(items)), advance, singly=True
                )
        # The items' order may tell their labels, so their content alone arranges the work.
        hashes, first, places = Distinct.of(items)
        name = self._cache_name(items)
        is_worth_caching = len(hashes) >= _MIN_CACHED
        vectors = np.empty((len(hashes), backbone.width), np.float32)
        missing = np.arange(len(hashes))
        if is_worth_caching:
            missing = missing[~cache.find_rows(name, hashes, vectors)]
        with self._bar(title, len(missing)) as advance:
            for start in range(0, len(missing), backbone.chunk):
                chunk = missing[start : start + backbone.chunk]
                vectors[chunk] = self._engine.run(
                    items, first[chunk], advance, singly=False
                )
                if is_worth_caching:
                    cache.keep_rows(name, hashes[chunk], vectors[chunk])
        return vectors[places]

    def _cache_name(self, items: Items) -> str:
        """Returns the cache's key for this encoder, and an array's row shape and type."""
        form = getattr(items, "shape", (0,))[1:], str(getattr(items, "dtype", ""))
        identity = np.frombuffer(json.dumps([self._identity, form]).encode(), np.uint8)
        return f"{__version__}-pretrained-{array_ops.digest(identity)[:32]}"
