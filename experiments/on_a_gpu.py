"""On one accelerator: the tests' device paths, the benchmark, and ALIBI on WRN-28-4.

It needs the extras `test` and `peers`, and JAX for that accelerator. Each part has a time
limit, and together they stay under ten minutes. Flags that this script does not know go
to `labeldp train`, such as --data tfds:cifar10.
"""

import argparse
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


def _stand_in(path: Path, rows: int) -> Path:
    """Writes synthetic images of CIFAR-10's shape, which time as well as real ones."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=rows)
    x = rng.integers(128, size=(rows, 32, 32, 3), dtype=np.uint8)
    np.savez(
        path, x=x + (12 * y).astype(np.uint8)[:, None, None, None], y=y, classes=10
    )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--rehearse", action="store_true", help="a little of each, on any device"
    )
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
        work = "--work loss"
        if not options.rehearse:  # The encoders are left out, since they download.
            work += " cnn wrn mlp-teachers cnn-teachers views"
        alibi = "--method alibi --model wrn-28-4 --epsilon 2 --batch-size 128"
        alibi += f" --epochs {1 if options.rehearse else 3}"
        parts = {
            "tests": (180, f"-m pytest -q -n 4 {tests}".split()),
            "benchmark": (
                290,
                f"experiments/speed/benchmark.py --repeats 3 --skip compile {work}".split(),
            ),
            "ALIBI": (
                110,
                [
                    *f"-m labeldp_jax train {alibi}".split(),
                    "--data",
                    data,
                    "--out",
                    f"{folder}/run",
                    *flags,
                ],
            ),
        }
        failed = []
        for name, (limit, arguments) in parts.items():
            start = time.perf_counter()
            status = subprocess.call(
                ["timeout", str(limit), sys.executable, *arguments], cwd=ROOT
            )
            print(
                f"{name}: status {status}, {time.perf_counter() - start:.0f} s",
                flush=True,
            )
            failed += [name] * bool(status)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
