"""Recomputes both canary statistics from the model outputs that Malek et al. published.

The folder `canaries` of the data holds expected.json, and for each model an .npz of its
`confidences` and labels.
"""

import json
import math
import sys
import warnings
from pathlib import Path

import numpy as np

from experiments import recording
from labeldp_jax import audit


def main() -> None:
    options = recording.parser(__doc__).parse_args()
    folder, table = recording.DATA / "canaries", []
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    for name, expected in cases.items():
        with np.load(folder / name) as arrays:
            p, rows = arrays["confidences"], np.arange(len(arrays["confidences"]))
            trained, other = (
                p[rows, arrays["canary_label"]],
                p[rows, arrays["alternative_label"]],
            )
            others = p[rows[:, None], arrays["all_alternative_labels"]]
        with warnings.catch_warnings(action="ignore"):
            low, high = audit.published_interval(trained, others)
        bound = audit.epsilon_lower_bound(*audit.guesses_by_threshold(trained, other))
        wanted = [
            *expected["published_estimator_interval"],
            expected["clopper_pearson_epsilon_lower"],
        ]
        if not np.allclose([low, high, bound], wanted, atol=1e-3):
            sys.exit(f"The figures of {name} differ from those in expected.json.")
        table.append(
            {
                "Model": Path(name).stem,
                "The paper's estimator (not valid)": f"{low:.2f} to {high:.2f}",
                "Valid 95% lower bound": f"{math.floor(100 * bound) / 100:g}",
            }
        )
    recording.publish(options, "published-canaries", recording.markdown(table))


if __name__ == "__main__":
    main()
