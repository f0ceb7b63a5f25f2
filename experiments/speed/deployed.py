"""The time that a served model takes to start and to predict, and that `labeldp answer` takes.

    python experiments/speed/deployed.py serve adult.csv.gz
    python experiments/speed/deployed.py answer [--ids 10000000]

Each figure is of a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SERVER = """
import json, sys, time
start = time.perf_counter()
import labeldp_jax as ldp
result, rows = ldp.load("run"), json.load(open("rows.json"))
result.predict_proba(rows[0])
first, times = time.perf_counter() - start, []
for row in rows:
    start = time.perf_counter()
    result.predict_proba(row)
    times.append(1000 * (time.perf_counter() - start))
times.sort()
print(f"first prediction: {first:.2f} s; JAX imported: {'jax' in sys.modules}")
median, slow = times[len(times) // 2], times[len(times) * 99 // 100]
print(f"one row: median {median:.2f} ms, 99% within {slow:.2f} ms")
"""


def serve(adult, scratch):
    import pandas as pd

    import labeldp_jax as ldp

    table = pd.read_csv(adult).drop(columns="Unnamed: 0", errors="ignore")
    ldp.fit(
        table, "income", classes=sorted({*table.income}), epsilon=1, out=scratch / "run"
    )
    rows = table.drop(columns="income")[:1000].to_dict("records")
    (scratch / "rows.json").write_text(json.dumps(rows))
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", SERVER], cwd=scratch, check=True
    )


def ask(count, scratch):
    """Writes a table of ids and labels, and a request for all of them in bags of 50."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv

    from labeldp_jax.app.exchange.messages import Query, Request
    from labeldp_jax.data.tables.labels import identifiers

    rng = np.random.default_rng(0)
    ids = pa.chunked_array([rng.permutation(count) + 10**11])
    csv.write_csv(
        pa.table({"id": ids, "y": rng.binomial(1, 0.01, count)}), scratch / "held.csv"
    )
    bags = (rng.permutation(count) // 50).astype(np.int32)
    query = Query(
        "counts", 1.0, np.sort(identifiers(ids, "id")), bags, np.zeros(bags.max() + 1)
    )
    Request({"classes": [0, 1]}, (query,)).write(scratch / "post")


def answer(count, scratch):
    # A child begins with its parent's peak of memory, so this process stays small.
    subprocess.run(
        [sys.executable, __file__, "ask", scratch, "--ids", str(count)], check=True
    )
    flags = "answer post --data held.csv --id id --classes 2 --ledger ledger.json --budget 1"
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "labeldp_jax", *flags.split()], cwd=scratch
    )
    usage = os.wait4(child.pid, 0)[2]
    seconds, used = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(
        f"{seconds:.0f} s ({used:.0f} s of processor time), {usage.ru_maxrss / 2**20:.2f} GB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("serve", "answer", "ask"))
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--ids", type=int, default=10**7)
    arguments = parser.parse_args()
    if arguments.task == "ask":
        return ask(arguments.ids, arguments.path)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.task == "serve":
            return serve(arguments.path, Path(scratch))
        return answer(arguments.ids, Path(scratch))


if __name__ == "__main__":
    main()
