"""`auto` on a pretrained encoder's embeddings, under pure DP: test accuracy.

It takes the first fifth of CIFAR-10, whose encoding needs about twenty minutes on two cores.
"""

import labeldp_jax as ldp
from experiments import recording
from experiments.recording import DATA

DINO, MINILM = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
TASKS = {"cifar10": (DINO, (0.05, 0.1, 1)), "banking77": (MINILM, (0.5, 1, 3))}


def _data(name: str) -> tuple[tuple, dict]:
    if name == "cifar10":
        data = ldp.data.read(DATA / "cifar10.npz")
        train = tuple(part[:10_000] for part in data.train)
        test = tuple(part[:2_000] for part in data.test)
        return train, {"classes": data.classes, "test": test}
    classes = (DATA / "banking77_classes.txt").read_text().split()
    about = {"classes": classes, "test": DATA / "banking77_test.csv.gz"}
    return (DATA / "banking77_train.csv.gz", "category"), about


@recording.resumable
def accuracy(name: str, epsilon: float | None, draw: int, bfloat16: bool) -> float:
    train, about = _data(name)
    about |= {"encoder": f"pretrained:{TASKS[name][0]}", "bfloat16": bfloat16 or None}
    privacy = (
        {"epsilon": epsilon, "noise_seed": draw} if epsilon else {"method": "none"}
    )
    return 100 * ldp.fit(*train, seed=draw, **about, **privacy).report["test_accuracy"]


def main() -> None:
    parser = recording.parser(__doc__, names=TASKS, draws=3)
    parser.add_argument(
        "--bfloat16", action="store_true", help="quicker on new processors"
    )
    options = recording.begin(parser)

    def cell(name: str, epsilon: float | None) -> str:
        draws = range(options.draws if epsilon else 1)
        return recording.spread(
            [accuracy(name, epsilon, d, options.bfloat16) for d in draws], 1
        )

    rows = [
        {
            "Data": name,
            "Encoder": f"`{TASKS[name][0].partition('/')[2]}`",
            "Epsilon": epsilon or "no privacy",
            "Test accuracy %": cell(name, epsilon),
        }
        for name in options.names
        for epsilon in (*TASKS[name][1], None)
    ]
    recording.publish(options, "pretrained", recording.markdown(rows))


if __name__ == "__main__":
    main()
