"""Time and memory of the whole command at ten times the rows, teachers and queries.

The data are synthetic. Each command runs twice, and the second, which compiles nothing
new, is the one that counts. Linear growth is a ratio of at most 10.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
from whole_command import measure

ALIBI = "--method alibi --model mlp --epochs 3 --batch-size 256"
PATE = "--method pate --delta 1e-5 --encoder standardize --model linear --epochs 3"
PATE += " --teacher-model mlp --teacher-epochs 20"
# What grows, its smaller size, and at a size n: the rows and the flags.
CASES = {
    "rows, auto": (30_000, lambda n: (n, "")),
    "rows, alibi": (100_000, lambda n: (n, ALIBI)),
    "teachers": (100, lambda n: (100 * n, f"{PATE} --teachers {n} --max-queries 1000")),
    "queries": (
        10_000,
        lambda n: (
            100_000,
            f"{PATE} --teachers 100 --teacher-epochs 1 --max-queries {n}",
        ),
    ),
}


def run(rows: int, flags: str, folder: Path) -> tuple[float, float, int]:
    """Returns the seconds of `fit`, the peak memory in GB, and the programs compiled."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=rows)
    x = rng.standard_normal((rows, 64), np.float32) + np.eye(10, 64, dtype="f")[y]
    np.savez(folder / "data.npz", x=x, y=y)
    for _ in range(2):
        before = {*folder.glob("compiled/*-cache")}
        for features in folder.glob("features/*"):
            features.unlink()
        line = f"train --data {folder}/data.npz --classes 10 --epsilon 2 --json {flags}"
        out = Path(tempfile.mkdtemp(dir=folder), "run")
        output, _, memory = measure([*line.split(), "--out", str(out)])
    compiled = len({*folder.glob("compiled/*-cache")} - before)
    return json.loads(output)["seconds"], memory, compiled


def main() -> None:
    print("| What grows | From, to | Seconds | Ratio | Peak GB | Compiled again |")
    print("|-" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LABELDP_CACHE"] = folder
        for name, (size, case) in CASES.items():
            small, large = (run(*case(n), Path(folder)) for n in (size, 10 * size))
            print(
                f"| {name} | {size:,}, {10 * size:,} | {small[0]:.1f}, {large[0]:.1f} "
                f"| {large[0] / small[0]:.1f} | {small[1]:.1f}, {large[1]:.1f} "
                f"| {small[2] + large[2]} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
