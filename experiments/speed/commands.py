"""The time and peak memory of whole commands, as a user runs them (Linux).

The large tables are synthetic. Each command has empty caches, except on Adult, where the
second of two runs counts.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet
from scipy import special

from experiments import recording

LABELDP = [sys.executable, "-m", "labeldp_jax"]
MILLION = 1_000_000


def measure(command: list[str], folder: Path) -> tuple[bytes, float, float]:
    """Runs a command in `folder`, and returns its output, its seconds and its peak GB."""
    own = {
        "LABELDP_CACHE": str(folder / "cache"),
        "LABELDP_STATE": str(folder / "state"),
    }
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=log, cwd=folder, env=os.environ | own
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(log.read().decode())
        return output.read(), seconds, usage.ru_maxrss * 1024 / 1e9


def rare(rows: int, seed: int, columns: int) -> pa.Table:
    """Eight of the columns matter, and about 1% of the labels are positive."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((columns, rows), np.float32)
    logits = np.linspace(0.3, 0.7, 6) @ x[:6] + 0.4 * x[6] * x[7] - 5.45
    label = (rng.random(rows) < special.expit(logits)).astype(np.int8)
    return pa.table({f"x{i}": column for i, column in enumerate(x)} | {"label": label})


def _nothing(_: Path) -> None:
    pass


def _adult(folder: Path) -> None:
    table = pd.read_csv(recording.DATA / "adult.csv.gz", index_col=0)
    table.assign(income=np.int8(table.income.str.contains(">"))).to_csv(
        folder / "t.csv", index=False
    )


def _wide(folder: Path) -> None:
    parquet.write_table(rare(5 * MILLION, 0, 30), folder / "t.parquet")


def _long(folder: Path) -> None:
    with csv.CSVWriter(folder / "t.csv", rare(1, 0, 9).schema) as writer:
        for seed in range(10):
            writer.write_table(rare(MILLION, seed, 9))


def _scored(folder: Path) -> None:
    rng = np.random.default_rng(0)
    scores = special.expit(rng.normal(size=10 * MILLION) - 2)
    labels = np.int8(rng.random(len(scores)) < scores)
    csv.write_csv(pa.table({"score": scores, "label": labels}), folder / "t.csv")


def _asked(folder: Path) -> None:
    """Writes a table of ids and labels, and a request for all of them in bags of 50."""
    from labeldp_jax.app.exchange.messages import Query, Request
    from labeldp_jax.data.tables.labels import identifiers

    rng, count = np.random.default_rng(0), 10 * MILLION
    ids = pa.chunked_array([rng.permutation(count) + 10**11])
    csv.write_csv(
        pa.table({"id": ids, "y": rng.binomial(1, 0.01, count)}), folder / "t.csv"
    )
    bags = (rng.permutation(count) // 50).astype(np.int32)
    query = Query(
        "counts", 1.0, np.sort(identifiers(ids, "id")), bags, np.zeros(bags.max() + 1)
    )
    Request({"classes": [0, 1]}, (query,)).write(folder / "post")


_TWO = "--classes 2 --epsilon 1"
# What the command works on, what writes that, and its arguments.
CASES = {
    "images": (
        "Fashion-MNIST",
        _nothing,
        "train --data fashion_mnist --epsilon 1 --out run",
    ),
    "adult": (
        "Adult as CSV",
        _adult,
        f"train --data t.csv --label income {_TWO} --out run",
    ),
    "rows": (
        "Parquet, 5 million rows of 30 columns",
        _wide,
        f"train --data t.parquet {_TWO} --out run",
    ),
    "randomize": (
        "CSV, 10 million rows of 10 columns",
        _long,
        f"randomize --data t.csv {_TWO} --out noisy.csv",
    ),
    "evaluate": (
        "CSV, 10 million scores",
        _scored,
        f"evaluate --data t.csv --scores score {_TWO} --out run",
    ),
    "answer": (
        "CSV, 10 million ids",
        _asked,
        "answer post --data t.csv --id id --classes 2 --ledger ledger.json --budget 1",
    ),
}


def timed(name: str) -> dict[str, str]:
    data, write, line = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # In another process, since a child's peak memory starts from its parent's.
        writer = multiprocessing.get_context("spawn").Process(
            target=write, args=[folder]
        )
        writer.start()
        writer.join()
        if name == "adult":
            measure([*LABELDP, *line.split(), "--out", "first"], folder)
        _, seconds, memory = measure([*LABELDP, *line.split()], folder)
    row = {"Command": f"`{line.split()[0]}`", "Data": data}
    return row | {"Seconds": f"{seconds:.0f}", "Peak GB": f"{memory:.1f}"}


def main() -> None:
    options = recording.parser(__doc__, names=CASES).parse_args()
    rows = [*map(timed, options.names)]
    recording.publish(options, "commands", recording.markdown(rows))


if __name__ == "__main__":
    main()
