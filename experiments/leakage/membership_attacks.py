"""Every membership attack on overfitted Fashion-MNIST MLPs, with the time of the whole command."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "speed"))
from whole_command import measure

FLAGS = "--data fashion_mnist --method none --model mlp"
FLAGS += " --epochs 25 --batch-size 128 --validation-fraction 0"

if __name__ == "__main__":
    output, seconds, memory = measure(
        ["audit", "membership", "--json", *FLAGS.split(), *sys.argv[1:]]
    )
    found = json.loads(output)
    print(
        f"{found['models']} models, {found['examples']} rows: {seconds:.0f} s, {memory:.1f} GB\n"
    )
    print("| Attack | AUC | TPR at 1% FPR | TPR at 0.1% FPR |\n|-|-|-|-|")
    for name, one in found["attacks"].items():
        print(
            f"| {name} | {one['auc']:.3f} | {one['tpr_at_1_percent_fpr']:.1%} | "
            f"{one['tpr_at_0.1_percent_fpr']:.2%} |"
        )
