"""`auto` on tables of 11 to 100 classes, beside randomized response with trees: test accuracy."""

from experiments.accuracy import baselines, comparing, tasks

NAMES = "occupation", "airline", "species", "destination"
METHODS = {"`auto`": comparing.ours, "RR and trees": baselines.flips_and_trees}


def main() -> None:
    comparison = comparing.Comparison.begin(__doc__, METHODS, NAMES, [1, 3], draws=2)
    rows = [
        row | {"Table": f"{name}, {tasks.load(name).about['classes']} classes"}
        for name in comparison.options.names
        for row in comparison.rows(name, with_ceiling=False)
    ]
    comparison.publish("many-classes", rows)


if __name__ == "__main__":
    main()
