"""Sends each epoch's figures from `fit` to TensorBoard.

    pip install tensorboardX
    python examples/to_tensorboard.py runs/board

The guarantee covers the figures, so the folder is as safe to share as the model is.
"""

import sys

from tensorboardX import SummaryWriter

import labeldp_jax as ldp


def main(folder):
    digits = ldp.data.read("digits")
    with SummaryWriter(folder) as writer:

        def write(figures):
            epoch = figures.pop("epoch")
            for name, value in figures.items():
                writer.add_scalar(name, value, epoch)

        options = {"method": "alibi", "model": "mlp", "epochs": 5}
        result = ldp.fit(
            *digits.train, classes=10, epsilon=4.0, callback=write, **options
        )
    print(result.guarantee)


if __name__ == "__main__":
    main(sys.argv[1])
