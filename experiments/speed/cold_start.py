"""A first `labeldp train` on Fashion-MNIST, beside the same command of an earlier commit.

The two take turns, and each run begins with no cached features or compiled programs.

    python experiments/speed/cold_start.py c488722
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from whole_command import measure

ROOT = Path(__file__).resolve().parents[2]


def cold_run(source, epsilon):
    """Returns the accuracy in %, the seconds and the peak GB of the code in `source`."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LABELDP_CACHE"] = f"{folder}/cache"
        os.chdir(source)  # `python -m` looks here first.
        flags = f"--data fashion_mnist --epsilon {epsilon} --out {folder}/run"
        output, seconds, memory = measure(["train", "--json", *flags.split()])
    return 100 * json.loads(output)["test_accuracy"], seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--epsilon", default="1")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = ["git", "archive", options.commit, "labeldp_jax"]
        packed = subprocess.check_output(archive, cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=packed, check=True)
        sources = {options.commit: earlier, "this checkout": ROOT}
        runs = {name: [] for name in sources}
        for _ in range(options.turns):
            for name, source in sources.items():
                runs[name].append(cold_run(source, options.epsilon))
    print("| Code | Accuracy % | Seconds | Peak GB |\n|-|-|-|-|")
    medians = []
    for name, own in runs.items():
        accuracies, times, memories = zip(*own, strict=True)
        medians.append(statistics.median(times))
        cells = [", ".join(f"{a:.1f}" for a in row) for row in (accuracies, times)]
        print(f"| {name} | {' | '.join(cells)} | {max(memories):.1f} |")
    print(f"\nRatio of the median times: {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
