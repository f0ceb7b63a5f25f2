"""`auto` on tables of two classes, beside randomized response with scikit-learn: test AUC."""

import numpy as np

from experiments.accuracy import baselines, comparing

NAMES = "adult", "credit", "mammography", "churn", "access", "ad_clicks", "sms"
METHODS = {
    "`auto`": comparing.ours,
    "RR and trees": baselines.flips_and_trees,
    "RR and logistic regression": baselines.flips_and_logistic,
}


def main() -> None:
    comparison = comparing.Comparison.begin(__doc__, METHODS, NAMES, [0.3, 1, 3])
    options, rows = comparison.options, []
    for name in options.names:
        rate = comparison.split(name)[1].y.mean()
        for epsilon, row in zip(options.epsilons, comparison.rows(name), strict=True):
            mean = np.mean(comparison.draws(name, "`auto`", epsilon, "mean"))
            rows.append(row | {"Mean prediction, true rate": f"{mean:.2%}, {rate:.2%}"})
    comparison.publish("tables", rows)


if __name__ == "__main__":
    main()
