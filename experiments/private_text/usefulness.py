"""Is the private text of any use? A classifier learns from it, and is scored on real text.

    python experiments/private_text/usefulness.py FOLDER

FOLDER holds banking77_train.csv.gz and banking77_test.csv.gz. For each of four topics, 128
teachers write eight questions at epsilon 8. A record is in one topic, so that is the cost of
all four. The prompt does not name the topic: what the classifier learns comes from the records.
"""

import argparse
import collections
from pathlib import Path

import corpora
import jax
import numpy as np
from reuse import Remembering
from sklearn.linear_model import LogisticRegression

import labeldp_jax as ldp

TEACHERS, TEXTS, TOKENS, TOP_K = 128, 8, 10, 3
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PLAIN = {"contrast": 0, "min_p": 0}
COLD = {"coordinated": False}
# Each method's options, and how many tokens a teacher keeps.
METHODS = {
    "hot": ({}, None),
    "hot, unsharpened": (PLAIN, None),
    "cold": (COLD, None),
    f"cold on the top {TOP_K}": (COLD | PLAIN, TOP_K),
}


def keep_top(logits, count: int) -> np.ndarray:
    logits = np.asarray(logits)
    least = np.partition(logits, -count)[:, -count, None]
    return np.where(logits >= least, logits, -np.inf)


class Lines(Remembering):
    """A text ends with its line. With `top_k`, a teacher keeps so many tokens."""

    top_k: int | None = None

    def __init__(self) -> None:
        super().__init__()
        self.ends += tuple(t for t in range(self.size) if "\n" in self.decode([t]))

    def teachers(self, prompt, records):
        whole = super().teachers(prompt, records)
        if self.top_k is None:
            return whole
        return lambda response: [keep_top(z, self.top_k) for z in whole(response)]


def public_texts(model: Lines, request: str, key: jax.Array) -> list[str]:
    """Samples the model without records. It has no list to continue, so it is asked."""
    prompt = ldp.methods.Prompt(model.framed(request, chat=True), '"', 1, TOKENS)
    alone = model.teachers(prompt, [""])
    texts = []
    for keys in jax.random.split(key, (TEXTS, TOKENS)):
        response = []
        for token_key in keys:
            logits = ldp.mechanisms.keep_min_p(alone(response)[0], 0.1)
            token = int(ldp.mechanisms.coordinated_votes(token_key, logits)[0])
            if token in model.ends:
                break
            response.append(token)
        texts.append(model.decode(response))
    return texts


def write(model: Lines, topic: str, records: list[str], seed: int):
    """Yields each method's name, its texts, and how many of how many tokens are private."""
    model.top_k = None
    bare = "Write a short question that a customer sends to their bank."
    named = bare.replace("bank.", f"bank about {topic}.")
    key = jax.random.key(seed)
    yield "public model", public_texts(model, bare, key), (0, 0)
    yield "public model, told the topic", public_texts(model, named, key), (0, 0)
    for name, (options, model.top_k) in METHODS.items():
        found = ldp.generate(
            [f"- {record}" for record in records],
            model=model,
            template=corpora.QUESTIONS,
            chat=False,
            start="-",  # Or else the model ends the list with a blank line.
            teachers=TEACHERS,
            texts=TEXTS,
            max_tokens=TOKENS,
            seed=seed,
            noise_seed=seed,
            **corpora.BUDGET | options,
        )
        yield name, found.texts, (found.summary()["private_tokens"], len(found.tokens))
    real = np.random.default_rng(seed).choice(records, TEXTS, replace=False)
    yield "real questions, no privacy", real.tolist(), (0, 0)


def labelled(encoder, by_topic: dict[str, list[str]]) -> tuple[np.ndarray, list[str]]:
    pairs = [(t, topic) for topic, own in by_topic.items() for t in own if t.strip()]
    texts, topics = zip(*pairs, strict=True)
    return np.asarray(encoder([*texts])), [*topics]


def main(folder: Path, seeds: list[int]) -> None:
    train = corpora.questions(folder / "banking77_train.csv.gz", corpora.TOPICS)
    model, encoder = Lines(), ldp.features.Pretrained(ENCODER)
    asked = corpora.questions(folder / "banking77_test.csv.gz", corpora.TOPICS)
    test = labelled(encoder, asked)
    print({topic: (len(train[topic]), len(asked[topic])) for topic in train})
    for seed in seeds:
        written = collections.defaultdict(dict)
        tokens = collections.defaultdict(lambda: np.zeros(2, int))
        for number, (topic, records) in enumerate(train.items()):
            own_seed = seed * len(train) + number
            for name, texts, counts in write(model, topic, records, own_seed):
                written[name][topic] = texts
                tokens[name] += counts
                print(f"  {topic}, {name}: {texts}", flush=True)
        for name, by_topic in written.items():
            head = LogisticRegression(C=10, class_weight="balanced")
            accuracy = head.fit(*labelled(encoder, by_topic)).score(*test)
            private, total = tokens[name]
            print(
                f"seed {seed}, {name}: accuracy {100 * accuracy:.1f}, "
                f"{private} of {total} tokens private",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    ldp.setup()
    main(options.folder, options.seeds)
