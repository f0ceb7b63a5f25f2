"""What a user would otherwise do: add noise to the labels, and train scikit-learn on them."""

import numpy as np
import pandas as pd
from sklearn import compose, ensemble, linear_model, metrics, pipeline, preprocessing
from sklearn.feature_extraction.text import TfidfVectorizer

from experiments.accuracy.comparing import Predict
from experiments.accuracy.tasks import Task

_TREES = {
    "max_iter": 300,
    "max_leaf_nodes": 8,
    "early_stopping": True,
    "random_state": 0,
}


def _randomized(y: np.ndarray, classes: int, epsilon: float, draw: int) -> np.ndarray:
    rng = np.random.default_rng(draw)
    is_redrawn = rng.random(len(y)) < classes / (np.expm1(epsilon) + classes)
    return np.where(is_redrawn, rng.integers(classes, size=len(y)), y)


def _plain(x: pd.DataFrame) -> pd.DataFrame:
    """Turns times into numbers, and missing numbers into 0."""
    x = x.astype(dict.fromkeys(x.select_dtypes("datetime"), "int64"))
    return x.fillna(dict.fromkeys(x.select_dtypes("number"), 0))


def _encoder(
    task: Task, *, for_trees: bool
) -> tuple[pipeline.Pipeline, list[int] | None]:
    """Returns what encodes the features, and the places of the categories in its output."""
    x, ids = _plain(task.x), task.about.get("categorical", [])
    numbers = [column for column in x.select_dtypes("number") if column not in ids]
    categories = [column for column in x if column not in (*numbers, "text")]
    coder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    if for_trees:
        coder = preprocessing.OrdinalEncoder(
            max_categories=250, handle_unknown="use_encoded_value", unknown_value=np.nan
        )
    steps = [(coder, categories), (preprocessing.StandardScaler(), numbers)]
    if "text" in x:
        steps.append((TfidfVectorizer(max_features=500 if for_trees else None), "text"))
    columns = compose.make_column_transformer(
        *steps, sparse_threshold=float(not for_trees)
    )
    encoder = pipeline.make_pipeline(preprocessing.FunctionTransformer(_plain), columns)
    return encoder.fit(task.x), [*range(len(categories))] or None


def _predictor(encoder: pipeline.Pipeline, model, classes: int | None) -> Predict:
    if classes == 2:
        return lambda rows: model.predict_proba(encoder.transform(rows))[:, 1]
    return lambda rows: model.predict(encoder.transform(rows))


def flips_and_trees(task: Task, epsilon: float, draw: int) -> Predict:
    """Boosted trees on randomized response, stopped by held-out noisy labels."""
    classes = task.about["classes"]
    encoder, categories = _encoder(task, for_trees=True)
    model = ensemble.HistGradientBoostingClassifier(
        categorical_features=categories, l2_regularization=float(classes > 2), **_TREES
    )
    model.fit(encoder.transform(task.x), _randomized(task.y, classes, epsilon, draw))
    return _predictor(encoder, model, classes)


def flips_and_logistic(task: Task, epsilon: float, draw: int) -> Predict:
    """Logistic regression on randomized response, with the penalty that held-out labels prefer."""
    encoder, _ = _encoder(task, for_trees=False)
    x, y = encoder.transform(task.x), _randomized(task.y, 2, epsilon, draw)
    cut = len(y) * 4 // 5

    def fitted(penalty: float, end: int | None):
        model = linear_model.LogisticRegression(C=1 / penalty, max_iter=200)
        return model.fit(x[:end], y[:end])

    def held_out_loss(penalty: float) -> float:
        return metrics.log_loss(y[cut:], fitted(penalty, cut).predict_proba(x[cut:]))

    best = min([1000, 100, 10, 1, 0.1], key=held_out_loss)
    return _predictor(encoder, fitted(best, None), 2)


def laplace_and_trees(task: Task, epsilon: float, draw: int) -> Predict:
    """Boosted trees on numbers with Laplace noise."""
    scale = np.ptp(task.about["range"]) / epsilon
    noisy = task.y + np.random.default_rng(draw).laplace(0, scale, len(task.y))
    encoder, categories = _encoder(task, for_trees=True)
    model = ensemble.HistGradientBoostingRegressor(
        categorical_features=categories, **_TREES
    )
    return _predictor(encoder, model.fit(encoder.transform(task.x), noisy), None)


def flipped_pairs(task: Task, epsilon: float, draw: int) -> Predict:
    """Logistic regression on the difference of two texts' words, under randomized response."""
    first, second = task.about["pair"]
    words = TfidfVectorizer(sublinear_tf=True)
    words.fit(pd.concat([task.x[first], task.x[second]]))

    def leads(rows: pd.DataFrame):
        return words.transform(rows[second]) - words.transform(rows[first])

    model = linear_model.LogisticRegressionCV(
        Cs=[0.01, 0.1, 1, 10], cv=3, fit_intercept=False, scoring="neg_log_loss"
    )
    model.fit(leads(task.x), _randomized(task.y == second, 2, epsilon, draw))
    return lambda rows: np.where(model.predict(leads(rows)), second, first)
