"""Measures `labeldp train` as a user runs it: test accuracy, seconds and memory.

Each draw is a new process with secret noise. Flags that this script does not know
go to `labeldp train`:

    python experiments/speed/whole_command.py --epsilons 1 2 --data fashion_mnist --method alibi
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "labeldp_jax"]


def measure(
    arguments: list[str], command: list[str] = COMMAND
) -> tuple[bytes, float, float]:
    """Returns a command's output, its seconds and its peak memory in GB (Linux)."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command + arguments, stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(log.read().decode())
        return output.read(), seconds, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--epsilons", nargs="+", required=True)
    parser.add_argument("--draws", type=int, default=3)
    options, flags = parser.parse_known_args()

    print(f"labeldp --help: {measure(['--help'])[1]:.2f} s\n")
    print("| epsilon | mean accuracy % | draws | slowest, s | peak memory, GB |")
    print("|-|-|-|-|-|")
    for epsilon in options.epsilons:
        runs = []
        for draw in range(options.draws):
            with tempfile.TemporaryDirectory() as folder:
                own = [
                    "--epsilon",
                    epsilon,
                    "--seed",
                    str(draw),
                    "--out",
                    f"{folder}/run",
                ]
                output, seconds, memory = measure(["train", "--json", *own, *flags])
            runs.append((100 * json.loads(output)["test_accuracy"], seconds, memory))
        accuracies, times, memories = zip(*runs, strict=True)
        draws = ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)
        print(
            f"| {epsilon} | {statistics.mean(accuracies):.2f} | {draws} "
            f"| {max(times):.0f} | {max(memories):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
