"""Reads teachers' votes, and other single arrays."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import array_ops
from labeldp_jax.errors import DataError


def read_array(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads an .npy file."""
    try:
        with Path(path).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError) as error:
        raise DataError(
            f"{path} is not a whole .npy file of numbers. Write it with numpy.save."
        ) from error


def read_votes(votes: ArrayLike | os.PathLike[str]) -> np.ndarray:
    """Returns int32[queries, classes] of counts, from an array or an .npy file."""
    is_path = isinstance(votes, str | os.PathLike)
    return array_ops.check_votes(read_array(votes) if is_path else votes)  # type: ignore[arg-type]
