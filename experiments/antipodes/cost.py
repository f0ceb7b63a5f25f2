"""Takes a few steps of each full-scale preset, and estimates what a whole run costs here.

Each preset goes through `fit` with its real network, on a few made-up images and with a
smaller batch. The estimate is the images of a whole run, times the time that a training
step takes for each image.
"""

import statistics
import time

import jax
import numpy as np
import optax

import labeldp_jax as ldp
from experiments import recording
from experiments.antipodes.table import DELTA, NETWORKS, PAPER_RECIPE
from labeldp_jax.app.plans.pate.fixmatch import PRESETS

ROWS = 50_000
VIEWS = 1 + 2 * 7  # FixMatch's images for each labelled one.


def seconds_per_image(classes: int, x: np.ndarray, y: np.ndarray) -> float:
    trainer = ldp.training.Trainer(
        ldp.models.build(NETWORKS[classes], classes),
        optax.sgd(0.1, 0.9, nesterov=True),
        optax.softmax_cross_entropy_with_integer_labels,
        bfloat16=jax.default_backend() != "cpu",
    )
    x, times = x / np.float32(255), []
    state, step = (
        jax.jit(trainer.init)(jax.random.key(0), x[:2]),
        jax.jit(trainer.step, donate_argnums=0),
    )
    for _ in range(4):
        start = time.perf_counter()
        state = jax.block_until_ready(step(state, x, y)[0])
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / len(x)


def main() -> None:
    parser = recording.parser(__doc__)
    parser.add_argument(
        "--batch", type=int, default=30, help="images a step; 960 on a GPU"
    )
    parser.add_argument(
        "--classes", type=int, nargs="+", default=[*NETWORKS], choices=NETWORKS
    )
    options, rng = recording.begin(parser), np.random.default_rng(0)
    batch = options.batch
    rows = []
    for classes in options.classes:
        x = rng.integers(256, size=(3 * batch, 32, 32, 3), dtype=np.uint8)
        y, preset = rng.integers(classes, size=len(x)), PRESETS[f"cifar{classes}"]
        each = seconds_per_image(classes, x[:batch], y[:batch])
        few = {"epochs": 1, "batch_size": batch, "validation_fraction": 0}
        alibi = {"method": "alibi", "model": NETWORKS[classes], **PAPER_RECIPE, **few}
        alibi["prior"] = "none"
        pate = {
            "method": "pate-fm",
            "preset": f"cifar{classes}",
            "delta": DELTA,
            "batch_size": max(1, batch // VIEWS),
        }
        pate |= {
            "teachers": 2,
            "teacher_steps": 2,
            "steps": 3,
            "threshold": 0.1,
            "max_queries": 16,
            "max_answers": 8,
        }
        epochs = (
            preset.options["teachers"] * preset.options["teacher_epochs"]
            + preset.epochs
        )
        runs = {
            "ALIBI": (alibi, PAPER_RECIPE["epochs"] * ROWS),
            "PATE-FM": (pate, epochs * ROWS * VIEWS),
        }
        for name, (settings, images) in runs.items():
            ldp.fit(x, y, classes=classes, epsilon=8, **settings)
            rows.append(
                {
                    "Preset": f"{name}, CIFAR-{classes}",
                    "Network": f"`{NETWORKS[classes]}`",
                    "Images in a run": f"{images:.2g}",
                    "ms an image": f"{1000 * each:.0f}",
                    "Days": f"{each * images / 86_400:,.0f}",
                }
            )
    recording.publish(options, "cost", recording.markdown(rows))


if __name__ == "__main__":
    main()
