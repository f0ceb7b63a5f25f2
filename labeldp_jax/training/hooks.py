"""Checks of where a training loop is told to keep checkpoints and to report."""

from labeldp_jax.base import Progress, Store
from labeldp_jax.errors import SettingsError


def store(workspace: Store | None) -> Store:
    """Returns `workspace`, or for None a store that keeps nothing."""
    if workspace is None:
        return Store()
    if not (hasattr(workspace, "get") and hasattr(workspace, "put")):
        raise SettingsError(
            f"workspace must be a training.Store, got {type(workspace).__name__}. "
            "Subclass that with a get and a put, or for checkpoints in a folder call "
            "fit with private_dir."
        )
    return workspace


def progress(given: Progress | None) -> Progress:
    """Returns `given`, or for None or False a silent one."""
    if given is None or given is False:
        return Progress()
    if not (hasattr(given, "say") and hasattr(given, "bar")):
        raise SettingsError(
            f"progress must be a training.Progress, got {type(given).__name__}. "
            "Subclass that with a say(text), which gets each line."
        )
    return given
