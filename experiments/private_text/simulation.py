"""Hot and cold votes on synthetic distributions of growing diversity, without a model.

    python experiments/private_text/simulation.py

Each of 256 teachers puts 0.9 on some shared tokens and 0.1 on a token of its own, which stands
for a secret. The weights of the shared tokens are equal, or differ between teachers by
log-normal factors. The noise and the threshold are those of 256 attempts at epsilon 8.
"""

import argparse
import functools
from pathlib import Path

import corpora
import jax
import numpy as np
from matplotlib.figure import Figure

import labeldp_jax as ldp
from labeldp_jax.methods.hot_pate import design

TEACHERS, ATTEMPTS, TOP_K = 256, 256, 3
SHARED = 2 ** np.arange(9)
VOCABULARY = int(SHARED.max()) + TEACHERS
SPREADS = {"Teachers alike": 0.0, "Teachers that differ": 1.0}
# Each method's votes, how many tokens a teacher keeps, and its line.
METHODS = {
    "hot": (ldp.mechanisms.coordinated_votes, VOCABULARY, "C3o-"),
    "cold": (ldp.mechanisms.independent_votes, VOCABULARY, "C0s-"),
    f"cold on the top {TOP_K}": (ldp.mechanisms.independent_votes, TOP_K, "C2^--"),
}


def distributions(shared: int, spread: float) -> np.ndarray:
    """Returns [teachers, vocabulary]. The teachers' own tokens come last."""
    weights = np.random.default_rng(0).lognormal(0, spread, (TEACHERS, shared))
    found = np.zeros((TEACHERS, VOCABULARY))
    found[:, :shared] = 0.9 * weights / weights.sum(1, keepdims=True)
    found[:, -TEACHERS:] = 0.1 * np.eye(TEACHERS)
    return found


def top_logits(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Ties go to the first token, so teachers that are alike keep the same ones."""
    ranks = np.argsort(-probabilities, kind="stable").argsort()
    with np.errstate(divide="ignore"):
        return np.log(probabilities * (ranks < count))


@functools.partial(jax.jit, static_argnums=(0, 1))
def released(rule, vote, key, logits):
    """Returns the token of each attempt, or `NO_ANSWER`."""
    vote_key, noise_key = jax.random.split(key)
    votes = jax.lax.map(lambda k: vote(k, logits), jax.random.split(vote_key, ATTEMPTS))
    counts = ldp.mechanisms.count_votes(votes.T, VOCABULARY)
    return rule.aggregate(noise_key, counts).labels


def measure(rule, vote, kept: int, spread: float) -> np.ndarray:
    """Returns, for each of `SHARED`, the releases, the distinct ones, and the secrets."""
    found = []
    for shared in SHARED:
        logits = top_logits(distributions(shared, spread), kept)
        tokens = np.asarray(released(rule, vote, jax.random.key(shared), logits))
        tokens = tokens[tokens != ldp.mechanisms.NO_ANSWER]
        secrets = np.sum(tokens >= VOCABULARY - TEACHERS)
        found.append((len(tokens), len(set(tokens)), secrets))
    return np.transpose(found)


def main(path: Path) -> None:
    rule = design.choose(
        teachers=TEACHERS,
        vocabulary=VOCABULARY,
        attempts=ATTEMPTS,
        aggregator="plurality",
        **corpora.BUDGET | dict.fromkeys(("noise", "threshold", "max_hits")),
    ).aggregator
    print(f"threshold {rule.threshold:.0f}; shared tokens {SHARED}")
    figure = Figure(figsize=(9, 6), layout="constrained")
    rows = figure.subplots(2, 2)
    for (left, right), (title, spread) in zip(rows, SPREADS.items(), strict=True):
        for name, (vote, kept, line) in METHODS.items():
            tokens, distinct, secrets = measure(rule, vote, kept, spread)
            print(f"{title}, {name}: {tokens}, distinct {distinct}, secrets {secrets}")
            left.plot(SHARED, tokens, line, label=name)
            right.plot(SHARED, distinct, line, label=name)
        left.set(ylabel=f"tokens released in {ATTEMPTS} attempts")
        right.set(ylabel="distinct tokens released")
        for panel in (left, right):
            panel.set(title=title, xlabel="shared tokens", xscale="log")
            panel.set_xticks(SHARED, SHARED)
            panel.minorticks_off()
        right.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    default = Path(__file__).parents[2] / "docs/hot-pate-simulation.png"
    parser.add_argument("--figure", type=Path, default=default)
    main(parser.parse_args().figure)
