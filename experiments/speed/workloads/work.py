"""What both sides are asked to do. This file imports neither JAX nor PyTorch."""

from typing import NamedTuple

import numpy as np

EPSILON, CLASSES, RATE, DECAY = 2.0, 10, 1e-3, 0.05
HIDDEN = 64  # Of a teacher's MLP.


class Work(NamedTuple):
    """One timed piece of work.

    Attributes:
      shape: That of a row.
      members: How many models are trained.
      rows: Of each member.
      queries: The rows that each member then votes on.
    """

    title: str
    shape: tuple[int, ...]
    rows: int
    batch: int
    steps: int
    members: int = 1
    queries: int = 0

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns seeded rows around a pattern for each class, and their labels."""
        rng, count = np.random.default_rng(0), self.members * self.rows
        y = rng.integers(CLASSES, size=count, dtype=np.int32)
        x = rng.standard_normal((count, *self.shape), np.float32)
        return x + rng.standard_normal((CLASSES, *self.shape), np.float32)[y], y

    def images(self) -> np.ndarray:
        """Returns the rows as bytes."""
        return (128 + 32 * self.data()[0]).clip(0, 255).astype(np.uint8)


_GREY, _RGB = (28, 28, 1), (32, 32, 3)

WORK = {
    "cnn": Work("ALIBI epoch, small CNN", _GREY, 12_800, 128, 100),
    "wrn": Work("ALIBI step, WRN-16-4", _RGB, 128, 128, 1),
    "mlp-teachers": Work("250 MLP teachers", (784,), 240, 32, 100, 250, 1000),
    "cnn-teachers": Work("50 CNN teachers", _GREY, 240, 32, 60, 50, 200),
    "views": Work("Weak and strong views", _RGB, 4480, 448, 10),
    "loss": Work("Posterior loss, 1,000 classes", (1000,), 1024, 1024, 50),
    "dinov2": Work("DINOv2 small, 48 images", _RGB, 48, 8, 1),
    "minilm": Work("MiniLM, 1,500 short texts", (), 1500, 32, 1),
}
