"""What free post-processing adds to `auto`, on a validation split of Fashion-MNIST.

A network is trained on the model's own predictions for the public images, so no step
after the first reads a label. The last 10,000 training images score every step.
"""

import argparse

import jax
import numpy as np
import optax

import labeldp_jax as ldp
from labeldp_jax import array_ops, storage


def student(
    model, x: np.ndarray, targets: np.ndarray, x_new: np.ndarray, **recipe
) -> np.ndarray:
    """Returns the probabilities on `x_new` of `model` trained on soft `targets`."""
    settings = ldp.training.Recipe(learning_rate=3e-3, **recipe)
    trainer = settings.trainer(model, optax.softmax_cross_entropy, len(x))
    trained = ldp.training.train(
        trainer,
        settings,
        jax.random.key(0),
        x,
        targets.astype("f"),
        rows=np.arange(len(x)),
    )
    return np.asarray(
        jax.nn.softmax(ldp.training.predict_logits(model, trained.variables, x_new))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.1, 1])
    x, y = ldp.data.read("fashion_mnist").train
    (x, x_new), (y, y_new) = np.split(x, [50_000]), np.split(y, [50_000])
    # In the order that `fit` gives them, the images hit its cache of features.
    order = array_ops.canonical_order(jax.random.key(0), x)
    x, y = x[order], y[order]
    pixels, pixels_new = map(ldp.features.fit_encoder("standardize", x), (x, x_new))
    encoder = ldp.features.fit_encoder("patches", x, cache=True)
    z, z_new = encoder(x, cache=storage.cached), encoder(x_new, cache=storage.cached)

    for epsilon in parser.parse_args().epsilons:
        result = ldp.fit(x, y, classes=10, epsilon=epsilon)
        teacher, head = result.predict_proba(x), result.predict_proba(x_new)
        hard = np.eye(10)[teacher.argmax(1)]
        cnn = student(ldp.models.CNN(10), pixels, teacher, pixels_new, epochs=4, crop=1)
        steps = {
            "auto": head,
            "self-training": student(ldp.models.Linear(10), z, hard, z_new, epochs=3),
            "cnn, distilled with shifted images": cnn,
            "average of auto and that cnn": head + cnn,
        }
        for name, scores in steps.items():
            print(
                f"epsilon {epsilon:g}, {name}: {np.mean(scores.argmax(1) == y_new):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
