"""Plots of a training history and of an evaluation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from labeldp_jax.base import Json
from labeldp_jax.training.loop import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAIN_METRICS = {"auc": "AUC", "accuracy": "Accuracy", "rmse": "RMSE"}


def plot_history(history: History, choices: Json) -> "Figure":
    """Draws the losses and any accuracy estimate, by epoch, step, trees or prior scale.

    `choices` is the report's field `chosen`, which has the point that was kept.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    series = {name: [entry[name] for entry in history] for name in history[0]}
    along = next(
        name for name in ("epoch", "step", "trees", "prior_scale") if name in series
    )
    steps, panels = series[along], 1 + ("accuracy" in series)
    figure = Figure(figsize=(5 * panels, 3.6))
    # Every saved run draws this, and a computed layout would double the time that it takes.
    margins = {
        "left": 0.19 / panels,
        "right": 1 - 0.04 / panels,
        "bottom": 0.14,
        "wspace": 0.28,
    }
    axes = figure.subplots(1, panels, squeeze=False, gridspec_kw=margins)[0]

    for name, label, colour in (
        ("train_loss", "training", "C0"),
        ("validation_loss", "validation", "C1"),
    ):
        if name in series:
            axes[0].plot(steps, series[name], ".-", color=colour, label=label)
    axes[0].set(title="Loss on the release", ylabel="loss")
    if "accuracy" in series:
        low, high = series["low"], series["high"]
        axes[1].plot(steps, series["accuracy"], ".-", color="C1", label="estimate")
        axes[1].fill_between(
            steps, low, high, color="C1", alpha=0.2, label="95% interval"
        )
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
        axes[1].set(title="Accuracy, estimated from held-out rows", ylabel="accuracy")
    for panel in axes:
        panel.axvline(choices[along], color="grey", linestyle=":", label="chosen")
        if along != "prior_scale":
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        else:
            panel.set_xscale("log", base=2)
        panel.set_xlabel(along.replace("_", " "))
        panel.legend()
    return figure


def _columns(estimates: Sequence[Json]) -> np.ndarray:
    """Returns [3, n] of values, lower ends and upper ends. NaN, which is not drawn, is unknown."""
    names = ("value", "low", "high")
    return np.array([[e[name] for e in estimates] for name in names], float)


def _bars(
    axes: "Axes", x: Sequence[float], estimates: Sequence[Json], number: int
) -> None:
    values, lows, highs = _columns(estimates)
    axes.vlines(x, lows, highs, color=f"C{number}")
    axes.plot(x, values, "o-", ms=4, color=f"C{number}")


def _main_metric(axes: "Axes", models: Sequence[Json]) -> None:
    name = next(name for name in _MAIN_METRICS if name in models[0])
    for number, model in enumerate(models):
        value, low, high = _columns([model[name]])
        axes.hlines([number], low, high, color=f"C{number}")
        axes.plot(value, [number], "o", color=f"C{number}")
        if np.isnan([value, high]).all():
            where = axes.get_yaxis_transform()
            axes.text(0.5, number, "lost in the noise", transform=where, ha="center")
    if (constant := models[0]["constant"][name]) is not None:
        axes.axvline(constant, color="grey", ls=":", label="a constant")
        axes.legend(loc="upper center")
    names = [model["name"][-24:].replace("$", r"\$") for model in models]
    axes.set_yticks(range(len(models)), names)
    axes.set(title=_MAIN_METRICS[name], ylim=(len(models) - 0.5, -0.5))


def _calibration(axes: "Axes", models: Sequence[Json]) -> None:
    for number, model in enumerate(models):
        if "log_loss" in model or "rmse" in model:  # Other scores have no scale.
            bins = model["calibration"]
            _bars(axes, [b["predicted"] for b in bins], bins, number)
    start = axes.get_xlim()[0]
    axes.axline((start, start), slope=1, color="grey", ls=":", label="calibrated")
    words = ("confidence", "accuracy")
    if "auc" in models[0]:
        words = ("predicted probability", "rate of the second class")
    elif "rmse" in models[0]:
        words = ("mean prediction", "mean label")
    axes.set(title="Calibration", xlabel=words[0], ylabel=words[1])
    axes.legend(loc="upper left")


def _lift(axes: "Axes", models: Sequence[Json]) -> None:
    for number, model in enumerate(models):
        _bars(axes, [100 * b["top"] for b in model["lift"]], model["lift"], number)
    axes.axhline(1, color="grey", ls=":", label="a constant")
    axes.set(title="Lift", xlabel="highest scores, % of rows", xlim=(0, None))
    axes.set(ylabel="their rate over that of all rows", ylim=(0, None))
    axes.legend(loc="upper right")


def plot_evaluation(models: Sequence[Json]) -> "Figure":
    """Draws the main metric, the calibration and the lift, as far as they apply."""
    from matplotlib.figure import Figure

    panels = [_main_metric]
    if any("log_loss" in model or "rmse" in model for model in models):
        panels.append(_calibration)
    if any(model.get("lift") for model in models):
        panels.append(_lift)
    figure = Figure(figsize=(4.2 * len(panels), 3.8), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, draw in zip(all_axes, panels, strict=True):
        draw(axes, models)
    figure.supxlabel("Bars are 95% intervals.", size="small")
    return figure
