"""`auto` on tables of 11 to 100 classes, beside the other methods and boosted trees.

    python experiments/accuracy/many_classes.py [NAME ...] [--draws 2] [--epsilons 1 3]

Each cell is the test accuracy, and the seconds of a run.
"""

import functools
import time

import numpy as np
import pandas as pd
import r_tables
from sklearn.ensemble import HistGradientBoostingClassifier

import labeldp_jax as ldp

TABLES = {
    "occupation": (
        *("stevedata", "gss_wages", "occrecode"),
        "year realrinc age prestg10 childs wrkstat gender educcat maritalcat",
        12_500,
    ),
    "industry": (
        *("sampleSelection", "nlswork", "ind_code"),
        "year age race msp grade south occ_code union ttl_exp tenure hours ln_wage",
        12_500,
    ),
    "airline": (
        *("nycflights13", "flights", "carrier"),
        "month sched_dep_time origin dest distance air_time",
        12_500,
    ),
    "species": (
        *("ratdat", "surveys", "species_id"),
        "month year plot_id sex hindfoot_length weight",
        12_500,
    ),
    "destination": (
        *("nycflights13", "flights", "dest"),
        "month sched_dep_time carrier origin air_time",
        25_000,
    ),
}
MAX_CLASSES = 100


def ours(x, y, classes, epsilon, draw, **options):
    seeds = {"seed": draw, "noise_seed": draw}
    return ldp.fit(x, y, classes=classes, epsilon=epsilon, **seeds, **options).predict


def flips_and_trees(x, y, classes, epsilon, draw):
    rng = np.random.default_rng(draw)
    is_redrawn = rng.random(len(y)) < classes / (np.expm1(epsilon) + classes)
    noisy = np.where(is_redrawn, rng.integers(classes, size=len(y)), y)
    model = HistGradientBoostingClassifier(
        max_leaf_nodes=8, l2_regularization=1, early_stopping=True, random_state=0
    )
    return model.fit(x, noisy).predict


METHODS = {
    "auto": ours,
    "staged-counts": functools.partial(ours, method="staged-counts"),
    "linear head": functools.partial(ours, model="linear"),
    "RR + trees": flips_and_trees,
}


def load(name):
    """Returns the rows of the commonest classes, with text as categories."""
    x, labels = r_tables.table(*TABLES[name])
    is_kept = labels.isin(labels.value_counts().index[:MAX_CLASSES])
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    return x[is_kept], pd.factorize(labels[is_kept])[0]


def measure(method, train, test, classes, epsilon, draws):
    rows = []
    for draw in range(draws):
        start = time.perf_counter()
        predict = method(*train, classes, epsilon, draw)
        seconds = time.perf_counter() - start
        rows.append([np.mean(predict(test[0]) == test[1]), seconds])
    return "{:.3f}, {:.0f} s".format(*np.mean(rows, 0))


def main():
    options = r_tables.arguments(__doc__, TABLES, draws=2, epsilons=[1, 3])
    methods = options.methods or [*METHODS]
    print(f"| Table | Classes | Epsilon | {' | '.join(methods)} |")
    print("|-" * (3 + len(methods)) + "|")
    for name in options.names:
        x, y = load(name)
        data = (*r_tables.split(x, y, options.develop), int(y.max()) + 1)
        for epsilon in options.epsilons:
            cells = [
                measure(METHODS[m], *data, epsilon, options.draws) for m in methods
            ]
            print(
                f"| {name} | {data[2]} | {epsilon:g} | {' | '.join(cells)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
