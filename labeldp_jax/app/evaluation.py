"""The `Evaluation` that `evaluate` returns, and the files that it is saved as."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from labeldp_jax import accounting, metrics, storage
from labeldp_jax.app import plots
from labeldp_jax.app.run import folders, ledger_file, statement
from labeldp_jax.base import Json
from labeldp_jax.errors import StorageError, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT = "evaluation.png"
_REPORT = "evaluation.json"  # Written last.


def check_out(out: Path, *, may_resume: bool, inputs: Iterable[object] = ()) -> None:
    """Raises unless an evaluation can be written to `out`. It replaces only its own beginnings."""
    ours = {
        _REPORT: None,
        _PLOT: storage.is_figure,
        folders.STATEMENT: statement.is_statement,
    }
    for name, is_ours in ours.items():
        if os.path.lexists(out / name) and not (may_resume and is_ours):
            raise StorageError(
                f"{out} holds {name} already. Choose another folder; evaluating secret "
                "labels again spends epsilon again."
            )
        storage.check_replaceable(out / name, inputs, is_ours or (lambda _: False))
    folders.check_no_private(out)
    folders.check_writable(out)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Holds the metrics that `evaluate` measured for one or more models, with their intervals.

    All of it may be shared under `guarantee`.

    Attributes:
      guarantee: The privacy guarantee for the labels that were scored.
      report: Every figure, as in `evaluation.json`.
    """

    guarantee: accounting.Guarantee
    report: Json = dataclasses.field(repr=False)

    def measure(self, name: str, model: str | None = None) -> metrics.Estimate:
        """Returns one metric's estimate as `value`, and its 95% interval as `low` and `high`.

        Args:
          name: "auc" (area under the ROC curve), "accuracy", "log_loss", "rate" (the share of
            the second of two classes), "average_precision", "precision", "recall", "rmse" (root
            mean squared error) or "r2", as they apply. What the noise hides is None.
          model: The name of a model; by default, the first.
        """
        models = {entry["name"]: entry for entry in self.report["models"]}
        return metrics.Estimate(**models[model or next(iter(models))][name])

    @property
    def statement(self) -> str:
        """The privacy statement: a Markdown page for whoever must approve sharing the figures."""
        report, ledger = self.report, self.report["ledger"]
        is_on_release = report["labels"] == "randomized"
        trusted = "Whoever ran the evaluation saw the true labels."
        method = "noisy sums of the labels"
        if is_on_release:
            trusted = statement.ON_A_RELEASE
            method = "a correction for the noise of their release"
        facts = {
            "Date": report.get("date"),
            "Data": statement.source(report["data"]) if "data" in report else None,
            "Secret": statement.secret(report.get("label")),
            "Method": f"`evaluate`, by {method}",
            "Model": statement.listed([model["name"] for model in report["models"]]),
        }
        return statement.page(
            f"figures and a plot on how well {report['rows']:,} labels are predicted",
            self.guarantee,
            facts=facts,
            allowed=report.get("allowed", ()),
            warnings=report.get("warnings", ()),
            trusted=f"{trusted} Whoever receives the figures need not be trusted.",
            unprotected=[
                "The models' scores, and the features behind them. No column goes out, but "
                "means of the scores and any threshold among them do, without noise. If a model "
                "was trained on these labels, whatever it reveals of them comes on top."
            ],
            balance=ledger and ledger_file.balance(ledger),
            is_free=is_on_release,
        )

    def plot(self) -> "Figure":
        """Plots the main metric, the calibration curve and the lift, with their intervals."""
        return plots.plot_evaluation(self.report["models"])

    def save(self, path: folders.PathLike) -> None:
        """Writes the figures, the plot and the privacy statement into the folder `path`."""
        check_out(out := Path(path), may_resume=False)
        with folders.reserved(out, lambda: check_out(out, may_resume=False)):
            write(self, out)

    def __str__(self) -> str:
        report = self.report
        rows = f"{report['rows']:,}"
        if report["labels"] == "randomized":
            rows += " with randomized labels; the noise is corrected for, at no cost"
        lines = [f"guarantee:  {self.guarantee}", f"rows:       {rows}"]
        if len(report["classes"] or ()) == 2 and not report.get("pair"):
            lines.append(f"positive:   {report['classes'][1]}")
        if report["ledger"]:
            lines.append(f"ledger:     {ledger_file.balance(report['ledger'])}")
        for model in report["models"]:
            lines.append(f"{model['name']}:")
            lines += [f"  {line}" for line in metrics.in_words(model)]
        return "\n".join(map(printable, lines))


def write(evaluation: Evaluation, out: Path) -> None:
    """Writes an evaluation into a folder that has been checked and reserved."""
    storage.write_figure(out / _PLOT, evaluation.plot())
    storage.write_bytes(out / folders.STATEMENT, evaluation.statement.encode())
    storage.write_json(out / _REPORT, "evaluation", evaluation.report)
