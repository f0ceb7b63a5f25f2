"""`auto` on a pretrained encoder's embeddings, under pure DP.

    python experiments/accuracy/pretrained.py images cifar10.npz --epsilons 0.01 0.1 1 --bfloat16
    python experiments/accuracy/pretrained.py banking77 FOLDER --epsilons 0.5 1 3

FOLDER holds banking77_train.csv.gz, banking77_test.csv.gz and banking77_classes.txt. The first
run encodes the data, which takes most of an hour for a CIFAR.
"""

import argparse
from pathlib import Path

import numpy as np

import labeldp_jax as ldp


def images(path):
    data = ldp.data.read(path)
    encoder = "pretrained:facebook/dinov2-small"
    return data.train, {"classes": data.classes, "test": data.test, "encoder": encoder}


def banking77(folder):
    return (folder / "banking77_train.csv.gz", "category"), {
        "classes": (folder / "banking77_classes.txt").read_text().split(),
        "test": folder / "banking77_test.csv.gz",
        "encoder": "pretrained:sentence-transformers/all-MiniLM-L6-v2",
    }


def main():
    tasks = {"images": images, "banking77": banking77}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("path", type=Path)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 3])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--bfloat16", action="store_true")
    arguments = parser.parse_args()
    ldp.setup()
    train, options = tasks[arguments.task](arguments.path)
    options["bfloat16"] = arguments.bfloat16 or None
    print("| Epsilon | Method | Accuracy % | Log loss | Fastest, s |\n|-|-|-|-|-|")
    for epsilon in [*arguments.epsilons, None]:
        asked = {"epsilon": epsilon} if epsilon else {"method": "none"}
        reports = [
            ldp.fit(
                *train, seed=draw, noise_seed=epsilon and draw, **asked, **options
            ).report
            for draw in range(arguments.draws if epsilon else 1)
        ]
        accuracy = [100 * report["test_accuracy"] for report in reports]
        cells = [
            epsilon or "",
            reports[0]["chosen"].get("method", "none"),
            f"{np.mean(accuracy):.1f} ± {np.std(accuracy):.1f}",
            f"{np.mean([report['test_log_loss'] for report in reports]):.3f}",
            f"{min(report['seconds'] for report in reports):.0f}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
