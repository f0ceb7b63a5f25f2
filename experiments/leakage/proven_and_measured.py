"""Accuracy, proven epsilon and a measured lower bound, for three methods on Fashion-MNIST.

One model gives both figures: it is trained with 1,000 canaries among its labels.
"""

import argparse

import labeldp_jax as ldp

METHODS = {
    "alibi": {"method": "alibi", "encoder": "patches"},
    "rr": {"method": "rr", "encoder": "patches"},
    "pate": {"method": "pate", "delta": 1e-5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.5, 2, 8])
    epsilons, data = parser.parse_args().epsilons, ldp.data.read("fashion_mnist")
    print("| Method | Proven epsilon | Accuracy % | Measured lower bound |\n|-|-|-|-|")
    for name, options in METHODS.items():
        for epsilon in epsilons:
            claim, results = {"epsilon": epsilon, "delta": options.get("delta")}, []

            def train(x, y, given=options | claim, results=results):
                results.append(ldp.fit(x, y, classes=10, test=data.test, **given))
                return results[0]

            found = ldp.audit.canaries(*data.train, classes=10, train=train, **claim)
            accuracy = 100 * results[0].report["test_accuracy"]
            print(
                f"| {name} | {epsilon:g} | {accuracy:.1f} | {found.epsilon_lower_bound:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
