"""The choice of an `Embedder`, from the argument `encoder` or from a saved model."""

from collections.abc import Mapping
from typing import Any

from labeldp_jax import errors
from labeldp_jax.pretrained.checkpoint import RULES
from labeldp_jax.pretrained.embedding import Pretrained, identity_of
from labeldp_jax.pretrained.function import FunctionEmbedder
from labeldp_jax.pretrained.items import Embedder

_PREFIX = "pretrained:"


def is_embedder(encoder: object) -> bool:
    """Tells whether `encoder` names a pretrained network or is a function."""
    return callable(encoder) or (
        isinstance(encoder, str) and encoder.startswith(_PREFIX)
    )


def _name(encoder: object) -> str:
    is_named = isinstance(encoder, str) and encoder.startswith(_PREFIX)
    if not (is_named and (name := str(encoder).removeprefix(_PREFIX))):
        raise errors.SettingsError(
            f"Give the encoder as {_PREFIX}NAME, with a Hugging Face name or a folder."
        )
    return name


def embedder(
    encoder: object,
    image_size: int | None,
    bfloat16: bool,
    revision: str | None = None,
    rules: int = RULES,
) -> Embedder | None:
    """Returns the embedder that these arguments of `fit` ask for; None for other encoders.

    Args:
      revision: The commit of a hub's model that a resumed run was begun with.
      rules: The version of the rules for reading texts that a resumed run was begun with.
    """
    if not is_embedder(encoder):
        return None
    if not callable(encoder):
        return Pretrained(
            _name(encoder),
            image_size=image_size,
            bfloat16=bfloat16,
            revision=revision,
            rules=rules,
        )
    if bfloat16:
        raise errors.SettingsError("An encoder that you pass sets its own precision.")
    if not isinstance(encoder, Pretrained):
        return FunctionEmbedder(encoder, image_size)
    if image_size is not None:
        raise errors.SettingsError("Give image_size to Pretrained itself.")
    described = encoder.describe()
    if None in (revision, described["revision"]) or revision == described["revision"]:
        return encoder.under(rules)
    raise errors.SettingsError(
        f"This run was begun with another commit of {encoder.name}. To resume it, give "
        f"Pretrained the argument revision={revision!r}."
    )


def restored(described: Mapping[str, Any] | None, encoder: object) -> Embedder | None:
    """Returns a saved model's embedder, if it has one. `encoder` is the user's, or None."""
    if described is None:
        if encoder is not None:
            raise errors.SettingsError("This model holds its encoder; leave yours out.")
        return None
    saved = _restored(described, encoder)
    # It may be asked about the private records again, and must not cache them then either.
    return saved.for_private_items() if described["private"] else saved


def _restored(described: Mapping[str, Any], encoder: object) -> Embedder:
    if described["name"] is None:
        if not (encoder is None or callable(encoder)):
            raise errors.SettingsError(
                "This model needs the function that it was trained on."
            )
        return FunctionEmbedder(encoder, described["image_size"])
    if encoder is None:
        return Pretrained.saved(described)
    if not isinstance(encoder, Pretrained):
        name = _name(encoder)
        encoder = Pretrained(
            name,
            image_size=described["image_size"],
            bfloat16=described["bfloat16"],
            revision=described["revision"] if name == described["name"] else None,
            rules=identity_of(described)["rules"],
        )
    return encoder.matching(described)
