"""What a partner can learn from a release of a label with about 1% positives.

All learners of a draw get the same release. A cell has the test AUC, and the mean prediction.
"""

import functools

import lightgbm
import numpy as np
from scipy import special
from sklearn import linear_model, pipeline, preprocessing

import labeldp_jax as ldp
from experiments.accuracy import comparing
from experiments.accuracy.tasks import Task

NAMES = "late_flights", "many_stays", "top_earners", "top_wages"
TREES = functools.partial(lightgbm.LGBMClassifier, verbose=-1, n_jobs=1)


def ours(x, y, manifest):
    return comparing.predictor(ldp.fit(x.assign(label=y), manifest=manifest))


def logistic(x, y, manifest):
    steps = preprocessing.StandardScaler(), linear_model.LogisticRegression()
    model = pipeline.make_pipeline(*steps).fit(x, y)
    return lambda rows: ldp.correct(
        model.predict_proba(rows)[:, 1], manifest, clip=False
    )


def wrapped(x, y, manifest):
    model = ldp.LabelDPClassifier(estimator=TREES(), manifest=manifest).fit(x, y)
    return lambda rows: model.predict_proba(rows)[:, 1]


def by_likelihood(x, y, manifest):
    start = special.logit(max(ldp.correct([y.mean()], manifest)[0], 0.002))
    settings = {"num_leaves": 4, "reg_lambda": 1, "n_estimators": 30}
    model = TREES(objective=ldp.objective(manifest), **settings)
    model.fit(x, y, init_score=np.full(len(y), start))
    return lambda rows: special.expit(start + model.predict(rows, raw_score=True))


def on_a_release(learn, task: Task, epsilon: float, draw: int) -> comparing.Predict:
    table = task.x.assign(label=task.y)
    release = ldp.randomize(table, classes=2, epsilon=epsilon, noise_seed=draw)
    x = release.table.to_pandas()
    y = x.pop("label")
    return learn(x, y, release.manifest)


LEARNERS = {
    "`fit`": ours,
    "Logistic regression and `correct`": logistic,
    "Default LightGBM, wrapped": wrapped,
    "30 small trees on `objective`": by_likelihood,
}


def main() -> None:
    methods = {name: functools.partial(on_a_release, f) for name, f in LEARNERS.items()}
    comparison = comparing.Comparison.begin(__doc__, methods, NAMES, [1], draws=10)

    def cell(*which) -> str:
        auc, mean = (np.mean(comparison.draws(*which, f)) for f in ("score", "mean"))
        return f"{auc:.3f}, {mean:.2%}"

    rows = [
        {"Table": name, "Epsilon": f"{epsilon:g}"}
        | {"True rate": f"{comparison.split(name)[1].y.mean():.2%}"}
        | {method: cell(name, method, epsilon) for method in methods}
        for name in comparison.options.names
        for epsilon in comparison.options.epsilons
    ]
    comparison.publish("rare-releases", rows)


if __name__ == "__main__":
    main()
