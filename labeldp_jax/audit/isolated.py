"""The audit of a mechanism by itself, without training a model.

Each trial flips a fair coin to choose one of two neighbouring inputs. A game releases those
inputs, and returns an attacker's evidence about each coin.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse

from labeldp_jax import accounting, errors, mechanisms, randomness
from labeldp_jax.accounting import composition
from labeldp_jax.accounting.events import charges_of
from labeldp_jax.audit import bounds, verdict

Game = Callable[[jax.Array, np.ndarray], np.ndarray]
"""Releases under each coin's neighbour, and returns the evidence that the coin is 1."""

_ROWS_PER_SUM = 512
_COINS_PER_GRID = 128


def _randomizer_game(rule: Any, pair: np.ndarray, labels: np.ndarray) -> Game:
    """Returns a game that tells two `labels` apart by the likelihood's columns `pair`."""

    def play(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        likelihood = np.asarray(
            rule.log_likelihood(mechanisms.randomize_rows(rule, key, labels[coins])),
            float,
        )
        with np.errstate(invalid="ignore"):
            return likelihood[:, pair[1]] - likelihood[:, pair[0]]

    return play


def _numbers_game(rule: mechanisms.NumberRandomizer, pair: np.ndarray) -> Game:
    """Returns a game on a `pair` of grid places. At the top, the label lies far beyond it."""
    values = np.array(rule.grid)[pair]
    if pair[1] == len(rule.grid) - 1:
        values[1] += 10 * (rule.grid[-1] - rule.grid[0])
    return _randomizer_game(rule, pair, values)


def _histogram_game(rule: mechanisms.GridCounts) -> Game:
    """Returns a game in which a release serves many coins, each with two grid points."""

    def play_some(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        wide = dataclasses.replace(rule, grid=range(2 * len(coins)))
        counts = wide.release(key, 2 * np.arange(len(coins)) + coins).clip(0, 1)
        return counts[1::2] - counts[::2]

    def play(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        parts = np.split(coins, range(_COINS_PER_GRID, len(coins), _COINS_PER_GRID))
        keys = jax.random.split(key, len(parts))
        return np.concatenate([*map(play_some, keys, parts)])

    return play


def _counts_game(rule: mechanisms.Totals) -> Game:
    def play(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        sized = rule
        if isinstance(rule, mechanisms.ClusterCounts):
            sized = dataclasses.replace(rule, num_clusters=len(coins))
        counts = np.asarray(sized.release(key, coins, np.arange(len(coins))))
        if isinstance(rule.event, accounting.DpEvent):
            # Under Laplace noise that keeps all the evidence.
            counts = counts.clip(0, 1)
        return counts[:, 1] - counts[:, 0]

    return play


def _sums_game(rule: mechanisms.Totals) -> Game:
    def play(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        parts = np.split(coins, range(_ROWS_PER_SUM, len(coins), _ROWS_PER_SUM))
        sums = np.concatenate(
            [
                rule.release(
                    jax.random.fold_in(key, i),
                    part,
                    np.eye(len(part), dtype=np.float32),
                )
                for i, part in enumerate(parts)
            ]
        )
        return sums[:, 1] - sums[:, 0]

    return play


def _bounded_sums_game(rule: mechanisms.Sums) -> Game:
    def play(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        one_sum_a_row = sparse.eye_array(len(coins), format="csr")
        sums = rule.release(key, [mechanisms.Summand(coins, one_sum_a_row)])
        is_laplace = isinstance(rule.event, accounting.DpEvent)
        return (sums.clip(0, 1) if is_laplace else sums) - 0.5

    return play


def _votes_game(rule: Any, neighbours: list[list[int]]) -> Game:
    """Returns a game that learns what each answer reveals from a rehearsal on other coins."""
    aggregate = jax.jit(lambda *arguments: rule.aggregate(*arguments))

    def outcomes(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        """Returns a code from 0 to 5 for each release: the label, and who gave it."""
        votes = np.array(neighbours, np.int32)[coins]
        student = [rule.view(0.0 * votes, 1)] if hasattr(rule, "view") else []
        answers = aggregate(key, votes, *student)
        labels = np.asarray(answers.labels)
        if not np.isin(labels, (mechanisms.NO_ANSWER, 0, 1)).all():
            raise errors.SettingsError(
                "The aggregator must answer with NO_ANSWER or a column of the votes."
            )
        from_teachers = np.asarray(getattr(answers, "from_teachers", None), bool)
        return 2 * (labels - mechanisms.NO_ANSWER) + from_teachers

    def play(key: jax.Array, coins: np.ndarray) -> np.ndarray:
        rehearsed = np.arange(len(coins)) % 2
        seen = np.ones((2, 6))
        np.add.at(seen, (rehearsed, outcomes(jax.random.fold_in(key, 0), rehearsed)), 1)
        return np.log(seen[1] / seen[0])[outcomes(jax.random.fold_in(key, 1), coins)]

    return play


def _votes_games(rule: Any) -> list[Game]:
    """Returns games on a near tie, and on a count on each side of any threshold."""
    if not hasattr(rule, "event"):
        mechanisms.check_aggregator(
            rule, None if hasattr(rule, "view") else 2, needs_noise=False
        )
    threshold = getattr(rule, "threshold", None)
    top = 0 if threshold is None else math.ceil(max(float(threshold), 0))
    pairs = [[[top + 1, top], [top, top + 1]]]
    if top:
        pairs.append([[top, 0], [top - 1, 1]])
    return [_votes_game(rule, pair) for pair in pairs]


def _games(rule: Any) -> list[Game]:
    if hasattr(rule, "aggregate"):
        return _votes_games(rule)
    if isinstance(rule, mechanisms.Sums):
        return [_bounded_sums_game(rule)]
    if isinstance(rule, mechanisms.GridCounts):
        return [_histogram_game(rule)]
    if isinstance(rule, mechanisms.NumberRandomizer):
        ends = sorted({1, len(rule.grid) - 1})
        return [_numbers_game(rule, np.array([0, end])) for end in ends]
    if isinstance(rule, mechanisms.Totals):
        over = mechanisms.checked_totals(rule).over
        return [_counts_game(rule) if over == "clusters" else _sums_game(rule)]
    mechanisms.checked_randomizer(rule)
    pairs = [np.array([0, end], np.int32) for end in sorted({1, rule.num_classes - 1})]
    return [_randomizer_game(rule, pair, pair) for pair in pairs]


def mechanism(
    rule: Any,
    *,
    delta: float = 0.0,
    draws: int = 1,
    trials: int = 20_000,
    confidence: float = 0.999,
    key: jax.Array | None = None,
) -> verdict.EpsilonAudit:
    """Tests a noise mechanism against the epsilon that it claims, without training a model.

    Each trial picks one of two neighbouring inputs at random, and an attacker guesses which
    from the mechanism's output. The guesses give a lower bound on epsilon.

    >>> mechanism(mechanisms.Laplace(epsilon=1.0, num_classes=3), draws=8).violated
    True

    Args:
      rule: A label randomizer, an aggregator of votes, or a mechanism for counts or sums. It is
        one of `labeldp_jax.mechanisms`, or your own with the same methods.
      delta: The delta at which to compute the claimed epsilon of Gaussian noise.
      draws: How many releases of each label the attacker gets, as it would if noise were
        drawn again each epoch. The claim stays that of one release.
      trials: The number of inputs to guess.
      confidence: The probability with which the bound holds. A mechanism that spends exactly
        what it claims fails with one minus this probability.
      key: A JAX key that makes the audit repeatable. By default it uses a secret key, as a real
        release does.
    """
    games = _games(rule)
    trials = errors.integer("trials", trials, 1)
    charges = charges_of(rule, 1, 1) if hasattr(rule, "charges") else [(rule.event, 1)]
    ledger = accounting.Ledger("label", "replace-one").add_all(
        charges, secret_noise=True
    )
    claim = verdict.label_claim(
        ledger.guarantee(delta or composition.least_delta(ledger.entries))
    )
    key = randomness.secret_key() if key is None else key
    guesses, correct = [], []
    for number, play in enumerate(games):
        keys = jax.random.split(
            jax.random.fold_in(key, number), 1 + errors.integer("draws", draws, 1)
        )
        words = np.asarray(jax.random.bits(keys[0], (trials,), np.uint32))
        coins = (words & 1).astype(np.int32)
        evidence = np.sum([play(draw_key, coins) for draw_key in keys[1:]], 0)
        counts, right = bounds.surest_guesses(evidence, coins)
        guesses += counts
        correct += right
    return verdict.EpsilonAudit(
        *claim, confidence, trials, guesses, correct, independent=True
    )
