"""Compares settings of sharpening and aggregators, from which `generate` takes its defaults.

    python experiments/private_text/defaults.py FOLDER

FOLDER holds banking77_train.csv.gz and sms.csv.gz. The teachers read a held-out record token
by token. At each place we estimate the law of the released token, the public model's on a
failure included, and score it against the record's next token by 1 minus the Brier score.
That is 1 for certain and right, 0 for knowing nothing, and -1 for certain and wrong. It is a
proper score, so giving up diversity does not pay. Nothing here is private.
"""

import argparse
import functools
import itertools
from pathlib import Path

import corpora
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import labeldp_jax as ldp
from labeldp_jax.app import generating
from labeldp_jax.methods.hot_pate import design

TEACHERS, ATTEMPTS, DRAWS = 256, 256, 200
COLUMNS = (
    512  # At each place, only the tokens that some teacher finds likeliest are kept.
)
AGGREGATORS = ("plurality", "homogeneous", "heterogeneous")
CUTS = ({}, {"min_p": 0.1}, {"min_p": 0.3}, {"top_p": 0.8})
SETTINGS = [{"contrast": w} | cut for w, cut in itertools.product((0, 0.5, 1), CUTS)]


def tasks(folder: Path, request: str) -> dict[str, tuple[list[str], str, bool]]:
    """Returns records, template and chat. No intent is among those of usefulness.py."""
    topics = {"identity": "identity$|passcode", "exchange": "^exchange|fiat"}
    asked = corpora.questions(folder / "banking77_train.csv.gz", topics)
    messages = [row["text"] for row in corpora.rows(folder / "sms.csv.gz")]
    return {
        "diaries": (corpora.diaries(300), request, True),
        "identity": (asked["identity"], request, True),
        "exchange": (asked["exchange"], corpora.QUESTIONS, False),
        "sms": ([*map(corpora.one_line, messages)], corpora.MESSAGES, False),
    }


def read(model, records: list[str], template: str, chat: bool, count: int):
    method = ldp.methods.hot_pate(
        num_teachers=count, vocabulary=2, attempts=1, epsilon=8
    )
    shares = method.shard(method.init(jax.random.key(0), jax.random.key(1)), records)
    prompt = ldp.methods.Prompt(*generating.frame(model, template, chat=chat), 48, 8)
    return model.teachers(prompt, [*shares, ""])


def logits_at(teachers, response: list[int], wanted: list[int]) -> np.ndarray:
    """Returns [teachers + 1, COLUMNS], with the `wanted` tokens first."""
    logits = special.log_softmax(np.concatenate(teachers(response)), -1)
    best = logits.max(0)
    best[wanted] = -np.inf
    return logits[:, [*wanted, *np.argsort(-best)[: COLUMNS - len(wanted)]]]


def places(model, teachers, text: str, most: int) -> list[np.ndarray]:
    tokens = model.encode(text)[:most]
    return [logits_at(teachers, tokens[:i], [t]) for i, t in enumerate(tokens)]


@functools.partial(jax.jit, static_argnums=0)
def released_laws(rules, key, logits):
    """Returns [rules, COLUMNS]. Fewer teachers than `TEACHERS` cast several votes each."""
    vote_key, noise_key = jax.random.split(key)
    votes = jax.vmap(ldp.mechanisms.coordinated_votes, (0, None))(
        jax.random.split(vote_key, DRAWS), logits
    )
    counts = ldp.mechanisms.count_votes(votes[:, :-1].T, COLUMNS)
    counts *= TEACHERS // (len(logits) - 1)
    laws = []
    for rule in rules:
        tokens = rule.aggregate(noise_key, counts).labels
        tokens = jnp.where(tokens == ldp.mechanisms.NO_ANSWER, votes[:, -1], tokens)
        laws.append(jnp.bincount(tokens, length=COLUMNS) / DRAWS)
    return jnp.stack(laws)


def laws_of(rules, sharpen, all_logits: list[np.ndarray]) -> np.ndarray:
    """Returns [places, rules, COLUMNS]."""
    return np.array(
        [
            released_laws(rules, jax.random.key(place), sharpen(logits, logits[-1]))
            for place, logits in enumerate(all_logits)
        ]
    )


def score(laws: np.ndarray) -> np.ndarray:
    """Returns each rule's mean score. The law's square is corrected for its few draws."""
    square = (DRAWS * np.square(laws).sum(-1) - 1) / (DRAWS - 1)
    return (2 * laws[..., 0] - square).mean(0)


def main(folder: Path, request: str) -> None:
    model = ldp.methods.LlamaModel(corpora.MODEL, bfloat16=True)
    held = {}
    for name, (records, template, chat) in tasks(folder, request).items():
        order = np.random.default_rng(0).permutation(len(records))
        shuffled = [records[row] for row in order]
        teachers = read(model, shuffled[:256], template, chat, 64)
        held[name] = [
            logits
            for text in shuffled[256:266]
            for logits in places(model, teachers, text, 8)
        ]
    teachers = read(model, corpora.animals(1024), request, True, TEACHERS)
    opening = "My favourite animal is the"
    names = [model.encode(f" {animal}")[0] for animal in corpora.ANIMALS]
    animals = places(model, teachers, opening, 8)
    animals.append(logits_at(teachers, model.encode(opening), names))

    fixed = {"teachers": TEACHERS, "vocabulary": model.size, "attempts": ATTEMPTS}
    fixed |= corpora.BUDGET | dict.fromkeys(("noise", "threshold", "max_hits"))
    rules = tuple(design.choose(aggregator=a, **fixed).aggregator for a in AGGREGATORS)
    print("places:", {name: len(logits) for name, logits in held.items()})
    print(
        "aggregator, setting: chance to name an animal, and the rarest;", *held, "mean"
    )
    for setting in SETTINGS:
        sharpen = jax.jit(functools.partial(ldp.mechanisms.sharpen, **setting))
        scores = np.array([score(laws_of(rules, sharpen, z)) for z in held.values()])
        laws = laws_of(rules, sharpen, animals)
        named = laws[:-1, :, :1].prod(0) * laws[-1, :, : len(names)]
        for name, chances, own in zip(AGGREGATORS, named, scores.T, strict=True):
            figures = " ".join(f"{x:5.2f}" for x in (*own, own.mean()))
            print(
                f"{name:13} {setting!s:32} {chances.sum():.2f} {chances.min():.3f}; {figures}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--one-more",
        action="store_true",
        help='ask for "one more" in place of the default template',
    )
    options = parser.parse_args()
    ldp.setup()
    main(options.folder, corpora.ONE_MORE if options.one_more else generating.TEMPLATE)
