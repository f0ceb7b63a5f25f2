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
      products: The multiply-adds of one row's forward pass, in the direct form.
      targets: The ratio to reach, against the named peer or else the "best".
    """

    title: str
    shape: tuple[int, ...]
    rows: int
    batch: int
    steps: int
    targets: dict[str, float]
    products: int = 0
    members: int = 1
    queries: int = 0

    @property
    def flops(self) -> int:
        """Counts a backward pass as two forward ones."""
        passes = 3 * self.steps * self.batch + self.queries
        return 2 * self.products * self.members * passes

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns seeded rows around a pattern for each class, and their labels."""
        rng, count = np.random.default_rng(0), self.members * self.rows
        y = rng.integers(CLASSES, size=count, dtype=np.int32)
        x = rng.standard_normal((count, *self.shape), np.float32)
        return x + rng.standard_normal((CLASSES, *self.shape), np.float32)[y], y

    def images(self) -> np.ndarray:
        """Returns the rows as bytes."""
        return (128 + 32 * self.data()[0]).clip(0, 255).astype(np.uint8)


def _wide_resnet(widths: tuple[int, ...], blocks: int) -> int:
    total, before = 32 * 32 * 9 * 3 * 16, 16
    for stage, width in enumerate(widths):
        inputs = 10 * before + 9 * (2 * blocks - 1) * width
        total, before = total + (32 >> stage) ** 2 * width * inputs, width
    return total


_CNN = 28 * 28 * 9 * 16 + 14 * 14 * 9 * 16 * 32 + 7 * 7 * 32 * 64 + 64 * CLASSES
_MLP = (784 + CLASSES) * HIDDEN
_WRN = _wide_resnet((64, 128, 256), 2)
_GREY, _RGB = (28, 28, 1), (32, 32, 3)

WORK = {
    "cnn": Work("ALIBI epoch, small CNN", _GREY, 12_800, 128, 100, {"best": 1.5}, _CNN),
    "wrn": Work("ALIBI step, WRN-16-4", _RGB, 128, 128, 1, {"best": 1.0}, _WRN),
    "mlp-teachers": Work(
        "250 MLP teachers",
        (784,),
        240,
        32,
        100,
        {"loop": 4, "vmap": 1.2},
        _MLP,
        250,
        1000,
    ),
    "cnn-teachers": Work(
        "50 CNN teachers", _GREY, 240, 32, 60, {"best": 1.5}, _CNN, 50, 200
    ),
    "views": Work("Weak and strong views", _RGB, 4480, 448, 10, {"best": 3}),
    "loss": Work(
        "Posterior loss, 1,000 classes", (1000,), 1024, 1024, 50, {"best": 0.5}
    ),
    "dinov2": Work("DINOv2 small, 48 images", _RGB, 48, 8, 1, {"best": 1.0}),
    "minilm": Work("MiniLM, 1,500 short texts", (), 1500, 32, 1, {"best": 1.0}),
}
