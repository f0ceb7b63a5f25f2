"""`auto` on pairs of arguments, beside randomized response with a linear model: test accuracy."""

from experiments.accuracy import baselines, comparing

METHODS = {
    "`auto`": comparing.ours,
    "RR and logistic regression": baselines.flipped_pairs,
}


def main() -> None:
    comparison = comparing.Comparison.begin(__doc__, METHODS, ["arguments"], [0.3, 1])
    comparison.publish("preferences", comparison.rows("arguments"))


if __name__ == "__main__":
    main()
