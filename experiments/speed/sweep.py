"""Times a sweep of 32 ALIBI runs on digits: one vmapped program, against a loop of 32.

The runs have 8 epsilons and 4 seeds, and each has its own release. Both ways compile as
little as they can: the loop once for each epsilon, and the sweep once.
"""

import argparse
import time

import jax
import numpy as np
import optax

import labeldp_jax as ldp

EPSILONS, SEEDS, BATCH = (0.5, 1, 1.5, 2, 3, 4, 6, 8), 4, 64
MODELS = {"linear": ldp.models.Linear(10), "mlp": ldp.models.MLP(10)}


def trained(step, state, batches):
    for x, rows in batches:
        state, _ = step(state, x, rows)
    return jax.block_until_ready(state)


def timed(function):
    """Returns the result, and the seconds of a first call, which compiles, and a second."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return result, seconds


def compare(name: str, steps: int) -> None:
    digits = ldp.data.read("digits")
    x, y = digits.train
    x = (x.reshape(len(x), -1) / 16).astype(np.float32)
    order = np.random.default_rng(0).integers(len(x), size=(steps, BATCH))
    batches = jax.device_put([(x[rows], rows) for rows in order])
    methods = [
        ldp.methods.alibi(
            MODELS[name],
            optax.adam(3e-3),
            ldp.mechanisms.Laplace(epsilon=epsilon, num_classes=10),
        )
        for epsilon in EPSILONS
    ]
    runs = [
        (step, method.init(jax.random.key(seed), ldp.secret_key(), x, y))
        for method, step in ((method, jax.jit(method.step)) for method in methods)
        for seed in range(SEEDS)
    ]
    step_all = jax.jit(jax.vmap(methods[0].step, (0, None, None)))

    def swept():
        sweep = ldp.methods.stack(state for _, state in runs)
        return ldp.methods.unstack(trained(step_all, sweep, batches))

    alone, loop = timed(lambda: [trained(*run, batches) for run in runs])
    lanes, sweep = timed(swept)
    logits = [[methods[0].logits(state, x) for state in way] for way in (alone, lanes)]
    alike = np.equal(*np.argmax(logits, -1)).mean()
    print(
        f"{name}, {len(runs)} runs of {steps} steps; {alike:.2%} of predictions alike"
    )
    for when, slow, fast in zip(("first call", "compiled"), loop, sweep, strict=True):
        print(
            f"  {when}: loop {slow:.2f} s, sweep {fast:.2f} s, "
            f"{slow / fast:.1f} times as fast"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args()
    for name in arguments.models:
        compare(name, arguments.steps)


if __name__ == "__main__":
    main()
