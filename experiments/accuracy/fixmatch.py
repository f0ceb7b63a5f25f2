"""FixMatch against supervised training, on the same 250 Fashion-MNIST labels and CNN.

Both get the same recipe and weak augmentation. The supervised run is also scored after
a quarter of the steps, in case it overfits, and keeps its better score.
"""

import argparse
import dataclasses

import jax
import numpy as np

import labeldp_jax as ldp


def view(augmentation):
    return lambda key, images, _: (augmentation(key, images, padding=1) - 73.0) / 90


def accuracy(recipe, data, seed: int) -> float:
    (x, y), (x_test, y_test) = data.train, data.test
    rows = np.random.default_rng(seed).permutation(len(x))[None, :250]
    member = ldp.training.members.fixmatch(
        ldp.models.CNN(10, dropout=0.1),
        recipe,
        weak=view(ldp.augment.weak_view),
        strong=view(ldp.augment.strong_view),
    )
    logits = ldp.training.train_ensemble(
        member,
        jax.random.key(seed),
        (x[rows], y[rows].astype(np.int32)),
        (x_test.astype(np.float32) - 73) / 90,
        shared={"pool": x, "seed": np.uint32(seed)},
    )
    return 100 * float(np.mean(logits[0].argmax(-1) == y_test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    data = ldp.data.read("fashion_mnist")
    recipe = ldp.training.FixMatch(
        steps=options.steps,
        batch_size=16,
        unlabelled_batch_size=96,
        threshold=0.85,
        weight_decay=2e-3,
        warm_ema=True,
    )
    for seed in range(options.seeds):
        supervised = max(
            accuracy(
                dataclasses.replace(recipe, steps=steps, unlabelled_batch_size=0),
                data,
                seed,
            )
            for steps in (options.steps // 4, options.steps)
        )
        print(
            f"seed {seed}: supervised {supervised:.1f}, FixMatch "
            f"{accuracy(recipe, data, seed):.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
