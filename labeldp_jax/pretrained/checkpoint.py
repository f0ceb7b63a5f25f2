"""Checkpoints in the format of Hugging Face's transformers."""

import functools
import hashlib
import json
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors
from labeldp_jax.pretrained import transformer
from labeldp_jax.storage import hub, tensors

FIRST_RULES, RULES = 1, 2
"""Versions of the rules for reading texts. Saved models and begun runs keep theirs."""

_FILES = [
    *("config.json", "preprocessor_config.json", "tokenizer.json", "modules.json"),
    *("sentence_bert_config.json", "?_Pooling/config.json"),
]
_LATER_FILES = ["tokenizer_config.json", "config_sentence_transformers.json"]
_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}


class Checkpoint:
    """A model's configuration and weights. It fetches weights only for one of `families`.

    Args:
      bfloat16: Whether the weights of dense layers are rounded to bfloat16.
      rules: Under `FIRST_RULES`, `_LATER_FILES` are neither fetched, read nor hashed.
    """

    def __init__(
        self,
        name: str,
        families: Collection[str],
        *,
        revision: str | None,
        may_download: bool,
        bfloat16: bool,
        rules: int,
    ) -> None:
        self.name = name
        self.rules = rules
        self._files = _FILES if rules == FIRST_RULES else _FILES + _LATER_FILES
        self._dtype = jnp.bfloat16 if bfloat16 else np.float32
        fetch = functools.partial(
            hub.folder, name, revision=revision, may_download=may_download
        )
        self.folder = fetch(["config.json"])
        self.config = json.loads((self.folder / "config.json").read_bytes())
        self.family = self.config.get("model_type")
        if self.family not in families:
            raise self.refusal(f"is of the type {self.family}", ", ".join(families))
        if tensors.is_quantized(self.config):
            raise self._quantized()
        self.folder = fetch(self._files)
        self._weight_files = tensors.files(fetch)

    def _quantized(self) -> errors.SettingsError:
        return self.refusal("is quantized", "weights of 16 or 32 bits")

    def refusal(self, fault: str, supported: str) -> errors.SettingsError:
        """Returns the error for a model that would be computed wrongly."""
        return errors.SettingsError(
            f"The model {self.name} {fault}. A pretrained encoder takes only {supported}. "
            "For another, pass a function of your own as encoder= in Python."
        )

    def settings(self, name: str) -> Any:
        """Returns the content of a JSON file, or None if it is absent or not in the digest."""
        return hub.settings(self.folder, name) if name in self._files else None

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 of all files that bear on the outputs."""
        digest = hashlib.sha256()
        small = [p for name in self._files for p in sorted(self.folder.glob(name))]
        for path in (*small, *self._weight_files):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _plain_name(self, stored: str) -> str:
        """Returns the name that a tensor has in a model without a head."""
        name = stored.removeprefix(self.family.removeprefix("xlm-") + ".")
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        return name

    @functools.cached_property
    def _tensors(self) -> tensors.Tensors:
        return tensors.Tensors(self._weight_files, self._quantized(), self._plain_name)

    def has(self, name: str) -> bool:
        """Tells whether the weights have a tensor of this name."""
        return name in self._tensors

    def tensor(self, name: str) -> np.ndarray:
        """Returns the tensor `name` as float32."""
        return self._tensors.read(name).astype(np.float32)

    def norm(self, name: str) -> transformer.Affine:
        """Returns the scale and bias of the layer normalisation `name`."""
        return transformer.Affine(
            *(self.tensor(f"{name}.{p}") for p in ("weight", "bias"))
        )

    def dense(self, name: str, scale: str | None = None) -> transformer.Affine:
        """Returns a dense layer, with the tensor `scale` folded into it if there is one."""
        weight = self.tensor(f"{name}.weight")
        weight = weight.reshape(len(weight), -1).T
        bias = np.zeros(weight.shape[1], np.float32)
        if self.has(f"{name}.bias"):
            bias = self.tensor(f"{name}.bias")
        factors = self.tensor(scale) if scale and self.has(scale) else np.float32(1)
        scaled = np.ascontiguousarray(weight * factors, self._dtype)
        return transformer.Affine(scaled, bias * factors)

    def design(self, *, normalises_first: bool) -> transformer.Design:
        """Returns the transformer's settings, which have BERT's names or DistilBERT's."""
        config = self.config
        activation = config.get("hidden_act") or config["activation"]
        if config.get("use_swiglu_ffn"):
            activation = "swiglu"
        if activation not in transformer.ACTIVATIONS:
            known = ", ".join(transformer.ACTIVATIONS)
            raise self.refusal(f"has the activation {activation}", known)
        heads = config.get("num_attention_heads") or config["n_heads"]
        epsilon = config.get("layer_norm_eps", 1e-12)
        return transformer.Design(heads, epsilon, activation, normalises_first)

    @property
    def depth(self) -> int:
        """The number of layers."""
        return self.config.get("num_hidden_layers") or self.config["n_layers"]
