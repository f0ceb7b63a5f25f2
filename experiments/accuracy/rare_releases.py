"""What a partner can learn from a release of a label with about 1% positives.

    python experiments/accuracy/rare_releases.py [NAME ...] [--draws 10] [--epsilons 1]

All learners of a draw get the same release. "Mean" is the mean prediction on the test rows, in %,
with its deviation over the draws. "Release" is the rate that the released labels themselves give.
"""

import functools

import lightgbm
import numpy as np
import pandas as pd
import r_tables
from scipy import special
from sklearn import linear_model, metrics, pipeline, preprocessing

import labeldp_jax as ldp

TABLES = {
    "late-flights": (
        *("nycflights13", "flights", "dep_delay"),
        "month day sched_dep_time carrier origin distance",
        50_000,
    ),
    "hospital-stays": (
        *("COUNT", "rwm5yr", "hospvis"),
        "docvis year age outwork female married kids hhninc educ self",
    ),
    "top-earners": (
        *("stevedata", "gss_wages", "realrinc"),
        "year age prestg10 childs wrkstat gender educcat maritalcat",
    ),
    "top-wages": ("AER", "CPSSW8", "earnings", "gender age region education", 50_000),
}
TREES = functools.partial(lightgbm.LGBMClassifier, verbose=-1, n_jobs=1)


def load(name):
    """Returns the features as numbers, and whether the label is in about its top hundredth."""
    x, amounts = r_tables.table(*TABLES[name])
    x = pd.get_dummies(x, dtype=float)
    x = x.fillna(x.median()).rename(
        columns=lambda name: name.replace(" ", "_").replace(",", "")
    )
    return x, np.int32(amounts > amounts.quantile(0.99))


def ours(x, y, manifest):
    model = ldp.fit(x.assign(label=y), manifest=manifest)
    return lambda rows: model.predict_proba(rows)[:, 1]


def logistic(x, y, manifest):
    """Logistic regression on the released labels, with the noise undone and nothing clipped."""
    steps = preprocessing.StandardScaler(), linear_model.LogisticRegression()
    model = pipeline.make_pipeline(*steps).fit(x, y)
    return lambda rows: ldp.correct(
        model.predict_proba(rows)[:, 1], manifest, clip=False
    )


def wrapped(x, y, manifest):
    model = ldp.LabelDPClassifier(estimator=TREES(), manifest=manifest).fit(x, y)
    return lambda rows: model.predict_proba(rows)[:, 1]


def corrected(x, y, manifest):
    model = TREES().fit(x, y)
    return lambda rows: ldp.correct(model.predict_proba(rows)[:, 1], manifest)


def by_likelihood(x, y, manifest):
    start = special.logit(max(ldp.correct([y.mean()], manifest)[0], 0.002))
    settings = {"num_leaves": 4, "reg_lambda": 1, "n_estimators": 30}
    model = TREES(objective=ldp.objective(manifest), **settings)
    model.fit(x, y, init_score=np.full(len(y), start))
    return lambda rows: special.expit(start + model.predict(rows, raw_score=True))


def release_alone(x, y, manifest):
    return lambda rows: np.full(
        len(rows), ldp.correct([y.mean()], manifest, clip=False)[0]
    )


METHODS = {
    "release": release_alone,
    "fit": ours,
    "logistic": logistic,
    "wrapped LightGBM": wrapped,
    "LightGBM, correct": corrected,
    "LightGBM, objective": by_likelihood,
}


def measure(methods, train, test, epsilon, draw):
    """Returns each method's AUC, log loss and mean prediction on one release."""
    release = ldp.randomize(
        train[0].assign(label=train[1]), classes=2, epsilon=epsilon, noise_seed=draw
    )
    x = release.table.to_pandas()
    y = x.pop("label")
    found = [METHODS[name](x, y, release.manifest)(test[0]) for name in methods]
    return [
        [
            metrics.roc_auc_score(test[1], chances),
            metrics.log_loss(test[1], chances.clip(1e-5, 1 - 1e-5)),
            100 * chances.mean(),
        ]
        for chances in found
    ]


def main():
    options = r_tables.arguments(__doc__, TABLES, draws=10, epsilons=[1])
    methods = options.methods or [*METHODS]
    print(
        "| Table | Rate | Epsilon | Method | AUC | Log loss | Mean |\n|-|-|-|-|-|-|-|"
    )
    for name in options.names:
        train, test = r_tables.split(*load(name), options.develop)
        for epsilon in options.epsilons:
            draws = [
                measure(methods, train, test, epsilon, d) for d in range(options.draws)
            ]
            for method, (auc, loss, mean) in zip(
                methods, np.transpose(draws, (1, 2, 0)), strict=True
            ):
                print(
                    f"| {name} | {train[1].mean():.2%} | {epsilon:g} | {method} | {auc.mean():.3f} "
                    f"| {loss.mean():.4f} | {mean.mean():.2f} ± {mean.std():.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
