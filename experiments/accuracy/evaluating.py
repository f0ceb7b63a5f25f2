"""Measures `evaluate` at epsilon 1.

python experiments/accuracy/evaluating.py coverage FOLDER    # FOLDER holds tables/NAME.csv.gz
python experiments/accuracy/evaluating.py size
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import tables
from pyarrow import csv
from scipy import special
from sklearn import ensemble, metrics, model_selection

import labeldp_jax as ldp

sys.path.append(str(Path(__file__).parents[1] / "speed"))
from whole_command import measure

DRAWS = 200


def scored(folder, name):
    """Returns out-of-fold scores of ordinary trees, the labels, and their range or classes."""
    folds = model_selection.KFold(3, shuffle=True, random_state=0)
    if name == "housing":
        x = pd.read_csv(folder / "tables/housing.csv.gz").select_dtypes("number")
        y = x.pop("median_house_value").to_numpy()
        model = ensemble.HistGradientBoostingRegressor(random_state=0)
        scores = model_selection.cross_val_predict(model, x, y, cv=folds)
        return scores, y, {"range": (0, 500_001)}
    x, y, _ = tables.load(folder, name)
    model = ensemble.HistGradientBoostingClassifier(
        max_iter=60, max_leaf_nodes=8, random_state=0
    )
    scores = model_selection.cross_val_predict(
        model, x.select_dtypes("number"), y, cv=folds, method="predict_proba"
    )
    return scores[:, 1], y, {"classes": 2}


def exact(scores, y, space):
    if "range" in space:
        rmse = metrics.root_mean_squared_error(y, scores)
        return {"rmse": rmse, "r2": metrics.r2_score(y, scores)}
    return {
        "auc": metrics.roc_auc_score(y, scores),
        "accuracy": metrics.accuracy_score(y, scores > 0.5),
        "log_loss": metrics.log_loss(y, scores),
    }


def coverage(folder):
    """Draws a fifth as many rows as the table has, with replacement, and fresh noise."""
    print("| Table | Rows | Measure | Covered | Width | Noise |\n|-|-|-|-|-|-|")
    for name in ("credit", "mammography", "housing"):
        scores, y, space = scored(folder, name)
        whole, draws = exact(scores, y, space), []
        for draw in range(DRAWS):
            rows = np.random.default_rng(draw).integers(len(y), size=len(y) // 5)
            options = {"epsilon": 1, "noise_seed": draw, **space}
            found = ldp.evaluate(scores[rows], y=y[rows], **options)
            own = exact(scores[rows], y[rows], space)
            draws.append([[*found.measure(key), own[key]] for key in whole])
        by_measure = np.array(draws, float).transpose(1, 2, 0)
        for key, figures in zip(whole, by_measure, strict=True):
            value, low, high, own = figures[:, ~np.isnan(figures[1:3]).any(0)]
            covered = np.mean((low <= whole[key]) & (whole[key] <= high))
            print(
                f"| {name} | {len(rows):,} | {key} | {covered:.1%} | "
                f"{np.median(high - low):.3g} | {np.nanstd(value - own):.2g} |"
            )


def synthetic(rows):
    """About a sixth are positive, and the AUC is about 0.77."""
    rng = np.random.default_rng(0)
    scores = special.expit(1.15 * rng.normal(size=rows) - 2)
    return scores, np.int8(rng.random(rows) < scores)


def write(path):
    scores, y = synthetic(10_000_000)
    csv.write_csv(pa.table({"score": scores, "label": y}), path)


def size():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/scored.csv"
        # In another process, since a child's peak memory starts from its parent's.
        writer = multiprocessing.get_context("spawn").Process(target=write, args=[path])
        writer.start()
        writer.join()
        flags = [
            "--data",
            path,
            "--scores",
            "score",
            "--classes",
            "2",
            "--epsilon",
            "1",
        ]
        _, seconds, memory = measure(["evaluate", *flags, "--out", f"{folder}/out"])
    print(f"10 million rows of CSV: {seconds:.0f} s, {memory:.1f} GB")
    scores, y = synthetic(450_000)
    aucs = [
        ldp.evaluate(scores, y=y, classes=2, epsilon=1, noise_seed=draw).measure("auc")
        for draw in range(100)
    ]
    gaps = [auc.value for auc in aucs] - np.float64(metrics.roc_auc_score(y, scores))
    print(f"450,000 rows: the AUC is off by {np.sqrt(np.mean(gaps**2)):.2g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("coverage", "size"))
    parser.add_argument("folder", type=Path, nargs="?")
    arguments = parser.parse_args()
    if arguments.task == "size":
        return size()
    ldp.setup()
    warnings.simplefilter("ignore")
    return coverage(arguments.folder)


if __name__ == "__main__":
    main()
