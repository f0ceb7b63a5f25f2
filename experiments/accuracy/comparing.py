"""Compares methods on the tables of `tasks.py`.

A method maps a training task, an epsilon and the number of a draw to a function that predicts:
the chance of class 1 if there are two classes, and otherwise the label.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from sklearn import metrics

import labeldp_jax as ldp
from experiments import recording
from experiments.accuracy import tasks
from experiments.accuracy.tasks import Task

Predict = Callable[[pd.DataFrame], np.ndarray]
Method = Callable[[Task, float | None, int], Predict]


def predictor(result: ldp.Result) -> Predict:
    """Returns the function that a method gives for a result of `fit`."""
    if len(result.classes) == 2 and result.classes[1] == 1:
        return lambda rows: result.predict_proba(rows)[:, 1]
    return result.predict


def ours(task: Task, epsilon: float | None, draw: int, **options) -> Predict:
    """Runs `fit`: by default `auto`, or the same model on the true labels if epsilon is None."""
    privacy = (
        {"epsilon": epsilon, "noise_seed": draw} if epsilon else {"method": "none"}
    )
    return predictor(
        ldp.fit(task.x, task.y, seed=draw, **task.about | privacy | options)
    )


def variant(**options) -> Method:
    """Returns `ours` with further arguments of `fit`."""
    return functools.partial(ours, **options)


def _figures(predict: Predict, test: Task) -> dict[str, float]:
    predicted = predict(test.x)
    if "range" in test.about:
        score = metrics.r2_score(test.y, predicted)
    elif test.about.get("classes") == 2:
        score = metrics.roc_auc_score(test.y, predicted)
    else:
        return {"score": metrics.accuracy_score(test.y, predicted)}
    return {"score": float(score), "mean": float(predicted.mean())}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The methods of one script, and its command line."""

    methods: Mapping[str, Method]
    options: argparse.Namespace

    @classmethod
    def begin(
        cls,
        about: str,
        methods: Mapping[str, Method],
        names: Sequence[str],
        epsilons: Sequence[float],
        draws: int = 3,
    ) -> "Comparison":
        parser = recording.parser(about, names=names, epsilons=epsilons, draws=draws)
        parser.add_argument(
            "--develop", action="store_true", help="leave the test rows out"
        )
        return cls(methods, recording.begin(parser))

    def split(self, name: str) -> tuple[Task, Task]:
        """Returns a table's rows to train on, and those to score."""
        train, test = tasks.load(name).split()
        return train.split() if self.options.develop else (train, test)

    def draws(
        self, name: str, method: str, epsilon: float | None, figure: str
    ) -> list[float]:
        """Returns "score" or "mean", which is the mean prediction, for each draw."""

        @recording.resumable
        def figures(name, method, epsilon, draw, _):
            train, test = self.split(name)
            return _figures(self.methods[method](train, epsilon, draw), test)

        count = self.options.draws if epsilon else 1
        return [
            figures(name, method, epsilon, draw, self.options.develop)[figure]
            for draw in range(count)
        ]

    def rows(
        self,
        name: str,
        methods: Sequence[str] | None = None,
        digits: int = 3,
        with_ceiling: bool = True,
    ) -> list[dict[str, str]]:
        """Returns a row for each epsilon. `with_ceiling` adds the first method without privacy."""
        methods = methods or [*self.methods]

        def cell(method: str, epsilon: float | None) -> str:
            return recording.spread(self.draws(name, method, epsilon, "score"), digits)

        rows = [
            {"Table": name, "Epsilon": f"{epsilon:g}"}
            | {method: cell(method, epsilon) for method in methods}
            for epsilon in self.options.epsilons
        ]
        if with_ceiling:
            rows[0]["No privacy"] = cell(methods[0], None)
        return rows

    def publish(self, block: str, rows: Sequence[dict[str, str]]) -> None:
        recording.publish(self.options, block, recording.markdown(rows))
