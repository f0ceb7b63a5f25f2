"""Two parties, and weekly updates, beside one run of `auto` by one party on all rows.

    python experiments/accuracy/deployed.py FOLDER [NAME ...] [--draws 3] [--ways auto weekly]

FOLDER is as for tables.py. The last fifth of each table is the test set. A cell is the mean and the
deviation over the draws of the AUC, or for housing of R^2.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import tables
from sklearn import metrics

import labeldp_jax as ldp

WEEKS = 10


def load(folder, name):
    """Returns the features with an id, the labels, their kind, and how to read the columns."""
    if name == "housing":
        x = pd.read_csv(folder / "tables/housing.csv.gz").sample(frac=1, random_state=0)
        y, kind, codes = (
            x.pop("median_house_value").to_numpy(),
            {"range": (0, 500_001)},
            [],
        )
    else:
        (x, y, codes), kind = tables.load(folder, name), {"classes": 2}
    return (
        x.assign(id=[f"row {n}" for n in range(len(x))]),
        y,
        kind,
        {"categorical": codes},
    )


def one_party(x, y, kind, options, scratch):
    return ldp.fit(x, y, **kind, **options)


def two_parties(x, y, kind, options, scratch):
    holder = {"id": "id", "ledger": scratch / "ledger", "budget": options["epsilon"]}
    holder["noise_seed"] = options["noise_seed"]
    while True:
        try:
            return ldp.fit(
                x, exchange=scratch / "post", out=scratch / "run", **kind, **options
            )
        except ldp.errors.WaitingError:
            ldp.answer(scratch / "post", x[["id"]].assign(y=y), **kind, **holder)


def randomized(x, y, kind, options, scratch):
    """The holder hands over randomized labels, and `auto` learns from those."""
    mechanism = "rr" if "classes" in kind else "unbiased"
    return ldp.fit(x, y, mechanism=mechanism, **kind, **options)


def weekly(x, y, kind, options, scratch):
    ledger = {"ledger": scratch / "ledger", "budget": options["epsilon"]}
    for week in range(WEEKS):
        end = len(x) * (week + 1) // WEEKS
        runs = {
            "out": scratch / f"{week}",
            "update": scratch / f"{week - 1}" if week else None,
        }
        seed = {"noise_seed": WEEKS * options["noise_seed"] + week}
        result = ldp.fit(x[:end], y[:end], **kind, **options | seed, **runs, **ledger)
    assert result.report["ledger"]["spent"]["epsilon"] == options["epsilon"]
    return result


WAYS = {
    "auto": one_party,
    "two parties": two_parties,
    "randomized": randomized,
    "weekly": weekly,
}


def score(way, x, y, kind, options):
    cut = len(x) * 4 // 5
    with tempfile.TemporaryDirectory() as scratch:
        result = WAYS[way](x[:cut], y[:cut], kind, options, Path(scratch))
    if "range" in kind:
        return metrics.r2_score(y[cut:], result.predict(x[cut:]))
    return metrics.roc_auc_score(y[cut:], result.predict_proba(x[cut:])[:, 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "names", nargs="*", default=["adult", "ad_clicks", "sms", "housing"]
    )
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.3, 1])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=[*WAYS])
    arguments = parser.parse_args()
    ldp.setup()
    warnings.simplefilter("ignore")
    print(f"| Table | Epsilon | {' | '.join(arguments.ways)} |")
    print("|-|-|" + "-|" * len(arguments.ways))
    for name in arguments.names:
        x, y, kind, reading = load(arguments.folder, name)
        for epsilon in arguments.epsilons:
            usual = {"epsilon": epsilon, "id": "id", **reading}
            draws = [
                usual | {"seed": n, "noise_seed": n} for n in range(arguments.draws)
            ]
            scores = [
                [score(way, x, y, kind, one) for one in draws] for way in arguments.ways
            ]
            cells = (
                f"{np.mean(row):.3f} ± {np.std(row, ddof=1):.3f}" for row in scores
            )
            print(f"| {name} | {epsilon:g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
