"""The methods on Fashion-MNIST, behind one encoder, beside the literature: test accuracy."""

import functools

import labeldp_jax as ldp
from experiments import recording

DELTA = 1e-5
HEAD = {"encoder": "patches", "model": "linear"}
EPSILONS = 0.1, 0.5, 1, 2, 4
# The arguments of `fit`, and the epsilons at which the entry is measured, if not at all.
ENTRIES = {
    "auto": ({}, None),
    "label-sums": ({"method": "label-sums", "delta": DELTA}, (0.5, 1, 2)),
    **{
        name: ({"method": name, **HEAD}, (0.5, 1, 2))
        for name in ("subset", "alibi", "rr", "lp-mst", "cluster-prior")
    },
    **{
        name: ({"method": name, "delta": DELTA}, (1,))
        for name in ("pate", "pate-fm", "dp-sgd")
    },
}
DRAWN = {"auto": "auto (the default)", "alibi": "ALIBI"}
PUBLISHED = {
    "LP-2ST, published": {1: 83.26, 2: 91.24, 4: 94.10},
    "LabelDP-Pro, published": {0.1: 75.7, 0.5: 79.8, 1: 81.7, 2: 82.4},
}
dataset = functools.cache(lambda: ldp.data.read("fashion_mnist"))


@recording.resumable
def run(settings: dict, epsilon: float | None, draw: int) -> dict:
    data = dataset()
    about = {"classes": data.classes, "test": data.test, "seed": draw}
    report = ldp.fit(*data.train, epsilon=epsilon, **about, **settings).report
    return {name: report[name] for name in ("test_accuracy", "guarantee")}


def plot(runs: list[dict]):
    shown = [run | {"name": DRAWN[run["name"]]} for run in runs if run["name"] in DRAWN]
    figure = ldp.methods.Comparison(shown).plot()
    axes = figure.axes[0]
    for (name, points), marker in zip(PUBLISHED.items(), "s^", strict=True):
        shares = [percent / 100 for percent in points.values()]
        axes.plot([*points], shares, f"k{marker}:", label=name, markerfacecolor="none")
    axes.set(title="Fashion-MNIST: mean and standard deviation over noise draws")
    axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = recording.parser(__doc__, names=ENTRIES, epsilons=EPSILONS, draws=2)
    options = recording.begin(parser)
    runs = [
        {"name": name, "epsilon": epsilon, **run(settings, epsilon, draw)}
        for name, (settings, measured) in ENTRIES.items()
        for epsilon in options.epsilons
        for draw in range(options.draws)
        if name in options.names and epsilon in (measured or options.epsilons)
    ]
    rows = [
        {"Method": name}
        | {
            f"Epsilon {e:g}": recording.spread([100 * s for s in draws], 1)
            for e, draws in scores.items()
        }
        for name, scores in ldp.methods.Comparison(runs).scores().items()
    ]
    rows += [
        {"Method": name}
        | {
            f"Epsilon {e:g}": percent
            for e, percent in points.items()
            if e in options.epsilons
        }
        for name, points in PUBLISHED.items()
    ]
    ceiling = run({"method": "none", **HEAD}, None, 0)["test_accuracy"]
    rows[0]["No privacy"] = f"{100 * ceiling:.1f}"
    table = recording.markdown(rows)
    recording.publish(
        options, "accuracy", table, plot(runs), "Test accuracy against epsilon"
    )


if __name__ == "__main__":
    main()
