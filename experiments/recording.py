"""What the experiments share: their flags, resuming, and writing a table into the results page."""

import argparse
import functools
import hashlib
import json
import os
import platform
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import labeldp_jax as ldp
from labeldp_jax import storage

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"
RUNS = ROOT / "runs"
DATA = Path(os.environ.get("LABELDP_DATA", ROOT / "data"))


def parser(
    about: str,
    *,
    names: Iterable[str] = (),
    epsilons: Sequence[float] = (),
    draws: int | None = None,
) -> argparse.ArgumentParser:
    """Returns a parser with `--write`, and a flag for each default that is given."""
    parser = argparse.ArgumentParser(
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--write", action="store_true", help="put the table in docs/results.md")
    if names := [*names]:
        add("--names", nargs="+", default=names, choices=names, help="only these")
    if epsilons:
        add("--epsilons", type=float, nargs="+", default=[*map(float, epsilons)])
    if draws:
        add("--draws", type=int, default=draws)
    return parser


def begin(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Reads the command line, and sets the library up. All labels here are public."""
    options = parser.parse_args()
    ldp.setup()
    warnings.simplefilter("ignore")
    return options


@functools.cache
def hardware() -> str:
    """Names the devices that JAX computes on, and its version."""
    import jax  # Not before: a child's peak memory starts from its parent's.

    devices = jax.devices()
    kind = f"{len(devices)} x {devices[0].device_kind}"
    if devices[0].platform == "cpu":
        kind = f"{os.cpu_count()} cores of {_processor()}"
    return f"{kind}, with JAX {jax.__version__}"


def _processor() -> str:
    if sys.platform != "linux":
        return platform.processor()
    about = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", about)
    vectors = "AVX-512" if "avx512f" in about else "AVX2"
    return f"{name[1]} ({vectors})" if name else platform.machine()


@functools.cache
def _code() -> str:
    """Returns a digest of the library and of the running script's folder."""
    folders = Path(ldp.__file__).parent, Path(sys.argv[0]).parent
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def resumable(function: Callable) -> Callable:
    """Keeps each result, as JSON, for as long as the code and the hardware stay the same.

    The function's arguments must be plain values.
    """

    @functools.wraps(function)
    def remembering(*arguments):
        call = [sys.argv[0], function.__name__, arguments, _code(), hardware()]
        name = hashlib.sha256(json.dumps(call).encode()).hexdigest()[:16]
        path = RUNS / "figures" / f"{name}.json"
        if not path.exists():
            storage.write_bytes(path, json.dumps(function(*arguments)).encode())
            print(*arguments, path.read_text()[:200], file=sys.stderr, flush=True)
        return json.loads(path.read_text())

    return remembering


def spread(values: Sequence[float], digits: int) -> str:
    """Returns the mean, and of several values their standard deviation too."""
    mean = f"{np.mean(values):.{digits}f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {np.std(values, ddof=1):.{digits}f}"


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns a table with a column for each key. A cell that a row lacks is blank."""
    columns = [*dict.fromkeys(key for row in rows for key in row)]
    lines = [columns, ["-"] * len(columns)]
    lines += [[str(row.get(key, "")) for key in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish(
    options: argparse.Namespace,
    name: str,
    table: str,
    figure: Figure | None = None,
    caption: str = "",
) -> None:
    """Prints a table and saves its plot. With `--write` they take the page's block `name`."""
    print(table)
    parts = [table]
    if figure is not None:
        path = (PAGE.parent if options.write else RUNS) / f"{name}.png"
        storage.write_figure(path, figure)
        print(f"The plot is {path}.")
        parts.append(f"![{caption}]({path.name})")
    if not options.write:
        return
    command = shlex.join(["python", *sys.orig_argv[1:]])
    parts.append(f"Measured on {hardware()}, by:\n\n```sh\n{command}\n```")
    start, end = f"<!-- table: {name} -->\n", "\n<!-- end -->"
    before, found, rest = PAGE.read_text().partition(start)
    if not found:
        sys.exit(f"{PAGE} has no line {start.strip()}")
    after = rest[rest.index(end) :]
    storage.write_bytes(PAGE, (before + start + "\n\n".join(parts) + after).encode())
