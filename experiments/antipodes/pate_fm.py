"""PATE-FM's accuracy on CIFAR-10 or CIFAR-100, at three levels of epsilon.

Beside each worst-case epsilon stands the data-dependent one, which is what the paper reports.
"""

import numpy as np
from matplotlib.figure import Figure

from experiments import recording
from experiments.antipodes.table import DELTA, PATE_EPSILONS, Json, Table, plot_epsilons

CAUTION = (
    "The data-dependent epsilon is computed from the votes, so it is not safe to publish "
    "for real secrets. These labels are public. Where the teachers disagree it can exceed "
    "the worst case, which is computed more tightly."
)


def mean_over_draws(lines: list[Json]) -> list[Json]:
    """Returns one line for each epsilon."""
    draws: dict[float, list[Json]] = {}
    for line in lines:
        draws.setdefault(line["guarantee"]["epsilon"], []).append(line)
    varying = ("test_accuracy", "data_dependent_epsilon", "answers")
    return [
        own[0] | {name: np.mean([line[name] for line in own]) for name in varying}
        for own in draws.values()
    ]


def row(line: Json) -> dict[str, str]:
    return {
        f"Worst-case epsilon, delta {DELTA:g}": f"{line['guarantee']['epsilon']:.3g}",
        "Data-dependent epsilon": f"{line['data_dependent_epsilon']:.3g}",
        f"Answers of {line['teachers']:,} teachers": f"{line['answers']:,.0f}",
        "Accuracy %": f"{100 * line['test_accuracy']:.1f}",
    }


def plot(lines: list[Json]) -> Figure:
    series = {
        "worst case": [line["guarantee"]["epsilon"] for line in lines],
        "data-dependent (not safe to publish for real secrets)": [
            line["data_dependent_epsilon"] for line in lines
        ],
    }
    axes = plot_epsilons(series, (f"{line['test_accuracy']:.1%}" for line in lines))
    axes.set_xlabel("test accuracy of PATE-FM")
    return axes.figure


def main() -> None:
    table = Table.begin("pate-fm", __doc__)
    epsilons = table.epsilons(PATE_EPSILONS[table.classes])
    lines = table.measure([("PATE-FM", table.pate_fm(e)) for e in epsilons])
    means = mean_over_draws(lines)
    table.write(
        lines, f"{recording.markdown([*map(row, means)])}\n\n{CAUTION}", plot(means)
    )


if __name__ == "__main__":
    main()
