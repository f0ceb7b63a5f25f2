"""ALIBI with Laplace noise, which is pure, against Gaussian noise at the same epsilon."""

from experiments.antipodes.table import ALIBI_EPSILONS, DELTA, Table

NOISES = {"Laplace": {}, "Gaussian": {"mechanism": "gaussian", "delta": DELTA}}


def main() -> None:
    table = Table.begin("laplace-or-gaussian", __doc__)
    entries = [
        (name, table.alibi(epsilon, **noise))
        for name, noise in NOISES.items()
        for epsilon in table.epsilons(ALIBI_EPSILONS[table.classes])
    ]
    table.write(table.measure(entries))


if __name__ == "__main__":
    main()
