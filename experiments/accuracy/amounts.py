"""`auto` on amounts that are over 90% zeros, beside the two steps that a user could take by hand.

    python experiments/accuracy/amounts.py [NAME ...] [--draws 5] [--epsilons 1]

By hand, `auto` learns whether the label is above zero at 0.9 of epsilon, and a Laplace total at 0.1
scales its probabilities. "Mean" is the mean prediction on the training rows, over their mean
clipped label.
"""

import functools

import numpy as np
import r_tables
from sklearn import metrics

import labeldp_jax as ldp


def late_flights():
    features = "month day sched_dep_time carrier origin dest distance"
    x, delay = r_tables.table("nycflights13", "flights", "dep_delay", features, 50_000)
    return x, delay - 60


TABLES = {
    "late-flights": (late_flights, 300),
    "hospital-stays": (
        functools.partial(
            r_tables.table,
            *("COUNT", "rwm5yr", "hospvis"),
            "docvis year age outwork female married kids hhninc educ self",
        ),
        4,
    ),
    "hospital-bills": (
        functools.partial(
            r_tables.table,
            *("sampleSelection", "RandHIE", "inpdol"),
            "coins site income xage female educdec mdvis num mhi disea physlm ghindx",
        ),
        3000,
    ),
    "executions": (
        functools.partial(
            r_tables.table,
            *("wooldridge", "countymurders", "execs"),
            "year statefips popul density murders arrests percblack rpcpersinc",
        ),
        2,
    ),
}


def ours(x, y, high, epsilon, draw, **options):
    seeds = {"seed": draw, "noise_seed": draw}
    return ldp.fit(x, y, range=(0, high), epsilon=epsilon, **seeds, **options).predict


def by_hand(x, y, high, epsilon, draw):
    seeds = {"seed": draw, "noise_seed": draw}
    model = ldp.fit(x, np.int32(y > 0), classes=2, epsilon=0.9 * epsilon, **seeds)
    total = y.sum() + np.random.default_rng(draw).laplace(0, high / (0.1 * epsilon))
    amount = max(total, 0) / model.predict_proba(x)[:, 1].sum()
    return lambda rows: amount * model.predict_proba(rows)[:, 1]


METHODS = {
    "auto": ours,
    "by hand": by_hand,
    "staged-sums": functools.partial(ours, method="staged-sums"),
}


def measure(method, train, test, high, epsilon, draws):
    scores, means = [], []
    for draw in range(draws):
        predict = method(*train, high, epsilon, draw)
        scores.append(metrics.r2_score(test[1], predict(test[0])))
        means.append(predict(train[0]).mean() / train[1].mean())
    return f"{np.mean(scores):.4f} | {np.mean(means):.3f} ({min(means):.3f} to {max(means):.3f})"


def main():
    options = r_tables.arguments(__doc__, TABLES, draws=5, epsilons=[1])
    print("| Table | Rows | Zeros | Epsilon | Method | R^2 | Mean |\n|-|-|-|-|-|-|-|")
    for name in options.names:
        load, high = TABLES[name]
        x, y = load()
        train, test = r_tables.split(x, y.clip(0, high), options.develop)
        about = f"| {name} | {len(train[1]):,} | {np.mean(train[1] == 0):.0%}"
        for epsilon in options.epsilons:
            for method in options.methods or METHODS:
                cells = measure(
                    METHODS[method], train, test, high, epsilon, options.draws
                )
                print(f"{about} | {epsilon:g} | {method} | {cells} |", flush=True)
        exact = functools.partial(ours, method="none")
        print(
            f"{about} | | none | {measure(exact, train, test, high, None, 1)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
