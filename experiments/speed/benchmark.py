"""Times the same work in labeldp_jax and in its peers (the extra `peers`).

Each contender has a process of its own. All forms of the peer are tried once; then ours
and the fastest take turns, so that both see the same machine. The peers get the same
setting of the memory allocator that `labeldp_jax.setup` makes.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from workloads import encoders
from workloads.work import WORK

PEERS = {
    "cnn": ("loop", "compile"),
    "wrn": ("loop", "compile"),
    "mlp-teachers": ("loop", "vmap", "compile"),
    "cnn-teachers": ("loop", "vmap", "compile"),
    "views": ("loop", "workers"),
    "loss": ("cross-entropy",),
    "dinov2": ("transformers",),
    "minilm": ("transformers",),
}
_SIZE = 2048  # Of the matrix product that measures the machine.
_KEEP_MEMORY = "arena_max=1", "mmap_max=0", f"trim_threshold={2**31 - 1}"


def _prepare(name: str, form: str):
    if name in encoders.MODELS:
        return encoders.prepare(name, WORK[name], form)
    if form in ("ours", "cross-entropy"):
        from workloads import ours

        if name == "product":
            return ours.matrix_product(_SIZE)
        return (
            ours.prepare(name, WORK[name])
            if form == "ours"
            else ours.cross_entropy(WORK[name])
        )
    if name == "views":
        from workloads import pillow

        return pillow.prepare(WORK[name], form)
    from workloads import pytorch

    return pytorch.prepare(name, WORK[name], form)


def _serve(name: str, form: str, tuned: bool, pipe) -> None:
    if tuned and form in ("ours", "cross-entropy"):
        import labeldp_jax

        labeldp_jax.setup()
    run = _prepare(name, form)
    while pipe.recv():
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6))


class Contender(contextlib.AbstractContextManager):
    """A process that does its work on request. The first time, it compiles too."""

    def __init__(self, name: str, form: str, tuned: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, form, tuned, theirs))
        self._process.start()
        theirs.close()
        self.first = self.time()

    def time(self) -> float:
        self._pipe.send(True)
        seconds, self.gigabytes = self._pipe.recv()
        return seconds

    def __exit__(self, *_) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(False)
        self._process.join()


def compare(name: str, forms: list[str], repeats: int, tuned: bool) -> list[dict]:
    """Returns a line for each target of the work `name`."""
    work = WORK[name]
    with contextlib.ExitStack() as stack:
        sides = {
            form: stack.enter_context(Contender(name, form, tuned))
            for form in ("ours", *forms)
        }
        trials = {form: sides[form].time() for form in forms}
        against = {peer: peer for peer in work.targets if peer in forms}
        against["best"] = min(trials, key=trials.get, default="ours")
        times = {form: [] for form in ("ours", *against.values())}
        for _ in range(repeats):
            for form, seconds in times.items():
                seconds.append(sides[form].time())

    def figures(form: str) -> dict:
        seconds = statistics.median(times[form])
        return {
            "seconds": seconds,
            "compile_seconds": max(sides[form].first - seconds, 0),
            "gigabytes": sides[form].gigabytes,
            "flops": work.flops / seconds,
        }

    return [
        {
            "work": work.title,
            "peer": form,
            "target": work.targets.get(peer),
            "ratios": sorted(
                b / a for a, b in zip(times["ours"], times[form], strict=True)
            ),
            "ours": figures("ours"),
            "theirs": figures(form),
            "trials": trials,
        }
        for peer, form in against.items()
        if peer in work.targets or form not in work.targets
    ]


def _row(line: dict, peak: float) -> str:
    ratios, sides = line["ratios"], (line["ours"], line["theirs"])
    cells = [
        line["work"],
        line["peer"],
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        f"{line['target'] or ''}",
        ", ".join(f"{side['seconds']:.3g}" for side in sides),
        ", ".join(f"{side['compile_seconds']:.0f}" for side in sides),
        ", ".join(f"{side['gigabytes']:.1f}" for side in sides),
        ", ".join(f"{side['flops'] / peak:.0%}" for side in sides if side["flops"]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", default=[*WORK], choices=WORK)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip", nargs="+", default=[], help="forms, such as compile")
    parser.add_argument(
        "--plain", action="store_true", help="without labeldp_jax.setup"
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()

    tuned, lines = not options.plain, []
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU.
    if tuned:
        os.environ["GLIBC_TUNABLES"] = ":".join(
            f"glibc.malloc.{s}" for s in _KEEP_MEMORY
        )
    with tempfile.TemporaryDirectory() as cache:  # Both sides compile afresh.
        os.environ["LABELDP_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with Contender("product", "ours", tuned) as product:
            fastest = product.first
            for name in options.work:
                # A shared machine's rate varies, so it is measured again and again.
                fastest = min(fastest, *(product.time() for _ in range(10)))
                forms = [form for form in PEERS[name] if form not in options.skip]
                print(f"timing {name}", file=sys.stderr, flush=True)
                lines += compare(name, forms, options.repeats, tuned)
    peak = 2 * _SIZE**3 / fastest
    print(f"Matrix products: {peak / 1e9:.0f} GFLOP/s. Pairs are ours, then theirs.\n")
    print(
        "| Work | Peer | Times as fast | Target | Seconds | Compiling, s | Peak GB | "
        "Share of that rate |"
    )
    print("|-" * 8 + "|", *(_row(line, peak) for line in lines), sep="\n")
    if options.json:
        options.json.write_text(
            json.dumps({"peak_flops": peak, "lines": lines}, indent=1)
        )


if __name__ == "__main__":
    main()
