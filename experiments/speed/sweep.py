"""Times a sweep of 32 ALIBI runs on digits: one vmapped program, against a loop of 32.

The runs have 8 epsilons and 4 seeds, and each has its own release. Both ways compile as
little as they can: the loop once for each epsilon, and the sweep once.
"""

import time

import jax
import numpy as np
import optax

import labeldp_jax as ldp
from experiments import recording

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


def compare(name: str, steps: int) -> dict[str, str]:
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
    return {
        "Model": name,
        "Loop, first call": f"{loop[0]:.1f}",
        "Stack, first call": f"{sweep[0]:.1f}",
        "Loop, compiled": f"{loop[1]:.1f}",
        "Stack, compiled": f"{sweep[1]:.1f}",
        "Same predictions": f"{alike:.0%}",
    }


def main() -> None:
    parser = recording.parser(__doc__, names=MODELS)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    rows = [compare(name, options.steps) for name in options.names]
    recording.publish(options, "sweeps", recording.markdown(rows))


if __name__ == "__main__":
    main()
