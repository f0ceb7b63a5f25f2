"""Recomputes both canary statistics from the model outputs that Malek et al. published.

The folder holds one .npz of `confidences` and labels for each model, and expected.json.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import numpy as np

from labeldp_jax import audit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, agrees = parser.parse_args().folder, True
    print("| Model | Published estimator (not valid) | Valid 95% bound |\n|-|-|-|")
    for name, expected in json.loads((folder / "expected.json").read_text())[
        "cases"
    ].items():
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
        agrees &= np.allclose([low, high, bound], wanted, atol=1e-3)
        print(f"| {Path(name).stem} | {low:.2f} to {high:.2f} | {bound:.2f} |")
    sys.exit(0 if agrees else "These differ from expected.json.")


if __name__ == "__main__":
    main()
