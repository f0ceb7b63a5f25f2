"""ALIBI's accuracy on CIFAR-10 or CIFAR-100, at three levels of epsilon."""

from experiments.antipodes.table import ALIBI_EPSILONS, Table


def main() -> None:
    table = Table.begin("alibi", __doc__)
    entries = table.posteriors(table.epsilons(ALIBI_EPSILONS[table.classes]))
    table.write(table.measure(entries))


if __name__ == "__main__":
    main()
