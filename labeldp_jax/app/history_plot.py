"""The plot of a training history."""

from typing import TYPE_CHECKING, Any

from labeldp_jax.training.loop import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_history(history: History, chosen: dict[str, Any]) -> "Figure":
    """Draws the losses and any accuracy estimate, by epoch, step, trees or prior scale."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    series = {name: [entry[name] for entry in history] for name in history[0]}
    along = next(
        name for name in ("epoch", "step", "trees", "prior_scale") if name in series
    )
    steps, panels = series[along], 1 + ("accuracy" in series)
    figure = Figure(figsize=(5 * panels, 3.6), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]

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
        panel.axvline(chosen[along], color="grey", linestyle=":", label="chosen")
        if along != "prior_scale":
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        else:
            panel.set_xscale("log", base=2)
        panel.set_xlabel(along.replace("_", " "))
        panel.legend()
    return figure
