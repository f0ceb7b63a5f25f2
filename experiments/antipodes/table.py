"""What the scripts for the tables of Malek et al. (2021) share: scales, runs and files.

A run's report is its record, so a script that is started again goes on where it stopped,
within a run too. Tables with a run in common share it. All labels here are public.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

import labeldp_jax as ldp
from labeldp_jax import array_ops, storage

DELTA = 1e-5
NETWORKS = {10: "wrn-28-4", 100: "wrn-28-8"}
ALIBI_EPSILONS = {10: (1.0, 2.1, 8.0), 100: (2.0, 3.0, 6.3)}
PATE_EPSILONS = {10: (0.18, 0.29, 1.6), 100: (7.9, 16.0, 715.0)}
# The defaults of the paper's recipe. Its authors tuned the rate and decay for each epsilon.
ALIBI_RECIPE = {
    "optimizer": "sgd",
    "epochs": 200,
    "batch_size": 128,
    "learning_rate": 0.1,
    "weight_decay": 1e-4,
    "ema_decay": 0.0,
}


@dataclasses.dataclass(frozen=True)
class Table:
    """One script's data and scale."""

    name: str
    options: argparse.Namespace
    data: ldp.data.Dataset
    classes: int

    @classmethod
    def begin(cls, name: str, about: str) -> "Table":
        """Reads the command line and the data."""
        parser = argparse.ArgumentParser(description=about)
        add = parser.add_argument
        add(
            "--data",
            required=True,
            help="CIFAR-10 or CIFAR-100: tfds:NAME, or an .npz file",
        )
        add(
            "--scale",
            choices=("small", "paper"),
            default="small",
            help="small: heads on patches",
        )
        add(
            "--encoder", help="for the small scale: pretrained:NAME in place of patches"
        )
        add("--bfloat16", action="store_true", help="for that encoder")
        add("--draws", type=int, default=1)
        add("--runs", type=Path, default=Path("runs/antipodes"), help="the models")
        add("--results", type=Path, default=Path(__file__).parents[1] / "results")
        options = parser.parse_args()
        ldp.setup()
        data = ldp.data.read(options.data)
        classes = (
            data.classes
            if isinstance(data.classes, int)
            else len(np.atleast_1d(data.classes))
        )
        if classes not in NETWORKS or data.test is None:
            parser.error(
                "the data need a test split, and 10 or 100 classes in their metadata"
            )
        return cls(name, options, data, classes)

    @property
    def pretrained(self) -> dict[str, Any]:
        """The arguments of `fit` for any pretrained encoder."""
        asked = {"encoder": self.options.encoder, "bfloat16": self.options.bfloat16}
        return {name: value for name, value in asked.items() if value}

    def alibi(self, epsilon: float, **changes: Any) -> dict[str, Any]:
        """Returns the arguments of `fit` for ALIBI at this scale."""
        scale = self.pretrained or {"encoder": "patches"}
        if self.options.scale == "paper":
            scale = {"model": NETWORKS[self.classes], **ALIBI_RECIPE}
        return {"method": "alibi", "epsilon": epsilon, **scale, **changes}

    def pate_fm(self, epsilon: float) -> dict[str, Any]:
        """Returns those for PATE-FM, whose noise follows from a worst-case epsilon."""
        preset = f"cifar{self.classes}" if self.options.scale == "paper" else "small"
        return {
            "method": "pate-fm",
            "epsilon": epsilon,
            "delta": DELTA,
            "preset": preset,
            **self.pretrained,
        }

    def fit(
        self, labels: np.ndarray, settings: dict[str, Any], draw: int
    ) -> ldp.Result:
        """Trains, resumes or loads one run."""
        x = self.data.train.x
        text = np.frombuffer(
            json.dumps([settings, draw], sort_keys=True).encode(), np.uint8
        )
        out = self.options.runs / array_ops.digest(text, x, labels.astype(int))[:16]
        if (out / "report.json").exists():
            return ldp.load(out)
        shared = {"classes": self.classes, "test": self.data.test, "progress": True}
        return ldp.fit(x, labels, seed=draw, out=out, **shared, **settings)

    def line(self, name: str, draw: int, result: ldp.Result) -> dict[str, Any]:
        """Returns what is kept of a run, as `Comparison` takes it."""
        kept = {k: result.report[k] for k in ("guarantee", "test_accuracy", "seconds")}
        return {"name": name, "epsilon": result.guarantee.epsilon, "draw": draw, **kept}

    def measure(
        self, entries: list[tuple[str, dict[str, Any]]]
    ) -> list[dict[str, Any]]:
        """Returns a line for each draw of each named setting."""
        return [
            self.line(name, draw, self.fit(self.data.train.y, settings, draw))
            for name, settings in entries
            for draw in range(self.options.draws)
        ]

    def write(self, lines: list[dict[str, Any]], figure: Any = None) -> None:
        """Prints the accuracies, and writes the JSON and the figure: by default, of those."""
        comparison = ldp.methods.Comparison(lines)
        print(comparison.table())
        figure = figure or comparison.plot()
        scale = Path(self.options.encoder or self.options.scale).name
        about = scale if self.pretrained else f"{scale} scale"
        figure.suptitle(f"CIFAR-{self.classes}, {about}")
        stem = f"{self.name}-cifar{self.classes}-{scale}"
        text = "[\n" + ",\n".join(map(json.dumps, lines)) + "\n]\n"
        storage.write_bytes(self.options.results / f"{stem}.json", text.encode())
        storage.write_figure(self.options.results / f"{stem}.png", figure)
