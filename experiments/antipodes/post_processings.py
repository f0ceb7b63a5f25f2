"""ALIBI's posterior against other ways of turning a noisy label into a target."""

from experiments.antipodes.table import ALIBI_EPSILONS, Table

OTHERS = ("uniform-prior", "softmax", "min-max", "projection", "argmax")


def main() -> None:
    table = Table.begin("post-processings", __doc__)
    epsilons = table.epsilons(ALIBI_EPSILONS[table.classes][:2])
    entries = table.posteriors(epsilons)
    entries += [
        (name, table.alibi(e, post_processing=name))
        for name in OTHERS
        for e in epsilons
    ]
    table.write(table.measure(entries))


if __name__ == "__main__":
    main()
