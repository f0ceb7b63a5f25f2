"""On one accelerator: the tests' device paths, the benchmark, and ALIBI on two networks.

It needs the extras `test` and `peers`, and JAX for that accelerator. Each part has a time
limit, and together they stay under ten minutes. fast-cnn trains on Fashion-MNIST, beside the
same network in PyTorch if that is installed. Flags that this script does not know go to
`labeldp train` for WRN-28-4, such as --data tfds:cifar10.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
TESTS = (
    "randomness",
    "models",
    "augment",
    "training",
    "runtime/test_devices.py",
    "mechanisms/test_randomizers.py",
)
LIMITS = {
    "tests": 160,
    "benchmark": 240,
    "wrn": 80,
    "fast-cnn": 70,
    "fast-cnn-torch": 40,
}


def _stand_in(path: Path, rows: int, test_rows: int = 0) -> Path:
    """Writes synthetic images of CIFAR-10's shape, which time as well as real ones."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=rows)
    x = rng.integers(128, size=(rows, 32, 32, 3), dtype=np.uint8)
    x += (12 * y).astype(np.uint8)[:, None, None, None]
    test = {"x_test": x[:test_rows, ::-1], "y_test": y[:test_rows]}
    np.savez(path, x=x, y=y, classes=10, **(test if test_rows else {}))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--rehearse", action="store_true", help="a little of each, on any device"
    )
    parser.add_argument("--parts", nargs="+", default=[*LIMITS], choices=LIMITS)
    options, flags = parser.parse_known_args()
    probe = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
    device = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
    if device.startswith("cpu") and not options.rehearse:
        sys.exit(
            "JAX sees no accelerator. Install its build for yours, or give --rehearse."
        )
    print(f"device: {device}", flush=True)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        data = _stand_in(
            Path(folder, "images.npz"), 150 if options.rehearse else 50_000
        )
        tests = " ".join(
            f"tests/{t}"
            for t in (["augment/test_basic.py"] if options.rehearse else TESTS)
        )
        work = "--repeats 3 --skip compile --names loss"
        if not options.rehearse:  # The encoders are left out, since they download.
            work += " cnn wrn mlp-teachers cnn-teachers views"
        alibi = (
            "--method alibi --model wrn-28-4 --prior none --epsilon 2 --batch-size 128"
        )
        alibi += f" --epochs {1 if options.rehearse else 3}"
        whole_run = ["-m", "experiments.speed.workloads.whole_run"]
        little = []
        if options.rehearse:
            few = _stand_in(Path(folder, "few.npz"), 64, test_rows=8)
            little = ["--data", few, "--epochs", "1"]
        parts = {
            "tests": f"-m pytest -q -n 4 {tests}".split(),
            "benchmark": ["-m", "experiments.speed.benchmark", *work.split()],
            "wrn": [
                *f"-m labeldp_jax train {alibi}".split(),
                *("--data", data, "--out", f"{folder}/run", *flags),
            ],
            "fast-cnn": [*whole_run, "ours", *little],
            "fast-cnn-torch": [*whole_run, "pytorch", *little],
        }
        failed = []
        for name in options.parts:
            if name == "fast-cnn-torch" and not importlib.util.find_spec("torch"):
                print(f"{name}: left out, since PyTorch is not installed", flush=True)
                continue
            start = time.perf_counter()
            status = subprocess.call(
                ["timeout", str(LIMITS[name]), sys.executable, *parts[name]],
                cwd=ROOT,
            )
            print(
                f"{name}: status {status}, {time.perf_counter() - start:.0f} s",
                flush=True,
            )
            failed += [name] * bool(status)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
