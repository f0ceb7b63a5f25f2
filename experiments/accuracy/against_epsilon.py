"""Every method on Fashion-MNIST, on one encoder and a linear head, beside the literature.

Runs are kept in the JSON file as they finish, and the script goes on from it.
"""

import argparse
import json
from pathlib import Path

import labeldp_jax as ldp

ROOT = Path(__file__).parents[2]
EPSILONS = (0.1, 0.5, 1, 2, 4)
DELTA = 1e-5
ENTRIES = {
    "auto": {},
    "auto with delta": {"delta": DELTA},
    "cluster-counts": {"method": "cluster-counts"},
    "label-sums": {"method": "label-sums", "delta": DELTA},
    **{
        name: {"method": name}
        for name in ("subset", "alibi", "rr", "lp-mst", "cluster-prior")
    },
}
LINEAR = {"encoder": "patches", "model": "linear"}
DRAWN = {"auto": "auto (the default)", "alibi": "ALIBI"}
PUBLISHED = {
    "LP-2ST (published)": {1: 83.26, 2: 91.24, 4: 94.10},
    "LabelDP-Pro (published)": {0.1: 75.7, 0.5: 79.8, 1: 81.7, 2: 82.4},
}


def measure(
    runs: list[dict], path: Path, names: list[str], epsilons: list[float], draws: int
) -> None:
    """Adds the runs that are missing. Where `auto` chose a method, its runs serve."""
    dataset = ldp.data.read("fashion_mnist")
    for name in names:
        for epsilon in epsilons:
            here = [run for run in runs if run["epsilon"] == epsilon]
            if any(run["name"] == name for run in here):
                continue
            new = [{**run, "name": name} for run in here if run["method"] == name][
                :draws
            ]
            if not new:
                encoder = {} if name.startswith("auto") else {"encoder": "patches"}
                new = ldp.compare(
                    *dataset.train,
                    classes=dataset.classes,
                    test=dataset.test,
                    methods={name: ENTRIES[name] | encoder},
                    epsilons=[epsilon],
                    draws=draws,
                    progress=True,
                ).runs
            runs += [{k: v for k, v in run.items() if k != "seconds"} for run in new]
            draft = path.with_suffix(".draft")
            draft.write_text("[\n" + ",\n".join(map(json.dumps, runs)) + "\n]\n")
            draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="*", default=list(ENTRIES), choices=ENTRIES)
    parser.add_argument("--epsilons", type=float, nargs="+", default=EPSILONS)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument(
        "--runs", type=Path, default=ROOT / "experiments/results/fashion_mnist.json"
    )
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/accuracy.png")
    options = parser.parse_args()

    options.runs.parent.mkdir(parents=True, exist_ok=True)
    runs = json.loads(options.runs.read_text()) if options.runs.exists() else []
    measure(runs, options.runs, options.names, options.epsilons, options.draws)
    print(ldp.methods.Comparison(runs).table())
    data = ldp.data.read("fashion_mnist")
    plain = ldp.fit(
        *data.train, classes=data.classes, test=data.test, method="none", **LINEAR
    )
    print(f"Without privacy: {100 * plain.report['test_accuracy']:.1f}")

    shown = [
        {**run, "name": DRAWN[run["name"]]} for run in runs if run["name"] in DRAWN
    ]
    figure = ldp.methods.Comparison(shown).plot()
    axes = figure.axes[0]
    for (name, points), marker in zip(PUBLISHED.items(), "s^", strict=True):
        print(f"| {name} | {' | '.join(str(points.get(e, '')) for e in EPSILONS)} |")
        axes.plot(
            points.keys(),
            [p / 100 for p in points.values()],
            f"k{marker}:",
            label=name,
            markerfacecolor="none",
        )
    axes.set(title="Fashion-MNIST: mean and standard deviation over noise draws")
    axes.legend(loc="lower right")
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
