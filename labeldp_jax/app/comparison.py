"""Compares methods or mechanisms at equal settings, on data that are not secret."""

import dataclasses
import hashlib
import itertools
import json
import re
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from labeldp_jax import array_ops, errors, labels, storage
from labeldp_jax.app import fitting, inputs, own_training, reporting
from labeldp_jax.app.plans.base import WEIGHTS, MethodFunction
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.reading import Reading
from labeldp_jax.app.run import folders
from labeldp_jax.base import Json, Progress
from labeldp_jax.data.label_readers import NumberReader
from labeldp_jax.labels.class_values import Classes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Entry = Mapping[str, Any] | Callable[[float], Mapping[str, Any]]
"""Arguments of `fit`, or a function from epsilon to them."""


def _usual_metric(runs: Sequence[Mapping[str, Any]]) -> str:
    # Noise can hide the accuracy on randomized test labels, but not the baseline.
    of_classes = ("test_accuracy", "test_majority_baseline")
    are_classes = any(run.get(name) is not None for run in runs for name in of_classes)
    return "test_accuracy" if are_classes else "test_r2"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Holds the test scores that `compare` measured, and shows them as a table or a plot.

    Attributes:
      runs: One dictionary for each trained model. It has the entry's `name`, the `epsilon`, the
        number of the repeat as `draw`, and the scores, guarantee and time from its report.
    """

    runs: Sequence[Mapping[str, Any]]

    def scores(self, metric: str | None = None) -> dict[str, dict[float, list[float]]]:
        """Returns the value of `metric` in each repeat, by the entry's name and then by epsilon.

        The default metric is "test_accuracy", or "test_r2" for numeric labels.
        """
        metric = metric or _usual_metric(self.runs)
        scores: dict[str, dict[float, list[float]]] = {}
        for run in self.runs:
            name, delta = run["name"], run["guarantee"]["delta"]
            name += f" (delta {delta:g})" if delta and "delta" not in name else ""
            name += " (no privacy)" if delta is None else ""
            # Such an epsilon is worth less for a label than the others in its column.
            if run["guarantee"].get("neighbours") == "add-remove":
                name += " (add-remove)"
            scores.setdefault(name, {}).setdefault(run["epsilon"], []).append(
                run[metric]
            )
        return scores

    def table(self, metric: str | None = None) -> str:
        """Returns a Markdown table of the mean and standard deviation of `metric` over repeats.

        Accuracy is shown in percent.
        """
        metric = metric or _usual_metric(self.runs)
        factor, digits = (100, 1) if metric == "test_accuracy" else (1, 3)
        epsilons = sorted({run["epsilon"] for run in self.runs})

        def cell(draws: list[float]) -> str:
            draws = [draw for draw in draws if draw is not None]
            mean = f"{factor * np.mean(draws):.{digits}f}" if draws else ""
            spread = (
                f" ± {factor * np.std(draws, ddof=1):.{digits}f}" if draws[1:] else ""
            )
            return mean + spread

        rows = [["epsilon", *(f"{e:g}" for e in epsilons)], ["-"] * (len(epsilons) + 1)]
        for name, scores in self.scores(metric).items():
            rows.append([name, *(cell(scores.get(e, [])) for e in epsilons)])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def plot(self, metric: str | None = None) -> "Figure":
        """Plots the mean of `metric` against epsilon, with bars of one standard deviation."""
        from matplotlib.figure import Figure

        metric = metric or _usual_metric(self.runs)
        figure = Figure(figsize=(8, 4.8), layout="constrained")
        axes = figure.subplots()
        for name, scores in self.scores(metric).items():
            epsilons = sorted(scores)
            # A score that is None becomes NaN, which leaves a gap in the line.
            draws = [np.array(scores[epsilon], float) for epsilon in epsilons]
            spreads = [np.std(d, ddof=1) if len(d) > 1 else 0 for d in draws]
            axes.errorbar(
                epsilons,
                [np.mean(d) for d in draws],
                spreads,
                marker=".",
                capsize=3,
                label=name,
            )
        ticks = sorted({run["epsilon"] for run in self.runs})
        axes.set(xscale="log", xlabel="epsilon", ylabel=metric.replace("_", " "))
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
        return figure


def _inputs_of_own(x: Any, y: Any, options: Mapping[str, Any]) -> inputs.Inputs:
    """Reads the data for a training function, as `fit` would."""
    if not callable(options["train"]):
        raise errors.SettingsError(
            f"train must be a function, got {options['train']!r}."
        )
    weighted_by = (name for name in WEIGHTS if options.get(name) is not None)
    own_training.check_options(weighted_by, ())
    reading = Reading(**Reading.among(options)).with_encoder(
        options.get("encoder"), options.get("bfloat16"), Progress()
    )
    sources = {name: options.get(name) for name in ("test", "test_manifest")}
    return inputs.check(x, y, options["classes"], reading, **sources)


def _report_of_own(x: Any, y: Any, options: Mapping[str, Any]) -> Json:
    """Calls the training function in `options`, and reports on it as `fit` would."""
    data = _inputs_of_own(x, y, options)
    assert data.test is not None
    settings = {name: options.get(name) for name in ("epsilon", "delta", "seed")}
    start = time.perf_counter()
    space = data.space
    if isinstance(space, NumberReader):
        model = own_training.call(
            options["train"], data.x, space.unscaled(data.y), **settings
        )
        outputs = own_training.number_outputs(model, data.test.x, space)
    else:
        model = own_training.call(options["train"], data.x, data.y, **settings)
        outputs = own_training.log_probabilities(model, data.test.x, space.outputs)
    claimed = own_training.claim(options["epsilon"], options.get("delta"))
    return {
        "method": "custom",
        "chosen": {},
        "guarantee": dataclasses.asdict(
            own_training.stated_guarantee(model) or claimed
        ),
        "seconds": round(time.perf_counter() - start, 2),
        **reporting.test_scores(data, outputs),
    }


def _options_of(entry: Entry, epsilon: float, draw: int, shared: Json) -> Json:
    """Returns the arguments of `fit`, or of a training function, for one run."""
    own = entry(epsilon) if callable(entry) else entry
    if "train" in own:
        own_training.check_options(own, ("train", "epsilon", "delta"))
    options = {"epsilon": epsilon, "seed": 0, **shared, **own}
    for seed in ("seed", "noise_seed"):
        if options.get(seed) is not None:
            options[seed] += draw
    if options.get("method") == "none":
        options |= {"epsilon": None, "delta": None}
    return options


def _checked(name: str, epsilon: float, x: Any, y: Any, options: Json) -> str:
    """Raises whatever an entry would before it trains. Returns a digest of its data and options."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Its runs will give them.
            if "train" in options:
                data = _inputs_of_own(x, y, options)
            else:
                data = fitting.check(x, y, **options)
    except errors.LabelDPError as error:
        error.add_note(
            f"This is the entry {name!r} at epsilon {epsilon:g}. Nothing has run."
        )
        raise
    assert data.test is not None
    settings = {
        key: _described(value) for key, value in options.items() if key != "test"
    }
    test = array_ops.digest(np.asarray(data.test.x), data.test.y)
    text = json.dumps([settings, data.digests(), test], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _described(value: object) -> str:
    """Returns a function's name, or else a `repr` without addresses, which differ by process."""
    return re.sub(r" at 0x[0-9a-f]+", "", getattr(value, "__qualname__", repr(value)))


def _run(name: str, epsilon: float, x: Any, y: Any, options: Json) -> Json:
    """Trains one model, and returns its scores, guarantee, time and method."""
    if "train" in options:
        report = _report_of_own(x, y, options)
    else:
        report = fitting.fit(x, y, **options).report
    if (report["guarantee"]["epsilon"] or 0) > epsilon:
        raise errors.SettingsError(
            f"{name} spent more than the epsilon {epsilon:g} that it is listed under."
        )
    kept = {
        key: report[key]
        for key in (*labels.SCORES, "guarantee", "seconds")
        if key in report
    }
    return kept | {"method": report["chosen"].get("method", report["method"])}


def compare(
    x: Any,
    y: Any,
    *,
    classes: Classes | None = None,
    test: tuple[Any, Any],
    methods: Sequence[str | MethodFunction] | Mapping[str, Entry],
    epsilons: Sequence[float],
    draws: int = 3,
    progress: bool = False,
    runs_file: folders.PathLike | None = None,
    **shared: Any,
) -> Comparison:
    """Trains each method at each epsilon, `draws` times, and scores every model on `test`.

    Every run reads `y` with new noise, so the comparison as a whole has no useful privacy
    guarantee. Run it on public data that resemble yours. Every entry is checked before the
    first run. If a run raises, the error's `comparison` holds those that had finished.

    Args:
      methods: A list of what `fit` takes as its `method`: names, or functions of your own.
        Or a mapping from any name to an entry, which is the arguments of `fit` that set it
        apart, or a function from epsilon to those. The entry
        `{"train": f}` is your own training, as in the audits: `f(x, y)` gets arrays and returns a
        function from features to probabilities, or an object with `predict_proba`. For numeric
        labels it returns a function to predictions, or an object with `predict`. Unless what
        it returns has a `guarantee`, the entry's `epsilon` and `delta` are taken on trust. If `f`
        has a parameter `epsilon`, `delta` or `seed`, it gets that of the run.
      runs_file: A JSON file that keeps each run as it finishes. A later call takes from it the
        runs with the same name, data and options. It knows a function by its name alone, so
        rename an entry whose code you change. It holds a digest of the labels, so keep it private.
      **shared: Arguments of `fit` for all entries, such as `range` or `pair`. For your own
        method, only those that say how to read the data count. Methods differ in their default
        `encoder` and `model`, so give those to compare mechanisms alone. Repeat i adds i to
        `seed`, and to `noise_seed` if there is one.
    """
    entries = (
        methods
        if isinstance(methods, Mapping)
        else {getattr(m, "__name__", str(m)): {"method": m} for m in methods}
    )
    epsilons = [errors.positive("epsilon", epsilon) for epsilon in epsilons]
    if isinstance(methods, str) or not entries or not epsilons or test is None:
        raise errors.SettingsError(
            "A comparison needs test data and lists of methods and epsilons."
        )
    if len(entries) < len(methods):
        raise errors.SettingsError(
            "Two methods have one name. Give a mapping of names."
        )
    draws = errors.integer("draws", draws, 1)
    console = ConsoleProgress(progress)
    shared |= {"classes": classes, "test": test}
    digests = {
        (name, epsilon): _checked(
            name, epsilon, x, y, _options_of(entry, epsilon, 0, shared)
        )
        for (name, entry), epsilon in itertools.product(entries.items(), epsilons)
    }
    path = None if runs_file is None else Path(runs_file)
    stored = (
        storage.read_json(path, "comparison")["runs"] if path and path.exists() else {}
    )

    def keep() -> None:
        if path is not None:
            storage.write_json(path, "comparison", {"runs": stored}, private=True)

    keep()  # A file that cannot be written should cost no run.
    runs: list[Json] = []
    for name, epsilon, draw in itertools.product(entries, epsilons, range(draws)):
        key = f"{name} {epsilon} {draw} {digests[name, epsilon]}"
        if key not in stored:
            options = _options_of(entries[name], epsilon, draw, shared)
            try:
                scores = _run(name, epsilon, x, y, options)
            except BaseException as error:
                error.comparison = Comparison(runs)  # type: ignore[attr-defined]
                raise
            stored[key] = {"name": name, "epsilon": epsilon, "draw": draw, **scores}
            keep()
        runs.append(stored[key])
        metric = _usual_metric(runs)
        score = runs[-1][metric]
        shown = "lost in the noise" if score is None else f"{score:.4f}"
        console.say(f"{name}, epsilon {epsilon:g}: {metric} {shown}")
    return Comparison(runs)
