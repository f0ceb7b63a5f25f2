"""Is the private text of any use? A classifier learns from it, and is scored on real text.

For each of four topics of banking77, 128 teachers write eight questions at epsilon 8. A record is
in one topic, so that is the cost of all four. The prompt does not name the topic: what the
classifier learns comes from the records.
"""

import csv
import functools
import gzip
import re

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

import labeldp_jax as ldp
from experiments import recording

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHERS, TEXTS, TOKENS, TOP_K = 128, 8, 10, 3
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# A list for the model to continue, so it goes without the chat template.
TEMPLATE = "Questions that customers sent to their bank:\n{records}\n"
# One intent of banking77 has under 190 questions, too few for 128 teachers. A topic is
# all the intents whose public names match; the first that matches takes the intent.
TOPICS = {
    "top-ups": "top_up|topping_up",
    "cash withdrawals": "cash_withdrawal|atm|amount_of_cash",
    "transfers": "transfer",
    "card payments": "card_payment",
}
PLAIN = {"contrast": 0, "min_p": 0}
COLD = {"coordinated": False}
# Each method's options, and how many tokens a teacher keeps.
METHODS = {
    "Hot votes (the defaults)": ({}, None),
    "Hot votes, unsharpened": (PLAIN, None),
    "Cold votes": (COLD, None),
    f"Cold votes on each teacher's top {TOP_K}, unsharpened": (COLD | PLAIN, TOP_K),
}


def questions(split: str) -> dict[str, list[str]]:
    """Returns the questions of a split of banking77, each on one line, by topic."""
    found = {topic: [] for topic in TOPICS}
    path = recording.DATA / f"banking77_{split}.csv.gz"
    with gzip.open(path, "rt", encoding="utf8", newline="") as file:
        for row in csv.DictReader(file):
            matches = [
                t for t, names in TOPICS.items() if re.search(names, row["category"])
            ]
            if matches:
                found[matches[0]].append(" ".join(row["text"].split()))
    return found


def keep_top(logits, count: int) -> np.ndarray:
    logits = np.asarray(logits)
    least = np.partition(logits, -count)[:, -count, None]
    return np.where(logits >= least, logits, -np.inf)


class Lines(ldp.methods.LlamaModel):
    """A text ends with its line. With `top_k`, a teacher keeps so many tokens.

    Runs with one `noise_seed` deal their records alike, so it keeps their latest logits.
    """

    top_k: int | None = None

    def __init__(self, bfloat16: bool) -> None:
        super().__init__(MODEL, bfloat16=bfloat16)
        self.ends += tuple(t for t in range(self.size) if "\n" in self.decode([t]))
        self._asked = self._logits = None

    def teachers(self, prompt, records):
        if self._asked != (prompt, records):
            self._asked, self._logits = (
                (prompt, records),
                None,
            )  # Frees the old ones first.
            self._logits = functools.lru_cache(48)(super().teachers(prompt, records))
        logits, count = self._logits, self.top_k
        if count is None:
            return lambda response: logits(tuple(response))
        return lambda response: [keep_top(z, count) for z in logits(tuple(response))]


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
    yield "The public model", public_texts(model, bare, key), (0, 0)
    yield "The public model, told the topic", public_texts(model, named, key), (0, 0)
    for name, (options, model.top_k) in METHODS.items():
        found = ldp.generate(
            [f"- {record}" for record in records],
            model=model,
            template=TEMPLATE,
            chat=False,
            start="-",  # Or else the model ends the list with a blank line.
            teachers=TEACHERS,
            texts=TEXTS,
            max_tokens=TOKENS,
            seed=seed,
            noise_seed=seed,
            epsilon=8.0,
            delta=1e-5,
            **options,
        )
        yield name, found.texts, (found.summary()["private_tokens"], len(found.tokens))
    real = np.random.default_rng(seed).choice(records, TEXTS, replace=False)
    yield "Real questions, without privacy", real.tolist(), (0, 0)


def labelled(encoder, by_topic: dict[str, list[str]]) -> tuple[np.ndarray, list[str]]:
    pairs = [(t, topic) for topic, own in by_topic.items() for t in own if t.strip()]
    texts, topics = zip(*pairs, strict=True)
    return np.asarray(encoder([*texts])), [*topics]


def main() -> None:
    parser = recording.parser(__doc__)
    parser.add_argument(
        "--bfloat16", action="store_true", help="quicker on new processors"
    )
    options = recording.begin(parser)
    train, model = questions("train"), Lines(options.bfloat16)

    @recording.resumable
    def written(topic: str, seed: int, _: bool) -> dict:
        return {name: rest for name, *rest in write(model, topic, train[topic], seed)}

    by_topic = {t: written(t, seed, options.bfloat16) for seed, t in enumerate(TOPICS)}
    encoder = ldp.features.Pretrained(ENCODER)
    test, rows = labelled(encoder, questions("test")), []
    for name in next(iter(by_topic.values())):
        texts = {topic: found[name][0] for topic, found in by_topic.items()}
        private, total = np.sum([found[name][1] for found in by_topic.values()], 0)
        head = LogisticRegression(C=10, class_weight="balanced")
        accuracy = head.fit(*labelled(encoder, texts)).score(*test)
        row = {"Texts from": name, "Accuracy %": f"{100 * accuracy:.1f}"}
        rows.append(row | {"Private tokens": f"{private} of {total}" if total else ""})
    recording.publish(options, "private-text", recording.markdown(rows))


if __name__ == "__main__":
    main()
