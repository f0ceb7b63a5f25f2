"""Deep networks on images with no outside data, under pure DP: test accuracy.

A run takes up to an hour on two cores, and resumes if it was killed. Finished ones are kept in
from_scratch.json, with their minutes if they were made in one go. Remove one there to repeat it.
"""

import json
from pathlib import Path

import labeldp_jax as ldp
from experiments import recording
from labeldp_jax import storage

FAST = {"model": "fast-cnn"}
ALIBI = {"method": "alibi", "effort": "high", **FAST}
AUTO = {"effort": "high"}
RUNS = {
    "cifar10-auto-1": {"epsilon": 1, **AUTO},
    "cifar10-counts-1": {"method": "cluster-counts", "epsilon": 1, "epochs": 5, **FAST},
    "cifar10-alibi-1": {"epsilon": 1, **ALIBI},
    "cifar10-alibi-2.1": {"epsilon": 2.1, "epochs": 40, **ALIBI},
    "cifar10-alibi-8": {"epsilon": 8, **ALIBI},
    "cifar100-auto-3": {"epsilon": 3, **AUTO},
    "fashion_mnist-auto-1": {"epsilon": 1, **AUTO},
    "fashion_mnist-auto-4": {"epsilon": 4, **AUTO},
}
FINISHED = Path(__file__).with_suffix(".json")


def measure(name: str) -> dict:
    """Trains, resumes or loads one run, and returns its figures."""
    data, out = name.partition("-")[0], recording.RUNS / "from-scratch" / name
    source = str(recording.DATA / f"{data}.npz") if "cifar" in data else data
    is_fresh = not out.with_name(f"{name}.private").exists()
    if (out / "report.json").exists():
        report = ldp.load(out).report
    else:
        report = ldp.fit(
            source, test=source, out=out, progress=True, **RUNS[name]
        ).report
    return {
        "test_accuracy": report["test_accuracy"],
        "model": report["chosen"]["model"]["kind"],
        "epochs": report["chosen"]["epoch"],
        "minutes": round(report["seconds"] / 60, 1) if is_fresh else None,
        "hardware": recording.hardware(),
    }


def row(name: str, figures: dict) -> dict:
    return {
        "Data": name.partition("-")[0],
        "Method": f"`{RUNS[name].get('method', 'auto')}`",
        "Epsilon": RUNS[name]["epsilon"],
        "Model": f"`{figures['model']}`",
        "Epochs": figures["epochs"],
        "Test accuracy %": f"{100 * figures['test_accuracy']:.1f}",
    }


def main() -> None:
    options = recording.begin(recording.parser(__doc__, names=RUNS))
    finished = json.loads(FINISHED.read_text()) if FINISHED.exists() else {}
    for name in options.names:
        if name not in finished:
            finished[name] = measure(name)
            storage.write_bytes(
                FINISHED, f"{json.dumps(finished, indent=1)}\n".encode()
            )
    rows = [row(name, finished[name]) for name in RUNS if name in finished]
    recording.publish(options, "from-scratch", recording.markdown(rows))


if __name__ == "__main__":
    main()
