"""Accuracy against membership leakage for six ways of training, on part of Fashion-MNIST.

The default scale has 1,000 members of 14x14 pixels; --full has 5,000 of 28x28, and the
baselines' published sizes.
"""

import dataclasses
import functools
import itertools
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import labeldp_jax as ldp
from experiments import recording
from experiments.leakage.baselines import advreg, dfkd, noisy, plain, selena

LEVELS = {
    "undefended": [1, 0.25],  # The share of the steps.
    "PD-SGD": [0.25, 1, 3],  # Sigma, over the tuner's own choice.
    "DP-SGD": [0.3, 1.5, 5.0],  # The noise multiplier.
    "SELENA": [10, 20],  # Of 25 models, those without a given row.
    "AdvReg": [0.5, 2.0],  # The attacker's weight.
    "DFKD": [1, 0.5],  # The share of the rounds.
}


@dataclasses.dataclass(eq=False)
class Bench:
    """The audited rows, and other rows on which everything is tuned."""

    full: bool

    def __post_init__(self) -> None:
        x, y = ldp.data.read("fashion_mnist").train
        x = x if self.full else x.reshape(-1, 14, 2, 14, 2).mean((2, 4))
        x, y = (
            (x.reshape(len(x), -1) / 127.5 - 1).astype(np.float32),
            y.astype(np.int32),
        )
        self.members = 5000 if self.full else 1000
        self.setup = (
            plain.Setup((256, 128), 6000)
            if self.full
            else plain.Setup((128,), 600, learning_rate=1e-2)
        )
        self.data, self.spare = (
            (x[:30_000], y[:30_000]),
            (x[30_000:][: self.members], y[30_000:][: self.members]),
        )
        self.judges = x[-5000:], y[-5000:]

    def accuracy(self, variables) -> float:
        return float(
            np.mean(
                self.setup.predictor(variables)(self.judges[0]).argmax(1)
                == self.judges[1]
            )
        )

    def tuned_test(self, sigma: float | None = None) -> ldp.mechanisms.PrivacyTest:
        setup = self.setup
        recipe = {"batch_size": setup.batch_size, "learning_rate": setup.learning_rate}
        with tempfile.TemporaryDirectory() as folder:
            ldp.fit(
                *self.spare,
                classes=10,
                method="pd-sgd",
                model=setup.model,
                epochs=setup.steps * setup.batch_size // self.members,
                sigma=sigma,
                private_dir=folder,
                **recipe,
            )
            found = json.loads(Path(folder, "rejections.json").read_text())
        return ldp.mechanisms.PrivacyTest(
            found["sigma"], found["gamma"], found["threshold"]
        )

    @functools.cached_property
    def usual_test(self) -> ldp.mechanisms.PrivacyTest:
        return self.tuned_test()

    def defence(self, name: str, level: float):
        """Returns a function from a key, features and labels to variables, and its steps."""
        setup, key = self.setup, jax.random.key(0)
        if name == "undefended":
            setup = dataclasses.replace(setup, steps=int(level * setup.steps))
            return functools.partial(plain.undefended, setup), setup.steps
        if name == "PD-SGD":
            test = self.tuned_test(level * self.usual_test.sigma)
            return lambda *given: noisy.pd_sgd(setup, *given, test)[0], setup.steps
        if name == "DP-SGD":
            grid = [
                functools.partial(
                    noisy.dp_sgd,
                    dataclasses.replace(setup, learning_rate=rate),
                    noise=level,
                    clip_norm=clip,
                )
                for rate, clip in itertools.product((0.005, 0.02), (0.5, 5.0))
            ]
            return max(
                grid, key=lambda train: self.accuracy(train(key, *self.spare))
            ), setup.steps // 4
        if name == "SELENA":
            setup = dataclasses.replace(
                setup, steps=setup.steps // (1 if self.full else 2)
            )
            return functools.partial(selena.selena, setup, absent=level), setup.steps
        if name == "AdvReg":
            sizes = {} if self.full else {"unit": 8, "attacker_steps": 3}
            return functools.partial(
                advreg.advreg, setup, outsiders=self.spare, strength=level, **sizes
            ), setup.steps
        rounds, passes = (240, 5) if self.full else (48, 1)
        return functools.partial(
            dfkd.dfkd, setup, rounds=int(level * rounds), passes=passes
        ), setup.steps

    def run(self, defence, steps: int, seed: int) -> dict:
        keys, seconds = (
            (jax.random.fold_in(jax.random.key(seed), n) for n in itertools.count()),
            [],
        )

        def train(x, y):
            start = time.perf_counter()
            variables = jax.block_until_ready(defence(next(keys), x, y))
            seconds.append(time.perf_counter() - start)
            return self.setup.predictor(variables)

        def audit(**sizes):
            references = 16 if self.full else 4
            return ldp.audit.membership(
                *self.data,
                classes=10,
                train=train,
                references=references,
                seed=seed,
                **sizes,
            )

        count = self.members // 5
        usual, canaries = (
            audit(rows=2 * self.members),
            audit(rows=self.members + count // 2, canaries=count),
        )
        return {
            "accuracy": usual.accuracy,
            "worst_class": usual.worst_class_accuracy,
            "advantage": max(attack["advantage"] for attack in usual.attacks.values()),
            "canary_accuracy": canaries.accuracy,
            "canary_advantage": max(
                attack["advantage"] for attack in canaries.attacks.values()
            ),
            "ms_per_step": 1000 * float(np.median(seconds)) / steps,
        }


def plot(runs: dict[str, list[list[dict]]]) -> Figure:
    """Draws a line for each method, through the means of its levels."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {"": "All rows", "canary_": "Mislabelled canaries"}
    for axes, (prefix, title) in zip(
        figure.subplots(1, 2), panels.items(), strict=True
    ):
        for name, levels in runs.items():
            x, y = (
                np.array([[run[prefix + key] for run in seeds] for seeds in levels])
                for key in ("advantage", "accuracy")
            )
            axes.errorbar(
                x.mean(1), y.mean(1), y.std(1), x.std(1), "o-", ms=4, label=name
            )
        axes.set(
            title=title, xlabel="best attack's advantage (TPR - FPR)", ylabel="accuracy"
        )
    figure.axes[0].legend()
    return figure


def row(name: str, level: float, seeds: list[dict]) -> dict[str, str]:
    mean = {key: np.mean([run[key] for run in seeds]) for key in seeds[0]}
    return {
        "Method": name,
        "Level": f"{level:g}",
        "Accuracy %": f"{100 * mean['accuracy']:.1f}",
        "Worst class %": f"{100 * mean['worst_class']:.0f}",
        "Advantage": f"{mean['advantage']:.3f}",
        "On canaries": f"{mean['canary_advantage']:.2f}",
        "ms a step": f"{mean['ms_per_step']:.1f}",
    }


def main() -> None:
    parser = recording.parser(__doc__, names=LEVELS, draws=3)
    parser.add_argument("--full", action="store_true")
    options = recording.begin(parser)
    bench = Bench(options.full)
    defence = functools.cache(bench.defence)

    @recording.resumable
    def run(name: str, level: float, seed: int, _: bool) -> dict:
        return bench.run(*defence(name, level), seed)

    runs = {
        name: [
            [run(name, level, seed, options.full) for seed in range(options.draws)]
            for level in LEVELS[name]
        ]
        for name in options.names
    }
    rows = [
        row(name, level, seeds)
        for name, levels in runs.items()
        for level, seeds in zip(LEVELS[name], levels, strict=True)
    ]
    caption = "Accuracy against the best attack's advantage"
    recording.publish(
        options, "defences", recording.markdown(rows), plot(runs), caption
    )


if __name__ == "__main__":
    main()
