"""Times the same work in labeldp_jax and in its peers (the extra `peers`).

Each contender has a process of its own. All forms of the peer are tried once; then ours
and the fastest take turns, so that both see the same machine. The peers get the same
setting of the memory allocator that `labeldp_jax.setup` makes.
"""

import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time

from experiments import recording
from experiments.speed.workloads import encoders
from experiments.speed.workloads.work import WORK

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
_KEEP_MEMORY = "arena_max=1", "mmap_max=0", f"trim_threshold={2**31 - 1}"


def _prepare(name: str, form: str):
    if name in encoders.MODELS:
        return encoders.prepare(name, WORK[name], form)
    if form in ("ours", "cross-entropy"):
        from experiments.speed.workloads import ours

        return (
            ours.prepare(name, WORK[name])
            if form == "ours"
            else ours.cross_entropy(WORK[name])
        )
    if name == "views":
        from experiments.speed.workloads import pillow

        return pillow.prepare(WORK[name], form)
    from experiments.speed.workloads import pytorch

    return pytorch.prepare(name, WORK[name], form)


def _serve(name: str, form: str, pipe) -> None:
    if form in ("ours", "cross-entropy"):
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

    def __init__(self, name: str, form: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, form, theirs))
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


def compare(name: str, forms: list[str], repeats: int) -> dict[str, str]:
    """Returns the row of the work `name`. A cell with two figures has ours first."""
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Contender(name, "ours"))
        peers = {form: stack.enter_context(Contender(name, form)) for form in forms}
        fastest = min(peers, key=lambda form: peers[form].time())
        sides = ours, peers[fastest]
        turns = [[side.time() for side in sides] for _ in range(repeats)]
    ratios = [theirs / own for own, theirs in turns]
    ratio = statistics.median(ratios)
    medians = [*map(statistics.median, zip(*turns, strict=True))]
    compiling = (max(s.first - m, 0) for s, m in zip(sides, medians, strict=True))
    return {
        "Work": WORK[name].title,
        "Peer": fastest,
        "Times as fast": f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        "Seconds": ", ".join(f"{seconds:.3g}" for seconds in medians),
        "Compiling, s": ", ".join(f"{seconds:.0f}" for seconds in compiling),
        "Peak GB": ", ".join(f"{side.gigabytes:.1f}" for side in sides),
    }


def main() -> None:
    parser = recording.parser(__doc__, names=WORK)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip", nargs="+", default=[], help="forms, such as compile")
    options, rows = parser.parse_args(), []
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU.
    os.environ["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{s}" for s in _KEEP_MEMORY)
    with tempfile.TemporaryDirectory() as cache:  # Both sides compile afresh.
        os.environ["LABELDP_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name in options.names:
            print(f"timing {name}", file=sys.stderr, flush=True)
            forms = [form for form in PEERS[name] if form not in options.skip]
            rows.append(compare(name, forms, options.repeats))
    recording.publish(options, "benchmark", recording.markdown(rows))


if __name__ == "__main__":
    main()
