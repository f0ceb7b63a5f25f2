"""SHA-256 digests of arrays."""

import hashlib
from collections.abc import Mapping

import numpy as np

from labeldp_jax.array_ops.rows import chunks


def digest(*arrays: np.ndarray) -> str:
    """Returns the SHA-256 of the arrays' types, shapes and contents."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(f"{array.dtype.str}{array.shape}".encode())
        for chunk in chunks(array) if array.ndim else [array]:
            state.update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Returns the digest of named arrays, taken in the order of their names."""
    return digest(*(arrays[name] for name in sorted(arrays)))
