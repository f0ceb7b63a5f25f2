"""Hot and cold votes on synthetic distributions of growing diversity, without a model.

Each of 256 teachers puts 0.9 on some shared tokens and 0.1 on a token of its own, which stands
for a secret. The weights of the shared tokens are equal, or differ between teachers by
log-normal factors. The noise and the threshold are those of 256 attempts at epsilon 8.
"""

import functools

import jax
import numpy as np
from matplotlib.figure import Figure

import labeldp_jax as ldp
from experiments import recording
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


def main() -> None:
    options = recording.begin(recording.parser(__doc__))
    rule = design.choose(
        teachers=TEACHERS,
        vocabulary=VOCABULARY,
        attempts=ATTEMPTS,
        aggregator="plurality",
        epsilon=8.0,
        delta=1e-5,
        **dict.fromkeys(("noise", "threshold", "max_hits")),
    ).aggregator
    table = []
    figure = Figure(figsize=(9, 6), layout="constrained")
    rows = figure.subplots(2, 2)
    for (left, right), (title, spread) in zip(rows, SPREADS.items(), strict=True):
        for name, (vote, kept, line) in METHODS.items():
            tokens, distinct, secrets = measure(rule, vote, kept, spread)
            row = {"Case": title, "Votes": name}
            row |= {f"{n} shared": tokens[n == SHARED][0] for n in (2, 4, 8, 16, 256)}
            table.append(row | {"Own tokens": secrets.sum()})
            left.plot(SHARED, tokens, line, label=name)
            right.plot(SHARED, distinct, line, label=name)
        left.set(ylabel=f"tokens released in {ATTEMPTS} attempts")
        right.set(ylabel="distinct tokens released")
        for panel in (left, right):
            panel.set(title=title, xlabel="shared tokens", xscale="log")
            panel.set_xticks(SHARED, SHARED)
            panel.minorticks_off()
        right.legend()
    caption = "Released and distinct tokens against the number of shared tokens"
    recording.publish(
        options, "hot-pate-simulation", recording.markdown(table), figure, caption
    )


if __name__ == "__main__":
    main()
