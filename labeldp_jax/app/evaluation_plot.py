"""The plot of an evaluation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from labeldp_jax.metrics.base import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAIN = {"auc": "AUC", "accuracy": "Accuracy", "rmse": "RMSE"}


def _figures(estimates: Sequence[Json]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values, and the reach of their intervals below and above."""
    value, low, high = (
        np.array([own[name] for own in estimates]) for name in ("value", "low", "high")
    )
    return value, np.array([value - low, high - value]).clip(0)


def _bars(axes: "Axes", x: Sequence[float], estimates: Sequence[Json], at: int) -> None:
    axes.errorbar(x, *_figures(estimates), marker="o", ms=4, capsize=3, color=f"C{at}")


def _main(axes: "Axes", models: Sequence[Json]) -> None:
    name = next(name for name in _MAIN if name in models[0])
    for at, model in enumerate(models):
        value, reach = _figures([model[name]])
        axes.errorbar(value, [at], xerr=reach, marker="o", capsize=4, color=f"C{at}")
    axes.axvline(models[0]["constant"][name], color="grey", ls=":", label="a constant")
    names = [model["name"][-24:].replace("$", r"\$") for model in models]
    axes.set_yticks(range(len(models)), names)
    axes.set(title=_MAIN[name], ylim=(len(models) - 0.5, -0.5))
    axes.legend(loc="upper center")


def _calibration(axes: "Axes", models: Sequence[Json]) -> None:
    for at, model in enumerate(models):
        if "log_loss" in model or "rmse" in model:  # Other scores have no scale.
            bins = model["calibration"]
            _bars(axes, [one["predicted"] for one in bins], bins, at)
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
    for at, model in enumerate(models):
        _bars(axes, [100 * one["top"] for one in model["lift"]], model["lift"], at)
    axes.axhline(1, color="grey", ls=":", label="a constant")
    axes.set(title="Lift", xlabel="highest scores, % of rows", xlim=(0, None))
    axes.set(ylabel="their rate over that of all rows", ylim=(0, None))
    axes.legend(loc="upper right")


def plot(models: Sequence[Json]) -> "Figure":
    """Draws the main measure, the calibration and the lift, as far as they apply."""
    from matplotlib.figure import Figure

    panels = [_main]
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
