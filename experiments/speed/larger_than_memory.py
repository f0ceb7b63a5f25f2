"""Trains on synthetic data twice the size of a cap on the process's memory (Linux).

The cap is RLIMIT_DATA. It counts all that the process allocates, and not the pages of
mapped files, which the kernel can drop. The same command must fail with streaming off.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from experiments import recording

COLUMNS, BATCH = 1024, 8192


def batch(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns rows whose best possible accuracy is about 90%."""
    rng = np.random.default_rng(seed)
    y = rng.integers(10, size=BATCH)
    x = rng.standard_normal((BATCH, COLUMNS), np.float32)
    return x + 3 * np.eye(10, COLUMNS, dtype=np.float32)[y], y


def write(path: Path, seeds: range) -> Path:
    if path.suffix == ".npz":
        x = np.memmap(
            path.with_suffix(".raw"), "f", "w+", shape=(len(seeds), BATCH, COLUMNS)
        )
        y = np.empty(x.shape[:2], int)
        for place, seed in enumerate(seeds):
            x[place], y[place] = batch(seed)
        np.savez(path, x=x.reshape(-1, COLUMNS), y=y.ravel())
        path.with_suffix(".raw").unlink()
        return path
    names = [*(f"x{i}" for i in range(COLUMNS)), "label"]
    tables = (pa.table([*x.T.copy(), y], names) for x, y in map(batch, seeds))
    first = next(tables)
    with parquet.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    return path


def train(data: Path, test: Path, cap: int, **environment: str) -> dict | None:
    """Returns the report, or None if the command fails."""
    line = (
        "-m labeldp_jax train --classes 10 --method alibi --prior none --model linear"
    )
    line += " --epochs 1 --epsilon 2 --json"
    out = Path(tempfile.mkdtemp(dir=data.parent), "run")
    finished = subprocess.run(
        [sys.executable, *line.split(), "--data", data, "--test", test, "--out", out],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if environment else None,
        # Arrow's own allocator reserves a gigabyte that it does not use, which the cap counts.
        env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"} | environment,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    return None if finished.returncode else json.loads(finished.stdout)


def main() -> None:
    parser = recording.parser(__doc__, names=["npz", "parquet"])
    parser.add_argument("--cap", type=float, default=1.5, help="in GB")
    options = parser.parse_args()
    cap = int(options.cap * 1e9)
    count = -(-2 * cap // (4 * BATCH * COLUMNS))
    rows = []
    for suffix in options.names:
        with tempfile.TemporaryDirectory() as folder:
            data = write(Path(folder, f"train.{suffix}"), range(1, count + 1))
            test = write(Path(folder, f"test.{suffix}"), range(1))
            if (report := train(data, test, cap)) is None:
                sys.exit("The command failed under the cap.")
            held = train(data, test, cap, LABELDP_STREAM_MB="1000000")
        rows.append(
            {
                "Format": suffix,
                "Data, GB": f"{4e-9 * count * BATCH * COLUMNS:.1f}",
                "Cap, GB": f"{options.cap:g}",
                "Accuracy %": f"{100 * report['test_accuracy']:.1f}",
                "Seconds": f"{report['seconds']:.0f}",
                "Without streaming": "fails" if held is None else "runs",
            }
        )
    recording.publish(options, "larger-than-memory", recording.markdown(rows))


if __name__ == "__main__":
    main()
