"""What the scripts for the tables of Malek et al. (2021) share: scales, runs and files.

Each finished run leaves a line in the folder of runs, so a script that is started again goes
on where it stopped, within a run too. Tables with a run in common share it. All labels here
are public.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import labeldp_jax as ldp
from experiments import recording
from labeldp_jax import array_ops, storage
from labeldp_jax.app.plans.pate.fixmatch import PRESETS
from labeldp_jax.cli import flags
from labeldp_jax.runtime import hosts

DELTA = 1e-5
NETWORKS = {10: "wrn-28-4", 100: "wrn-28-8"}
ALIBI_EPSILONS = {10: (1.0, 2.1, 8.0), 100: (2.0, 3.0, 6.3)}
PATE_EPSILONS = {10: (0.18, 0.29, 1.6), 100: (7.9, 16.0, 715.0)}
HEAD_TEACHERS = {10: 1000, 100: 250}
FAST_EPOCHS = 5
# The paper's recipe, whose authors tuned the rate and decay for each epsilon.
PAPER_RECIPE = {
    "optimizer": "sgd",
    "epochs": 200,
    "batch_size": 128,
    "learning_rate": 0.1,
    "weight_decay": 1e-4,
    "ema_decay": 0.0,
    "flip": True,
    "crop": 4,
}
# With these, a run of PATE-FM takes every row's votes, and spends no time on a student.
VOTES_ALONE = {
    "aggregator": "confident",
    "threshold": 1.0,
    "sigma1": 1000.0,
    "sigma2": 1000.0,
    "max_answers": 1,
    "steps": 1,
}

Json = dict[str, Any]


class Run(NamedTuple):
    """One model of a table: the name of its row, the arguments of `fit`, and the repeat."""

    name: str
    settings: Json
    draw: int

    @property
    def has_teachers(self) -> bool:
        return self.settings["method"] == "pate-fm"


def _parser(about: str) -> argparse.ArgumentParser:
    parser = recording.parser(about)
    add = parser.add_argument
    add(
        "--data",
        default=str(recording.DATA / "cifar10.npz"),
        help="CIFAR-10 or -100: tfds:NAME, or an .npz file",
    )
    add(
        "--scale",
        choices=("fast", "small", "paper"),
        help="fast (default): fast-cnn; small: heads on patches; paper: Wide ResNets",
    )
    add("--encoder", help="pretrained:NAME, for the small scale in place of patches")
    add("--bfloat16", action="store_true", help="for that encoder, or the networks")
    add(
        "--epochs",
        type=int,
        help=f"of a network (default: {FAST_EPOCHS}, or the paper's)",
    )
    add("--epsilon", type=float, nargs="+", help="in place of the paper's")
    add("--names", nargs="+", metavar="NAME", help="only these rows of the table")
    add("--draws", type=int, default=1)
    add("--runs", type=Path, default=recording.RUNS / "antipodes", help="the models")
    add("--jobs", type=int, default=1, help="how many commands share the runs out")
    add("--job", type=int, default=0, help="this one's number, from 0")
    flags.add_options(parser, flags.Hosts)
    return parser


def _check(options: argparse.Namespace) -> None:
    ldp.errors.integer("jobs", options.jobs, 1)
    ldp.errors.integer("job", options.job, 0, options.jobs - 1)
    ldp.errors.integer("draws", options.draws, 1)
    for epsilon in options.epsilon or ():
        ldp.errors.positive("epsilon", epsilon)
    if options.encoder and options.scale != "small":
        raise ldp.errors.SettingsError("Only the small scale takes an encoder.")
    if options.epochs is not None:
        ldp.errors.integer("epochs", options.epochs, 1)
        if options.scale == "small":
            raise ldp.errors.SettingsError("The small scale takes no epochs.")


def _count_classes(data: ldp.data.Dataset) -> int:
    named = data.classes
    classes = named if isinstance(named, int) else len(np.atleast_1d(named))
    if classes not in NETWORKS or data.test is None:
        raise ldp.errors.DataError(
            "The data need a test split, and 10 or 100 classes in their metadata."
        )
    return classes


def paper_noise(epsilon: float) -> Json:
    """Returns the caps of the preset cifar10, and its noise scaled to spend `epsilon` on them.

    The preset is the paper's run at its lowest epsilon, so there the noise is left as it is.
    """
    preset = PRESETS["cifar10"].options
    caps = {name: preset[name] for name in ("max_queries", "max_answers")}
    if epsilon == PATE_EPSILONS[10][0]:
        return caps
    mu = math.hypot(
        math.sqrt(caps["max_queries"]) / preset["sigma1"],
        math.sqrt(2 * caps["max_answers"]) / preset["sigma2"],
    )
    factor = ldp.accounting.calibrate_gaussian(
        epsilon=epsilon, delta=DELTA, l2_sensitivity=mu * (1 + 1e-6)
    )
    return caps | {name: factor * preset[name] for name in ("sigma1", "sigma2")}


def job_of_each(runs: Sequence[Run], jobs: int) -> list[int]:
    """Deals the runs out in turn. Those that have their teachers in common stay together."""
    tasks: dict[object, int] = {}
    keys = [
        ("teachers", run.draw) if run.has_teachers else place
        for place, run in enumerate(runs)
    ]
    return [tasks.setdefault(key, len(tasks)) % jobs for key in keys]


def _is_on_leader(path: Path) -> bool:
    return bool(hosts.poll(path.exists())[0])


def _stored_votes(private: Path) -> dict[str, np.ndarray]:
    """Returns the votes of a run that asked about every row, in the order of its input."""
    order, queries, votes = (
        storage.read_arrays(private / f"{name}.safetensors")["value"]
        for name in ("order", "queries", "votes")
    )
    return {"votes": votes[np.argsort(order[queries])]}


@dataclasses.dataclass(frozen=True)
class Table:
    """One script's data and scale."""

    name: str
    options: argparse.Namespace
    data: ldp.data.Dataset
    classes: int

    @classmethod
    def begin(cls, name: str, about: str) -> "Table":
        """Reads the command line and the data, and joins any other hosts."""
        parser = _parser(about)
        options = parser.parse_args()
        options.scale = options.scale or ("small" if options.encoder else "fast")
        host_flags = options.coordinator, options.hosts, options.host
        try:
            _check(options)
            ldp.setup()
            if host_flags != (None, None, None):
                hosts.join(options.coordinator or "", options.hosts, options.host)
            data = ldp.data.read(options.data)
            return cls(name, options, data, _count_classes(data))
        except ldp.errors.LabelDPError as error:
            parser.error(str(error).rstrip("."))

    def epsilons(self, usual: Sequence[float]) -> Sequence[float]:
        """Returns those that the command line gives, or else the `usual` ones."""
        return sorted({*(self.options.epsilon or usual)})

    @property
    def _shared(self) -> Json:
        """The arguments of `fit` that every run takes from the command line."""
        asked = {"encoder": self.options.encoder, "bfloat16": self.options.bfloat16}
        return {name: value for name, value in asked.items() if value}

    @property
    def model(self) -> Json:
        """The arguments of `fit` for this scale's model and its training."""
        if self.options.scale == "small":
            return {"encoder": "patches", **self._shared}
        usual = {"model": "fast-cnn", "epochs": FAST_EPOCHS, "flip": True}
        if self.options.scale == "paper":
            usual = {"model": NETWORKS[self.classes], **PAPER_RECIPE}
        return usual | self._shared | {"epochs": self.options.epochs or usual["epochs"]}

    def alibi(self, epsilon: float, **changes: Any) -> Json:
        """Returns the arguments of `fit` for ALIBI at this scale."""
        settings = {"method": "alibi", "epsilon": epsilon, **self.model}
        if self.options.scale != "small" and "post_processing" not in changes:
            settings["prior"] = "head" if self.options.scale == "fast" else "none"
        return settings | changes

    def posteriors(self, epsilons: Sequence[float]) -> list[tuple[str, Json]]:
        """Returns the paper's ALIBI; and at the fast scale, ALIBI from a linear head too."""
        priors = {"ALIBI": {}}
        if self.options.scale == "fast":
            priors = {"ALIBI from the head": {}, "plain ALIBI": {"prior": "none"}}
        return [
            (name, self.alibi(epsilon, **prior))
            for name, prior in priors.items()
            for epsilon in epsilons
        ]

    @property
    def _pate(self) -> Json:
        """The arguments of `fit` that PATE-FM's teachers and students have in common."""
        preset = f"cifar{self.classes}" if self.options.scale == "paper" else "small"
        return {"method": "pate-fm", "delta": DELTA, "preset": preset, **self._shared}

    def pate_fm(self, epsilon: float) -> Json:
        """Returns the arguments of `fit` for a student, whose epsilon holds for any votes."""
        settings = self._pate | {"epsilon": epsilon}
        if self.options.scale == "fast":
            return settings | self.model
        if settings["preset"] == "cifar10":
            settings |= paper_noise(epsilon)
        if self.options.epochs:
            settings["epochs"] = self.options.epochs
        return settings

    @functools.cached_property
    def _images_digest(self) -> str:
        return array_ops.digest(self.data.train.x, *map(np.asarray, self.data.test))

    def _path(self, labels: np.ndarray, *about: object) -> Path:
        """Returns the place in the folder of runs that these labels and this JSON have."""
        digests = self._images_digest, array_ops.digest(labels.astype(int))
        text = json.dumps([about, digests], sort_keys=True)
        return self.options.runs / hashlib.sha256(text.encode()).hexdigest()[:16]

    def _votes(self, labels: np.ndarray, draw: int) -> np.ndarray:
        """Returns int[rows, classes] of the teachers' votes, who train once for all epsilons."""
        settings = self._pate | VOTES_ALONE | {"max_queries": len(labels)}
        if self.options.scale != "paper":
            settings["teachers"] = HEAD_TEACHERS[self.classes]
        private = self._path(labels, settings, draw).with_suffix(".private")
        if not _is_on_leader(private / "votes.safetensors"):
            shared = {"classes": self.classes, "seed": draw, "progress": True}
            ldp.fit(self.data.train.x, labels, private_dir=private, **shared | settings)
        return hosts.by_leader(lambda: _stored_votes(private))["votes"]

    def fit(self, labels: np.ndarray, run: Run) -> tuple[ldp.Result, Json]:
        """Trains, resumes or loads one run, and returns it with its figures."""
        out = self._path(labels, run.settings, run.draw)
        private = out.with_suffix(".private")
        if _is_on_leader(out / "report.json"):
            result = ldp.load(out)
        else:
            votes = self._votes(labels, run.draw) if run.has_teachers else None
            result = ldp.fit(
                self.data.train.x,
                None if run.has_teachers else labels,
                votes=votes,
                classes=self.classes,
                test=self.data.test,
                seed=run.draw,
                out=out,
                private_dir=private,
                progress=True,
                **run.settings,
            )
        kept = ("guarantee", "test_accuracy", "seconds")
        figures = {name: result.report[name] for name in kept}
        if run.has_teachers and hosts.is_leader():
            analysis = storage.read_json(private / "analysis.json", "analysis")
            figures["data_dependent_epsilon"] = analysis["data_dependent_epsilon"]
            figures |= {n: result.report["chosen"][n] for n in ("teachers", "answers")}
        return result, figures

    def accuracy(self, run: Run) -> Json:
        """Returns the figures of a run on the labels as they are."""
        return self.fit(self.data.train.y, run)[1]

    def _runs(self, entries: Sequence[tuple[str, Json]]) -> list[Run]:
        known = [*dict.fromkeys(name for name, _ in entries)]
        names = self.options.names or known
        if unknown := [name for name in names if name not in known]:
            sys.exit(f"This table has no row {unknown[0]!r}; use {', '.join(known)}.")
        return [
            Run(name, settings, draw)
            for name, settings in entries
            for draw in range(self.options.draws)
            if name in names
        ]

    def measure(
        self,
        entries: Sequence[tuple[str, Json]],
        figures_of: Callable[["Table", Run], Json] = accuracy,
    ) -> list[Json]:
        """Makes this job's runs, and returns a line for each draw of each named setting.

        It ends the script if another job or host is to write the table.
        """
        runs, labels = self._runs(entries), self.data.train.y
        places = [
            self._path(labels, figures_of.__name__, run.settings, run.draw)
            for run in runs
        ]
        paths = [place.with_suffix(".json") for place in places]
        jobs = job_of_each(runs, self.options.jobs)
        for run, path, job in zip(runs, paths, jobs, strict=True):
            if job == self.options.job and not _is_on_leader(path):
                figures = figures_of(self, run)
                if hosts.is_leader():
                    storage.write_bytes(path, json.dumps(figures).encode())
        if not hosts.is_leader():
            sys.exit()
        if missing := sum(not path.exists() for path in paths):
            print(
                f"This job is done. The table is written by the first job to end with the "
                f"other {missing} of {len(runs)} runs in {self.options.runs}."
            )
            sys.exit()
        return [
            {"name": run.name, "epsilon": run.settings.get("epsilon"), "draw": run.draw}
            | json.loads(path.read_text())
            for run, path in zip(runs, paths, strict=True)
        ]

    def write(
        self, lines: list[Json], text: str | None = None, figure: Figure | None = None
    ) -> None:
        """Publishes the text and the figure, both of which default to the accuracies."""
        options = self.options
        text = text or ldp.methods.Comparison(lines).table()
        figure = figure or _plot_accuracy(lines)
        scale = Path(options.encoder or options.scale).name
        about = scale if options.encoder else f"{scale} scale"
        if options.scale == "fast":
            about = f"fast-cnn, {self.model['epochs']} epochs"
        title = f"CIFAR-{self.classes}, {about}"
        figure.suptitle(title)
        recording.publish(options, self.name, text, figure, title)


def plot_epsilons(series: dict[str, list[float | None]], ticks: Iterable[str]) -> Axes:
    """Draws a group of bars for each tick, with one of each series. None leaves a gap."""
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, width = figure.subplots(), 0.75 / len(series)
    ticks = [*ticks]
    places = np.arange(len(ticks))
    for number, (label, values) in enumerate(series.items()):
        shift = width * (number - (len(series) - 1) / 2)
        bars = axes.bar(places + shift, [v or 0 for v in values], width, label=label)
        texts = ["" if v is None else f"{round(v, 2):.3g}" for v in values]
        axes.bar_label(bars, texts, fontsize="small")
    axes.set_xticks(places, ticks)
    axes.set_xlim(-0.7, len(ticks) - 0.3)
    if max(v or 0 for values in series.values() for v in values) > 10:
        axes.set_yscale("symlog", linthresh=1)
    axes.margins(y=0.1)
    axes.set_ylabel("epsilon")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    return axes


def _plot_accuracy(lines: list[Json]) -> Figure:
    """Draws a curve for each name; or at a single epsilon, a bar."""
    comparison = ldp.methods.Comparison(lines)
    epsilon, *others = {line["epsilon"] for line in lines}
    if others:
        return comparison.plot()
    means = {
        name: np.mean(scores[epsilon]) for name, scores in comparison.scores().items()
    }
    figure = Figure(figsize=(7, 1.4 + 0.4 * len(means)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([*means], [*means.values()]), fmt="{:.1%}", padding=3)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.1), xlabel=f"test accuracy at epsilon {epsilon:g}")
    return figure
