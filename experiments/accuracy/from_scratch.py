"""Deep networks on images with no outside data: test accuracy under pure DP, and minutes.

A run takes up to an hour on two cores, so name the ones to make. Each resumes if it was
killed, and the table lists all that have finished.

    python experiments/accuracy/from_scratch.py --cifar10 cifar10.npz cifar10-auto-1
"""

import argparse
import json
import os
import platform
from pathlib import Path

import jax

import labeldp_jax as ldp
from labeldp_jax import storage

FAST = {"model": "fast-cnn"}
ALIBI = {"method": "alibi", "effort": "high", **FAST}
AUTO = {"effort": "high"}
RUNS = {
    "cifar10-counts-1": {"method": "cluster-counts", "epsilon": 1, "epochs": 5, **FAST},
    **{f"cifar10-alibi-{e}": {"epsilon": e, **ALIBI} for e in (1, 8)},
    "cifar10-alibi-2.1": {"epsilon": 2.1, "epochs": 40, **ALIBI},
    "cifar10-auto-1": {"epsilon": 1, **AUTO},
    "cifar100-auto-3": {"epsilon": 3, **AUTO},
    **{f"fashion_mnist-auto-{e}": {"epsilon": e, **AUTO} for e in (1, 4)},
}
RESULTS = Path(__file__).parents[1] / "results" / "from-scratch.json"


def measure(source: str, settings: dict, out: Path) -> dict:
    """Trains, resumes or loads one run, and returns its line. All labels here are public."""
    if (out / "report.json").exists():
        report, is_timed = ldp.load(out).report, False
    else:
        is_timed = not out.with_name(f"{out.name}.private").exists()
        report = ldp.fit(source, test=source, out=out, progress=True, **settings).report
    return {
        "settings": settings,
        "test_accuracy": report["test_accuracy"],
        "test_log_loss": report["test_log_loss"],
        "minutes": round(report["seconds"] / 60, 1) if is_timed else None,
        "chosen": report["chosen"],
        "hardware": f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(RUNS))
    parser.add_argument("--cifar10", default="tfds:cifar10")
    parser.add_argument("--cifar100", default="tfds:cifar100")
    parser.add_argument("--runs", type=Path, default=Path("runs/from-scratch"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    if unknown := {*options.names} - RUNS.keys():
        parser.error(f"there is no run {min(unknown)}")
    ldp.setup()

    path = options.results
    lines = json.loads(path.read_text()) if path.exists() else {}
    for name in options.names:
        if name not in lines:
            data = name.partition("-")[0]
            source = getattr(options, data, data)
            lines[name] = measure(source, RUNS[name], options.runs / name)
            storage.write_bytes(path, f"{json.dumps(lines, indent=1)}\n".encode())

    print("| Run | Model | Test accuracy % | Minutes |\n|-|-|-|-|")
    for name in filter(lines.__contains__, RUNS):
        line = lines[name]
        kind, accuracy = line["chosen"]["model"]["kind"], line["test_accuracy"]
        print(f"| {name} | {kind} | {100 * accuracy:.1f} | {line['minutes'] or ''} |")


if __name__ == "__main__":
    main()
