"""`isinstance(manifest, NumberManifest)`, which means `manifest.range is not None`."""

from labeldp_jax.app.handover.manifest import Manifest


class _HasRange(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Manifest) and instance.range is not None


class NumberManifest(Manifest, metaclass=_HasRange):
    """Matches any manifest of labels that are numbers."""
