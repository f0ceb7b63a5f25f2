"""The methods for a secret number, beside Laplace noise with trees: test R^2."""

from experiments.accuracy import baselines, comparing

METHODS = {
    "`auto`": comparing.ours,
    "`unbiased`": comparing.variant(method="unbiased"),
    "`rr-on-bins`": comparing.variant(method="rr-on-bins"),
    "Laplace noise and trees": baselines.laplace_and_trees,
}


def main() -> None:
    names = "housing", "doctor_visits"
    comparison = comparing.Comparison.begin(__doc__, METHODS, names, [0.3, 1])
    rows = [row for name in comparison.options.names for row in comparison.rows(name)]
    comparison.publish("numbers", rows)


if __name__ == "__main__":
    main()
