"""`auto` on real tables, beside what a user would write in ten lines.

    python experiments/accuracy/tables.py FOLDER [NAME ...] [--draws 5] [--epsilons 0.3 1 3]

FOLDER holds adult.csv.gz and tables/NAME.csv.gz. The last fifth of each table is the test
set. Both baselines train on labels from randomized response, choose their penalty or their
rounds on held-out noisy labels, and undo the noise in their probabilities.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import labeldp_jax as ldp

LABELS = {
    "adult": "income",
    "adult+noise": "income",
    "credit": "default",
    "mammography": "calcified",
    "churn": "Churn",
    "access": "ACTION",
    "ad_clicks": "is_attributed",
    "sms": "label",
}


def load(folder, name):
    """Returns the features, the labels with the rarer class as 1, and the columns of ids."""
    is_adult = name.startswith("adult")
    path = folder / ("adult.csv.gz" if is_adult else f"tables/{name}.csv.gz")
    x = pd.read_csv(path, na_values=[" "], keep_default_na=False)
    x = x.drop(columns=["Unnamed: 0", "customerID"], errors="ignore")
    labels = x.pop(LABELS[name])
    y = np.int32(labels == labels.value_counts().idxmin())
    if name == "adult+noise":
        noise = np.random.default_rng(0).normal(size=(len(x), 60))
        x = x.join(pd.DataFrame(noise).add_prefix("noise"))
    if name == "ad_clicks":
        x["click_time"] = pd.to_datetime(x.click_time)
    ids = {"access": [*x], "ad_clicks": [*x][:5]}.get(name, [])
    return x, y, ids


def encoded(train, test, ids, *, for_trees):
    """Returns both sets as a user would encode them for either model."""
    both = pd.concat([train, test])
    for column in both.select_dtypes("datetime"):
        both[column] = both[column].astype("int64")
    numbers = [c for c in both.select_dtypes("number") if c not in ids]
    categories = [c for c in both if c not in numbers and c != "text"]
    both[numbers] = both[numbers].fillna(0)
    coder = OneHotEncoder(handle_unknown="ignore")
    if for_trees:
        coder = OrdinalEncoder(
            max_categories=250, handle_unknown="use_encoded_value", unknown_value=np.nan
        )
    steps = [(coder, categories), (StandardScaler(), numbers)]
    if "text" in both:
        steps.append((TfidfVectorizer(max_features=500 if for_trees else None), "text"))
    encoder = make_column_transformer(*steps, sparse_threshold=float(not for_trees))
    x = encoder.fit_transform(both[: len(train)])
    return x, encoder.transform(both[len(train) :]), range(len(categories))


def trees(train, y, test, ids):
    x, test_x, categories = encoded(train, test, ids, for_trees=True)
    model = HistGradientBoostingClassifier(
        max_iter=300,
        max_leaf_nodes=8,
        early_stopping=True,
        categorical_features=[*categories] or None,
        random_state=0,
    )
    return model.fit(x, y).predict_proba(test_x)[:, 1]


def logistic(train, y, test, ids):
    x, test_x, _ = encoded(train, test, ids, for_trees=False)
    cut = len(y) * 4 // 5

    def held_out_loss(c):
        model = LogisticRegression(C=c, max_iter=200).fit(x[:cut], y[:cut])
        return metrics.log_loss(y[cut:], model.predict_proba(x[cut:]))

    best = min([0.001, 0.01, 0.1, 1, 10], key=held_out_loss)
    return (
        LogisticRegression(C=best, max_iter=200).fit(x, y).predict_proba(test_x)[:, 1]
    )


def baseline(learn, train, y, test, ids, epsilon, draw):
    """Returns scores to rank by, and probabilities."""
    flip = 1 / (1 + np.exp(epsilon))
    noisy = y ^ (np.random.default_rng(draw).random(len(y)) < flip)
    scores = learn(train, noisy, test, ids)
    return scores, np.clip((scores - flip) / (1 - 2 * flip), 1e-3, 1 - 1e-3)


def ours(train, y, test, ids, epsilon, draw):
    options = {"categorical": ids, "seed": draw, "noise_seed": draw}
    result = ldp.fit(train, y, classes=2, epsilon=epsilon, **options)
    return (result.predict_proba(test)[:, 1],) * 2


METHODS = {
    "auto": ours,
    "RR + trees": lambda *arguments: baseline(trees, *arguments),
    "RR + logistic": lambda *arguments: baseline(logistic, *arguments),
}


def measure(method, data, truth, epsilon, draws):
    """Returns the means of AUC, log loss, the mean prediction and seconds, as cells."""
    rows = []
    for draw in range(draws):
        start = time.perf_counter()
        scores, chances = METHODS[method](*data, epsilon, draw)
        seconds = time.perf_counter() - start
        auc = metrics.roc_auc_score(truth, scores)
        rows.append([auc, metrics.log_loss(truth, chances), chances.mean(), seconds])
    return "{:.4f} | {:.4f} | {:.4f} | {:.1f}".format(*np.mean(rows, 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*LABELS])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.3, 1, 3])
    parser.add_argument("--methods", nargs="+", default=[*METHODS])
    parser.add_argument(
        "--develop", action="store_true", help="leave the test rows out"
    )
    arguments = parser.parse_args()
    ldp.setup()
    warnings.simplefilter("ignore")
    print("| Table | Epsilon | Method | AUC | Log loss | Mean prediction | Seconds |")
    print("|-|-|-|-|-|-|-|")
    for name in arguments.names:
        x, y, ids = load(arguments.folder, name)
        end = len(x) * 4 // 5 if arguments.develop else len(x)
        cut = end * 4 // 5
        data, truth = (x[:cut], y[:cut], x[cut:end], ids), y[cut:end]
        rate = y[:cut].mean()
        loss = metrics.log_loss(truth, np.full(len(truth), rate))
        print(f"| {name} | | the constant | 0.5 | {loss:.4f} | {rate:.4f} | |")
        for epsilon in arguments.epsilons:
            for method in arguments.methods:
                cells = measure(method, data, truth, epsilon, arguments.draws)
                print(f"| {name} | {epsilon:g} | {method} | {cells} |", flush=True)
        cells = measure("auto", data, truth, 30, 1)  # No label is flipped.
        print(f"| {name} | | no privacy | {cells} |", flush=True)


if __name__ == "__main__":
    main()
