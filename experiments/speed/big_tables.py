"""Measures the commands on tables: Adult, 5 million rows with 1% positives, and handing over.

python experiments/speed/big_tables.py adult --adult adult.csv.gz
python experiments/speed/big_tables.py rare
python experiments/speed/big_tables.py randomize
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet
from scipy import special
from whole_command import measure


def rare(rows: int, seed: int, columns: int = 30) -> pa.Table:
    """Eight of the columns matter, two of them through their product."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((columns, rows), np.float32)
    logits = np.linspace(0.3, 0.7, 6) @ x[:6] + 0.4 * x[6] * x[7] - 5.45
    label = (rng.random(rows) < special.expit(logits)).astype(np.int8)
    return pa.table({f"x{i}": column for i, column in enumerate(x)} | {"label": label})


def write(task: str, folder: Path, adult: str) -> None:
    if task == "adult":
        table = csv.read_csv(adult).drop_columns("")
        is_test = np.arange(len(table)) % 5 == 0
        csv.write_csv(table.filter(~is_test), folder / "train.csv")
        csv.write_csv(table.filter(is_test), folder / "test.csv")
    elif task == "rare":
        parquet.write_table(rare(5_000_000, 0), folder / "train.parquet")
        parquet.write_table(rare(200_000, 1), folder / "test.parquet")
    else:
        with csv.CSVWriter(folder / "train.csv", rare(1, 0, 9).schema) as writer:
            for seed in range(10):
                writer.write_table(rare(1_000_000, seed, 9))


def train(folder: Path, label: str, classes: list[str], name: str = "run") -> float:
    """Prints a run's figures, and returns its seconds."""
    data, test = (str(next(folder.glob(f"{part}.*"))) for part in ("train", "test"))
    run = f"{folder}/{name}"
    flags = [
        "--label",
        label,
        f"--classes={','.join(classes)}",
        "--epsilon",
        "1",
        "--json",
    ]
    output, seconds, memory = measure(
        ["train", "--data", data, "--test", test, "--out", run, *flags]
    )
    measure(["predict", run, "--data", test, "--out", f"{run}.parquet"])
    report = json.loads(output)
    mean = np.mean(parquet.read_table(f"{run}.parquet").column(2))
    print(
        f"{report['chosen']['method']}: AUC {report['test_auc']:.3f}, mean probability {mean:.4f} "
        f"against a rate of {1 - report['test_majority_baseline']:.4f}, {seconds:.1f} "
        f"s, {memory:.1f} GB"
    )
    return seconds


def beside_ten_lines(folder: Path, adult: str) -> None:
    """Times both in turns. The first turn fills the caches, and does not count."""
    script = [sys.executable, str(Path(__file__).with_name("ten_lines.py"))]
    turns = [
        (
            train(folder, "income", ["<=50K", ">50K"], f"run{turn}"),
            measure([adult], script)[1],
        )
        for turn in range(6)
    ]
    ours, theirs = map(statistics.median, zip(*turns[1:], strict=True))
    print(
        f"{ours:.1f} s against {theirs:.1f} s for ten lines: {ours / theirs:.1f} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("adult", "rare", "randomize"))
    parser.add_argument("--adult", default="adult.csv.gz")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process, since a child's peak memory starts from its parent's.
        writer = multiprocessing.get_context("spawn").Process(
            target=write, args=(options.task, folder, options.adult)
        )
        writer.start()
        writer.join()
        if options.task == "adult":
            beside_ten_lines(folder, options.adult)
        elif options.task == "rare":
            train(folder, "label", ["0", "1"])
        else:
            for flags in ([], ["--keep-order"]):
                common = [
                    "--data",
                    f"{folder}/train.csv",
                    "--classes",
                    "2",
                    "--epsilon",
                    "1",
                ]
                _, seconds, memory = measure(
                    [
                        "randomize",
                        *common,
                        *flags,
                        "--allow=second-release",  # Time a draw, and not a repeat.
                        "--out",
                        f"{folder}/{len(flags)}.csv",
                    ]
                )
                print(f"randomize {' '.join(flags)}: {seconds:.0f} s, {memory:.2f} GB")


if __name__ == "__main__":
    main()
