"""Does the private text say what the records say? Each record names one of four animals.

    python experiments/private_text/animals.py

There are 1,024 records and 256 teachers, and each run has epsilon 8 for all its texts.
"""

import argparse
import collections
import re

import corpora
from reuse import Remembering

import labeldp_jax as ldp

# The first setting is run for every seed, and the others for the first alone.
SETTINGS = {
    "defaults": {},
    "cold": {"coordinated": False},
    "40 texts": {"texts": 40},
    "asked for one more, unsharpened, homogeneous": {
        "template": corpora.ONE_MORE,
        "contrast": 0,
        "min_p": 0,
        "aggregator": "homogeneous",
    },
}
NAMES = re.compile(rf"\b({'|'.join(corpora.ANIMALS)})\b")


def run(model: Remembering, seed: int, name: str) -> None:
    found = ldp.generate(
        corpora.animals(1024),
        model=model,
        teachers=256,
        max_tokens=7,
        seed=seed,
        noise_seed=seed,
        **corpora.BUDGET | {"texts": 20} | SETTINGS[name],
    )
    matches = [NAMES.search(text) for text in found.texts]
    named = collections.Counter(match[0] for match in matches if match)
    print(
        f"{name}, seed {seed}: {named.total()} of {len(matches)} name one, {dict(named)}; "
        f"{found.summary()['private_tokens']} of {len(found.tokens)} tokens are private; "
        f"threshold {found.chosen['threshold']:.0f}"
    )
    for text, count in collections.Counter(found.texts).most_common():
        print(f"  {count:2} {text!r}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    ldp.setup()
    model = Remembering()
    for name in SETTINGS:
        run(model, 0, name)
    for seed in range(1, seeds):
        run(model, seed, "defaults")
