"""Accuracy against membership leakage for six ways of training, on part of Fashion-MNIST.

It goes on from the runs in its results file. The default scale has 1,000 members of 14x14
pixels; --full has 5,000 of 28x28, and the baselines' published sizes.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from baselines import advreg, dfkd, noisy, plain, selena
from matplotlib.figure import Figure

import labeldp_jax as ldp
from labeldp_jax import storage

ROOT = Path(__file__).parents[2]
LEVELS = {
    "undefended": [1, 0.25],  # The share of the steps.
    "PD-SGD": [0.25, 1, 3],  # Sigma, over the tuner's own choice.
    "DP-SGD": [0.3, 1.5, 5.0],  # The noise multiplier.
    "SELENA": [10, 20],  # Of 25 models, those without a given row.
    "AdvReg": [0.5, 2.0],  # The attacker's weight.
    "DFKD": [1, 0.5],  # The share of the rounds.
}


@dataclasses.dataclass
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

    def rejections(self) -> dict[str, float]:
        """Holds the test fixed, and changes the batch size."""
        test, found = self.usual_test, {}
        for size in (25, 35, 50, 70, 100, 200):
            setup = dataclasses.replace(self.setup, batch_size=size)
            found[str(size)] = float(
                noisy.pd_sgd(setup, jax.random.key(0), *self.spare, test)[1]
            )
        return found


def report(results: dict, path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    axes = figure.subplots(1, 3, width_ratios=(3, 3, 2))
    print(
        "| Method | Level | Accuracy % | Worst class % | Advantage | On canaries | "
        "ms a step |\n|-|-|-|-|-|-|-|"
    )
    for name, levels in LEVELS.items():
        runs = [
            [r for r in results["runs"] if (r["name"], r["level"]) == (name, level)]
            for level in levels
        ]
        mean, spread = (
            {
                f: np.array([how([r[f] for r in own]) for own in runs])
                for f in [*runs[0][0]][3:]
            }
            for how in (np.mean, np.std)
        )
        for panel, prefix in zip(axes, ("", "canary_"), strict=False):
            x, y = f"{prefix}advantage", f"{prefix}accuracy"
            panel.errorbar(
                mean[x],
                100 * mean[y],
                100 * spread[y],
                spread[x],
                "o-",
                markersize=4,
                label=name,
            )
        for level, accuracy, worst, advantage, _, exposed, ms in zip(
            levels, *mean.values(), strict=True
        ):
            print(
                f"| {name} | {level:g} | {100 * accuracy:.1f} | {100 * worst:.0f} | "
                f"{advantage:.3f} | {exposed:.2f} | {ms:.1f} |"
            )
    for panel, title in zip(axes, ("All rows", "Mislabelled canaries"), strict=False):
        panel.set(
            title=title,
            xlabel="best attack's advantage (TPR - FPR)",
            ylabel="accuracy, %",
        )
    axes[0].legend()
    axes[2].plot(
        [*map(int, results["rejections"])],
        [*results["rejections"].values()],
        "o-",
        color="C1",
    )
    axes[2].set(
        title="PD-SGD, one test",
        xlabel="batch size",
        ylabel="share of steps rejected",
        ylim=(-0.03, 1.03),
    )
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    stem = "defences-full" if options.full else "defences"
    path, bench = ROOT / f"experiments/results/{stem}.json", Bench(options.full)
    results = json.loads(path.read_text()) if path.exists() else {"runs": []}
    if "rejections" not in results:
        results["rejections"] = bench.rejections()
    defence = functools.cache(bench.defence)
    for seed, (name, levels) in itertools.product(range(options.seeds), LEVELS.items()):
        for level in levels:
            if not any(
                (r["name"], r["level"], r["seed"]) == (name, level, seed)
                for r in results["runs"]
            ):
                results["runs"].append(
                    {"name": name, "level": level, "seed": seed}
                    | bench.run(*defence(name, level), seed)
                )
                storage.write_bytes(path, json.dumps(results, indent=1).encode())
                print(results["runs"][-1], flush=True)
    report(results, ROOT / f"docs/{stem}.png")


if __name__ == "__main__":
    main()
