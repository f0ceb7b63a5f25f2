"""`auto` on amounts that are over 90% zeros, beside two steps by hand: test R^2."""

import numpy as np

from experiments.accuracy import comparing
from experiments.accuracy.tasks import Task

NAMES = "delays", "hospital_stays", "hospital_bills", "executions"


def by_hand(task: Task, epsilon: float, draw: int) -> comparing.Predict:
    """Learns whether the label is above zero at 0.9 of epsilon, and a noisy total at 0.1."""
    is_positive = Task(task.x, np.int32(task.y > 0), {"classes": 2})
    chances = comparing.ours(is_positive, 0.9 * epsilon, draw)
    scale = task.about["range"][1] / (0.1 * epsilon)
    total = task.y.sum() + np.random.default_rng(draw).laplace(0, scale)
    amount = max(total, 0) / chances(task.x).sum()
    return lambda rows: amount * chances(rows)


def main() -> None:
    methods = {"`auto`": comparing.ours, "By hand": by_hand}
    comparison = comparing.Comparison.begin(__doc__, methods, NAMES, [1], draws=5)
    options, rows = comparison.options, []
    for name in options.names:
        y = comparison.split(name)[1].y
        for epsilon, row in zip(options.epsilons, comparison.rows(name), strict=True):
            mean = np.mean(comparison.draws(name, "`auto`", epsilon, "mean"))
            row["Zeros"] = f"{np.mean(y == 0):.1%}"
            row["Mean prediction, true mean"] = f"{mean:#.3g}, {y.mean():#.3g}"
            rows.append(row)
    comparison.publish("amounts", rows)


if __name__ == "__main__":
    main()
