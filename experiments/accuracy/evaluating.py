"""How often the 95% intervals of `evaluate` hold the figure of a whole table.

Each draw takes a fifth as many rows as the table has, with replacement, and fresh noise.
"""

import numpy as np
from sklearn import ensemble, metrics, model_selection

import labeldp_jax as ldp
from experiments import recording
from experiments.accuracy import tasks

NAMES = "credit", "mammography", "housing"


def out_of_fold(task: tasks.Task) -> np.ndarray:
    """Returns the predictions of ordinary trees, each for rows that they did not see."""
    folds = model_selection.KFold(3, shuffle=True, random_state=0)
    x = task.x.select_dtypes("number")
    if "range" in task.about:
        model = ensemble.HistGradientBoostingRegressor(random_state=0)
        return model_selection.cross_val_predict(model, x, task.y, cv=folds)
    model = ensemble.HistGradientBoostingClassifier(
        max_iter=60, max_leaf_nodes=8, random_state=0
    )
    return model_selection.cross_val_predict(
        model, x, task.y, cv=folds, method="predict_proba"
    )[:, 1]


def exact(scores: np.ndarray, y: np.ndarray, space: dict) -> dict[str, float]:
    if "range" in space:
        rmse = metrics.root_mean_squared_error(y, scores)
        return {"rmse": rmse, "r2": metrics.r2_score(y, scores)}
    return {
        "auc": metrics.roc_auc_score(y, scores),
        "accuracy": metrics.accuracy_score(y, scores > 0.5),
        "log_loss": metrics.log_loss(y, scores),
    }


@recording.resumable
def coverage(name: str, epsilon: float, draws: int) -> list[dict]:
    """Returns a row for each measure."""
    task = tasks.load(name)
    scores, y, space = out_of_fold(task), task.y, task.space
    whole, found = exact(scores, y, space), []
    for draw in range(draws):
        rows = np.random.default_rng(draw).integers(len(y), size=len(y) // 5)
        private = ldp.evaluate(
            scores[rows], y=y[rows], epsilon=epsilon, noise_seed=draw, **space
        )
        of_rows = exact(scores[rows], y[rows], space)
        found.append([[*private.measure(key), of_rows[key]] for key in whole])

    def row(key: str, figures: np.ndarray) -> dict:
        value, low, high, noiseless = figures[:, ~np.isnan(figures[1:3]).any(0)]
        covered = np.sum((low <= whole[key]) & (whole[key] <= high))
        return {
            "Table": f"{name}, {len(y) // 5:,} rows",
            "Epsilon": f"{epsilon:g}",
            "Measure": key,
            "Covered": f"{covered} of {len(low)}",
            "Width of the interval": f"{float(f'{np.median(high - low):.2g}'):g}",
            "Deviation of the noise": f"{float(f'{np.nanstd(value - noiseless):.2g}'):g}",
        }

    return [*map(row, whole, np.array(found, float).transpose(1, 2, 0))]


def main() -> None:
    options = recording.begin(
        recording.parser(__doc__, names=NAMES, epsilons=[1], draws=200)
    )
    rows = [
        row
        for name in options.names
        for epsilon in options.epsilons
        for row in coverage(name, epsilon, options.draws)
    ]
    recording.publish(options, "evaluation", recording.markdown(rows))


if __name__ == "__main__":
    main()
