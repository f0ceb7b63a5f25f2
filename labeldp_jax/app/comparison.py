"""Compares methods or mechanisms at equal settings, on data that are not secret."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from labeldp_jax import errors, labels
from labeldp_jax.accounting import Guarantee
from labeldp_jax.app import inputs, own_training, reporting
from labeldp_jax.app.fitting import fit
from labeldp_jax.app.plans.base import MethodFunction
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.reading import Reading
from labeldp_jax.base import Progress
from labeldp_jax.data.label_readers import NumberReader
from labeldp_jax.labels.class_values import Classes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Entry = Mapping[str, Any] | Callable[[float], Mapping[str, Any]]
"""Arguments of `fit`, or a function from epsilon to them."""


def _usual_metric(runs: Sequence[Mapping[str, Any]]) -> str:
    are_numbers = any(run.get("test_rmse") is not None for run in runs)
    return "test_r2" if are_numbers else "test_accuracy"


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


def _report_of_own(
    x: Any, y: Any, classes: Classes | None, test: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Calls the training function in `options`, and reports on it as `fit` would."""
    names = options.keys() & {field.name for field in dataclasses.fields(Reading)}
    how = Reading(**{name: options[name] for name in names}).with_encoder(
        options.get("encoder"), options.get("bfloat16"), Progress()
    )
    given = inputs.check(
        x, y, classes, how, test=test, public=None, votes=None, manifest=None
    )
    assert given.test is not None
    test_x = given.test[0]
    start = time.perf_counter()
    space = given.space
    if isinstance(space, NumberReader):
        model = options["train"](given.x, space.unscaled(given.y))
        outputs = own_training.number_outputs(model, test_x, space)
    else:
        model = options["train"](given.x, given.y)
        outputs = own_training.log_probabilities(model, test_x, space.outputs)
    claimed = own_training.claim(options["epsilon"], options.get("delta"))
    guarantee = getattr(model, "guarantee", claimed)
    if not isinstance(guarantee, Guarantee):
        raise errors.SettingsError(
            "Your model's guarantee must be a Guarantee, such as state.guarantee()."
        )
    return {
        "method": "custom",
        "chosen": {},
        "guarantee": dataclasses.asdict(guarantee),
        "seconds": round(time.perf_counter() - start, 2),
        **reporting.test_scores(given, outputs),
    }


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
    **shared: Any,
) -> Comparison:
    """Trains each method at each epsilon, `draws` times, and scores every model on `test`.

    Every run reads `y` with new noise, so the comparison as a whole has no useful privacy
    guarantee. Run it on public data that resemble yours.

    Args:
      methods: A list of what `fit` takes as its `method`: names, or functions of your own.
        Or a mapping from any name to an entry, which is the arguments of `fit` that set it
        apart, or a function from epsilon to those. The entry
        `{"train": f}` is your own training, as in the audits: `f(x, y)` gets arrays and returns a
        function from features to probabilities, or an object with `predict_proba`. For numeric
        labels it returns a function to predictions, or an object with `predict`. Unless what
        it returns has a `guarantee`, the entry's `epsilon` and `delta` are taken on trust.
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
    runs = []
    for (name, entry), epsilon, draw in itertools.product(
        entries.items(), epsilons, range(errors.integer("draws", draws, 1))
    ):
        own = entry(epsilon) if callable(entry) else entry
        if "train" in own:
            own_training.check_options(own, ("train", "epsilon", "delta"))
        options = {"epsilon": epsilon, "seed": 0, **shared, **own}
        for seed in ("seed", "noise_seed"):
            if options.get(seed) is not None:
                options[seed] += draw
        if options.get("method") == "none":
            options |= {"epsilon": None, "delta": None}
        if "train" in options:
            report = _report_of_own(x, y, classes, test, options)
        else:
            report = fit(x, y, classes=classes, test=test, **options).report
        if (report["guarantee"]["epsilon"] or 0) > epsilon:
            raise errors.SettingsError(
                f"{name} spent more than the epsilon {epsilon:g} that it is listed under."
            )
        kept = {
            k: v
            for k, v in report.items()
            if k in (*labels.SCORES, "guarantee", "seconds")
        }
        kept["method"] = report["chosen"].get("method", report["method"])
        runs.append({"name": name, "epsilon": epsilon, "draw": draw, **kept})
        metric = _usual_metric(runs)
        ConsoleProgress(progress).say(
            f"{name}, epsilon {epsilon:g}: {metric} {report[metric] or 0:.4f}"
        )
    return Comparison(runs)
