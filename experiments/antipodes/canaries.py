"""The canary attack: a valid lower bound on epsilon, and the paper's own estimator."""

import warnings

import numpy as np
from matplotlib.figure import Figure
from table import ALIBI_EPSILONS, PATE_EPSILONS, Table

import labeldp_jax as ldp


def attack(table: Table, name: str, settings: dict, draw: int) -> dict:
    """Trains one model with 1,000 wrong labels, and returns its line."""
    (x, y), line = table.data.train, {}

    def train(_: np.ndarray, labels: np.ndarray) -> ldp.Result:
        result, planted = table.fit(labels, settings, draw), np.flatnonzero(labels != y)
        p, classes = result.predict_proba(x[planted]), np.arange(table.classes)
        is_trained = classes == labels[planted, None]
        others = p[~is_trained & (classes != y[planted, None])].reshape(len(p), -1)
        with warnings.catch_warnings(action="ignore"):
            low, high = ldp.audit.published_interval(p[is_trained], others)
        line.update(table.line(name, draw, result))
        line["published_estimator"] = [low, high if np.isfinite(high) else None]
        return result

    claim = {key: settings.get(key) for key in ("epsilon", "delta")}
    found = ldp.audit.canaries(
        x, y, classes=table.classes, train=train, seed=draw, **claim
    )
    print(f"{name}: {found} The paper's estimator: {line['published_estimator']}.")
    return line | {"epsilon_lower_bound": found.epsilon_lower_bound}


def plot(lines: list[dict]) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(lines))
    series = {
        "proven": [line["epsilon"] for line in lines],
        "measured: valid 95% lower bound": [
            line["epsilon_lower_bound"] for line in lines
        ],
        "the paper's estimator, lower end (not valid)": [
            line["published_estimator"][0] for line in lines
        ],
    }
    for shift, (label, values) in enumerate(series.items(), -1):
        bars = axes.bar(places + shift / 4, values, 0.25, label=label)
        axes.bar_label(bars, [f"{round(value, 1):g}" for value in values])
    axes.set_xticks(
        places, [f"{line['name']}\n{line['test_accuracy']:.1%}" for line in lines]
    )
    axes.set_yscale("symlog", linthresh=1)
    axes.margins(y=0.1)
    axes.set(ylabel="epsilon", xlabel="method and test accuracy")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    return figure


def main() -> None:
    table = Table.begin("canaries", __doc__)
    entries = [("PATE-FM", table.pate_fm(PATE_EPSILONS[table.classes][-1]))]
    entries += [("ALIBI", table.alibi(e)) for e in ALIBI_EPSILONS[table.classes]]
    lines = [
        attack(table, *entry, draw)
        for entry in entries
        for draw in range(table.options.draws)
    ]
    table.write(lines, plot(lines))


if __name__ == "__main__":
    main()
