"""Membership inference attacks, in float64. A higher score means "member"."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import threadpoolctl
from scipy import special

from labeldp_jax.audit import roc

_MIN_SPREAD = 1e-3
_SHADOW_ROWS = 20_000


class Outputs(NamedTuple):
    """The log-odds of each example's own label, [models, examples], and the labels."""

    odds: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> "Outputs":
        """Returns the log-odds from [models, examples, classes] of logits."""
        is_label = labels[:, None] == np.arange(logits.shape[-1])
        odds = [
            z[is_label] - special.logsumexp(np.where(is_label, -np.inf, z), -1)
            for z in logits.astype(float)
        ]
        return cls(np.nan_to_num(odds).clip(-700, 700), labels)


class Case(NamedTuple):
    """What an attacker knows. Each example is in half of the reference models.

    Attributes:
      targets: The attacked models' outputs on the examples.
      references: Other models' outputs, in pairs with opposite members.
      is_in: [references, examples].
      population: The targets' outputs on examples that no model saw.
      population_references: The references' outputs on those.
    """

    targets: Outputs
    references: np.ndarray
    is_in: np.ndarray
    population: Outputs
    population_references: np.ndarray

    def side(self, inside: bool) -> np.ndarray:
        """Returns [references / 2, examples] from the models with, or without, each one."""
        first, second = self.references[::2], self.references[1::2]
        return np.where(self.is_in[::2] == inside, first, second)


def loss(case: Case) -> np.ndarray:
    """Scores by the target's loss (Yeom et al., 2018), as log-odds, which do not saturate."""
    return case.targets.odds


def _share_below(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Ranks each model's values among its `known` ones; the value itself breaks ties."""
    ranks = [np.searchsorted(np.sort(k), v) for v, k in zip(values, known, strict=True)]
    return (ranks + special.expit(values / 100)) / (known.shape[1] + 1)


def population(case: Case) -> np.ndarray:
    """Scores by the share of same-class non-members with a higher loss (Ye et al., 2022)."""
    scores = np.empty_like(case.targets.odds)
    for label in np.unique(case.targets.labels):
        in_class = case.targets.labels == label
        peers = case.population.labels == label
        known = case.population.odds[:, peers] if peers.any() else case.population.odds
        scores[:, in_class] = _share_below(case.targets.odds[:, in_class], known)
    return scores


def shadow(case: Case) -> np.ndarray:
    """Scores by a classifier of membership, learnt on the references (Shokri et al., 2017)."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    def rows(odds: np.ndarray) -> np.ndarray:
        return np.column_stack([odds.ravel(), np.tile(case.targets.labels, len(odds))])

    some = np.random.default_rng(0).permutation(case.is_in.size)[:_SHADOW_ROWS]
    model = HistGradientBoostingClassifier(
        max_iter=30, max_depth=4, early_stopping=False, random_state=0
    )
    # On two columns, more threads only wait for each other.
    with threadpoolctl.threadpool_limits(1, "openmp"):
        model.fit(rows(case.references)[some], case.is_in.ravel()[some])
        log_odds = model.decision_function(rows(case.targets.odds))
    return log_odds.reshape(case.targets.odds.shape)


def _standardized(
    case: Case, inside: bool, fixed: bool
) -> tuple[np.ndarray, np.ndarray]:
    values = case.side(inside)
    variances = values.var(0, ddof=1)
    spread = np.maximum(np.sqrt(variances.mean() if fixed else variances), _MIN_SPREAD)
    return (case.targets.odds - values.mean(0)) / spread, spread


def _lira(*, online: bool, fixed: bool) -> Callable[[Case], np.ndarray]:
    """Returns the likelihood ratio attack (Carlini et al., 2022); `fixed` pools the variance."""

    def attack(case: Case) -> np.ndarray:
        outside, wide = _standardized(case, False, fixed)
        if not online:
            return outside
        inside, narrow = _standardized(case, True, fixed)
        return (outside**2 - inside**2) / 2 + np.log(wide / narrow)

    return attack


def _log_mean(odds: np.ndarray) -> np.ndarray:
    return special.logsumexp(special.log_expit(odds), 0) - np.log(len(odds))


def _rmia(
    case: Case, marginal: np.ndarray, population_marginal: np.ndarray
) -> np.ndarray:
    """Scores by the share of the population whose ratio is lower (Zarifzadeh et al., 2024)."""
    ratios = special.log_expit(case.targets.odds) - marginal
    return _share_below(
        ratios, special.log_expit(case.population.odds) - population_marginal
    )


def rmia_online(case: Case) -> np.ndarray:
    """Scores by RMIA, against the mean probability over all references."""
    return _rmia(
        case, _log_mean(case.references), _log_mean(case.population_references)
    )


def rmia_offline(case: Case) -> np.ndarray:
    """Scores by RMIA, from the references without each example and a tuned slope."""

    def marginal(outside: np.ndarray, slope: float) -> np.ndarray:
        mean = special.expit(outside).mean(0)
        return np.log(np.maximum(((1 + slope) * mean + 1 - slope) / 2, 1e-300))

    outside = case.side(False)
    tuning_target = special.log_expit(case.references[0])
    slope = max(
        np.linspace(0, 1, 11),
        key=lambda a: roc.auc(tuning_target - marginal(outside[1:], a), case.is_in[0]),
    )
    return _rmia(
        case, marginal(outside, slope), marginal(case.population_references, slope)
    )


ATTACKS: dict[str, Callable[[Case], np.ndarray]] = {
    "loss": loss,
    "population": population,
    "shadow": shadow,
    "lira-online": _lira(online=True, fixed=False),
    "lira-online-fixed": _lira(online=True, fixed=True),
    "lira-offline": _lira(online=False, fixed=False),
    "lira-offline-fixed": _lira(online=False, fixed=True),
    "rmia-online": rmia_online,
    "rmia-offline": rmia_offline,
}


def scores(
    examples: Outputs, is_in: np.ndarray, unseen: Outputs
) -> dict[str, np.ndarray]:
    """Returns each attack's scores, [models, examples], with the other pairs as references."""
    by_attack: dict[str, list[np.ndarray]] = {name: [] for name in ATTACKS}
    for pair in range(len(is_in) // 2):
        is_target = np.arange(len(is_in)) // 2 == pair
        case = Case(
            examples._replace(odds=examples.odds[is_target]),
            examples.odds[~is_target],
            is_in[~is_target],
            unseen._replace(odds=unseen.odds[is_target]),
            unseen.odds[~is_target],
        )
        for name, attack in ATTACKS.items():
            by_attack[name].append(attack(case))
    return {name: np.concatenate(parts) for name, parts in by_attack.items()}
