"""The canary attack: a valid lower bound on epsilon, and the paper's own estimator.

The same model without privacy is the control: it shows what the attack finds unhindered.
"""

import math
import warnings

import numpy as np
from matplotlib.figure import Figure

import labeldp_jax as ldp
from experiments import recording
from experiments.antipodes.table import (
    ALIBI_EPSILONS,
    PATE_EPSILONS,
    Json,
    Run,
    Table,
    plot_epsilons,
)


def attack(table: Table, run: Run) -> Json:
    """Trains one model with 1,000 wrong labels, and returns its figures."""
    (x, y), figures = table.data.train, {}

    def train(_: np.ndarray, labels: np.ndarray) -> ldp.Result:
        result, own = table.fit(labels, run)
        planted = np.flatnonzero(labels != y)
        p, classes = result.predict_proba(x[planted]), np.arange(table.classes)
        is_trained = classes == labels[planted, None]
        others = p[~is_trained & (classes != y[planted, None])].reshape(len(p), -1)
        with warnings.catch_warnings(action="ignore"):
            low, high = ldp.audit.published_interval(p[is_trained], others)
        figures.update(own)
        figures["published_estimator"] = [low, high if np.isfinite(high) else None]
        figures["memorised"] = float(np.mean(p.argmax(-1) == labels[planted]))
        return result

    claim = {key: run.settings.get(key) for key in ("epsilon", "delta")}
    found = ldp.audit.canaries(
        x, y, classes=table.classes, train=train, seed=run.draw, **claim
    )
    print(f"{run.name}: {found}", flush=True)
    return figures | {"epsilon_lower_bound": found.epsilon_lower_bound}


def row(line: Json) -> dict[str, str]:
    proven, (low, high) = line["guarantee"]["epsilon"], line["published_estimator"]
    upper = "infinity" if high is None else f"{high:.2f}"
    lower_bound = math.floor(100 * line["epsilon_lower_bound"]) / 100
    return {
        "Method": line["name"],
        "Proven epsilon": "none" if proven is None else f"{proven:.3g}",
        "Accuracy %": f"{100 * line['test_accuracy']:.1f}",
        "Canaries given their wrong label, %": f"{100 * line['memorised']:.1f}",
        "Valid 95% lower bound": f"{lower_bound:g}",
        "The paper's estimator (not valid)": f"{low:.2f} to {upper}",
    }


def plot(lines: list[Json]) -> Figure:
    series = {
        "proven": [line["guarantee"]["epsilon"] for line in lines],
        "measured: valid 95% lower bound": [
            line["epsilon_lower_bound"] for line in lines
        ],
        "the paper's estimator, lower end (not valid)": [
            line["published_estimator"][0] for line in lines
        ],
    }
    ticks = (f"{line['name']}\n{line['test_accuracy']:.1%}" for line in lines)
    axes = plot_epsilons(series, ticks)
    axes.set_xlabel("method and test accuracy")
    return axes.figure


def main() -> None:
    table = Table.begin("canaries", __doc__)
    highest = table.epsilons(PATE_EPSILONS[table.classes])[-1]
    epsilons = table.epsilons(ALIBI_EPSILONS[table.classes])
    entries = [("PATE-FM", table.pate_fm(highest))]
    entries += [("ALIBI", table.alibi(epsilon)) for epsilon in epsilons]
    entries += [("no privacy", {"method": "none", **table.model})]
    lines = table.measure(entries, attack)
    table.write(lines, recording.markdown([*map(row, lines)]), plot(lines))


if __name__ == "__main__":
    main()
