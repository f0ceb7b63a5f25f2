"""PATE-FM's accuracy on CIFAR-10 or CIFAR-100, at three levels of epsilon.

These epsilons hold for any votes. The paper's depend on its teachers' votes.
"""

from table import PATE_EPSILONS, Table


def main() -> None:
    table = Table.begin("pate-fm", __doc__)
    entries = [("PATE-FM", table.pate_fm(e)) for e in PATE_EPSILONS[table.classes]]
    table.write(table.measure(entries))


if __name__ == "__main__":
    main()
