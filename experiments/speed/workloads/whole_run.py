"""Times a whole run of ALIBI on fast-cnn, in labeldp_jax or in PyTorch.

Each side randomizes the labels, trains and scores the test images, twice: the first time
includes compiling.
"""

import argparse
import time

import numpy as np

import labeldp_jax as ldp
from experiments.speed.workloads.work import CLASSES, EPSILON

Split = tuple[np.ndarray, np.ndarray]


def ours(train: Split, test: Split, epochs: int) -> float:
    result = ldp.fit(
        *train,
        classes=CLASSES,
        test=test,
        method="alibi",
        epsilon=EPSILON,
        model="fast-cnn",
        prior="none",
        epochs=epochs,
        flip=True,
        validation_fraction=0,
    )
    return result.report["test_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=("ours", "pytorch"))
    parser.add_argument("--data", default="fashion_mnist", help="with a test split")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    ldp.setup()
    data, run = ldp.data.read(options.data), ours
    if options.side == "pytorch":
        from experiments.speed.workloads.pytorch_fast_cnn import alibi as run

    train, test = (tuple(map(np.asarray, split)) for split in (data.train, data.test))
    for which in ("first", "second"):
        start = time.perf_counter()
        accuracy = run(train, test, options.epochs)
        print(
            f"fast-cnn, {options.side}, {which} run: {time.perf_counter() - start:.1f} s "
            f"for {options.epochs} epochs, accuracy {accuracy:.1%} at epsilon {EPSILON:g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
