"""`auto` on secret numbers and preferences, beside what a user would otherwise do.

    python experiments/accuracy/numbers_and_pairs.py FOLDER [NAME ...] [--epsilons 0.3 1]

FOLDER holds tables/NAME.csv.gz. The last fifth of each table is the test set. The score is R^2
on the clipped labels, or for pairs the accuracy. "Mean" is the mean prediction on the training
rows, over their mean clipped label.
"""

import argparse
import functools
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV

import labeldp_jax as ldp

TABLES = {
    "housing": ("median_house_value", {"range": (0, 500_001)}),
    "doctor_visits": ("mdvis", {"range": (0, 20)}),
    "arguments": ("label", {"pair": ("a1", "a2")}),
}


def ours(x, y, about, epsilon, draw, **options):
    """Like each entry of `METHODS`, it returns a function from features to predictions."""
    seeds = {"seed": draw, "noise_seed": draw}
    return ldp.fit(x, y, epsilon=epsilon, **about, **seeds, **options).predict


def trees_on(x, noisy):
    model = HistGradientBoostingRegressor(
        max_iter=300, max_leaf_nodes=8, early_stopping=True, random_state=0
    )
    columns = pd.get_dummies(x).columns

    def encoded(rows):
        return pd.get_dummies(rows).reindex(columns=columns, fill_value=False)

    model.fit(encoded(x), noisy)
    return lambda rows: model.predict(encoded(rows))


def laplace_and_trees(x, y, about, epsilon, draw):
    scale = np.ptp(about["range"]) / epsilon
    return trees_on(x, y + np.random.default_rng(draw).laplace(0, scale, len(y)))


def bins_and_trees(x, y, about, epsilon, draw):
    """Trains on the outputs of RR-on-Bins as they are, as its paper does."""
    grid = np.linspace(*about["range"], 21)
    counter = ldp.mechanisms.GridCounts(epsilon=(len(grid) / len(y)) ** 0.5, grid=grid)
    prior = counter.prior(counter.release(ldp.randomness.noise_key(draw), y.to_numpy()))
    bins = ldp.mechanisms.RROnBins(
        epsilon=epsilon - counter.epsilon, grid=grid, prior=prior
    )
    key = ldp.randomness.noise_key(draw + 1000)
    return trees_on(x, np.asarray(bins.randomize(key, y.to_numpy())))


def flips_and_logistic(x, y, about, epsilon, draw):
    first, second = about["pair"]
    words = TfidfVectorizer(sublinear_tf=True).fit(pd.concat([x[first], x[second]]))

    def leads(rows):
        return words.transform(rows[second]) - words.transform(rows[first])

    flips = np.random.default_rng(draw).random(len(y)) < 1 / (1 + np.exp(epsilon))
    model = LogisticRegressionCV(
        Cs=[0.01, 0.1, 1, 10], cv=3, fit_intercept=False, scoring="neg_log_loss"
    ).fit(leads(x), (y == second) ^ flips)
    return lambda rows: np.where(model.predict(leads(rows)), second, first)


METHODS = {
    "range": {
        "auto": ours,
        "auto, Poisson loss": functools.partial(ours, loss="poisson"),
        "unbiased": functools.partial(ours, method="unbiased"),
        "rr-on-bins": functools.partial(ours, method="rr-on-bins"),
        "RR-on-Bins + trees": bins_and_trees,
        "Laplace + trees": laplace_and_trees,
    },
    "pair": {"auto": ours, "RR + logistic": flips_and_logistic},
}


def measure(method, train, test, about, epsilon, draws):
    scores, means, seconds = [], [], []
    for draw in range(draws):
        start = time.perf_counter()
        predict = method(*train, about, epsilon, draw)
        seconds.append(time.perf_counter() - start)
        score = metrics.r2_score if "range" in about else metrics.accuracy_score
        scores.append(score(test[1], predict(test[0])))
        if "range" in about:
            means.append(predict(train[0]).mean() / train[1].mean())
    mean = f"{min(means):.3f} to {max(means):.3f}" if means else ""
    return f"{np.mean(scores):.3f} | {mean} | {max(seconds):.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*TABLES])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.3, 1])
    parser.add_argument("--methods", nargs="+")
    parser.add_argument(
        "--develop", action="store_true", help="leave the test rows out"
    )
    arguments = parser.parse_args()
    ldp.setup()
    warnings.simplefilter("ignore")
    print("| Table | Epsilon | Method | Score | Mean | Slowest, s |\n|-|-|-|-|-|-|")
    for name in arguments.names:
        label, about = TABLES[name]
        x = pd.read_csv(arguments.folder / f"tables/{name}.csv.gz")
        y = x.pop(label).clip(*about["range"]) if "range" in about else x.pop(label)
        end = len(x) * 4 // 5 if arguments.develop else len(x)
        cut = end * 4 // 5
        data = (x[:cut], y[:cut]), (x[cut:end], y[cut:end]), about
        methods = METHODS[next(iter(about))]
        for epsilon in arguments.epsilons:
            for method in arguments.methods or methods:
                cells = measure(methods[method], *data, epsilon, arguments.draws)
                print(f"| {name} | {epsilon:g} | {method} | {cells} |", flush=True)
        cells = measure(ours, *data, 30, 1)  # Next to no noise is left.
        print(f"| {name} | | no privacy | {cells} |", flush=True)


if __name__ == "__main__":
    main()
