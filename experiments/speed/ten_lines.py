"""What a user would write for Adult: randomized response and boosted trees.

python experiments/speed/ten_lines.py adult.csv.gz

`big_tables.py adult` times it beside `labeldp train`.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

x = pd.read_csv(sys.argv[1], index_col=0)
y = x.pop("income").str.contains(">").to_numpy()
x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
is_test = np.arange(len(x)) % 5 == 0
noisy = y ^ (np.random.default_rng().random(len(y)) < 1 / (1 + np.e))
model = HistGradientBoostingClassifier(max_iter=300, max_leaf_nodes=8)
model.fit(x[~is_test], noisy[~is_test])
print(roc_auc_score(y[is_test], model.predict_proba(x[is_test])[:, 1]))
