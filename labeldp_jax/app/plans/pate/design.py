"""Chooses the teachers, the noise and the caps, from public facts alone."""

import bisect
import collections
import dataclasses
import math
from typing import Any, NamedTuple, cast

import numpy as np

from labeldp_jax import accounting, errors, mechanisms
from labeldp_jax.accounting.events import Charges, charges_of
from labeldp_jax.app.plans.base import refuse
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.errors import SettingsError
from labeldp_jax.mechanisms.aggregators import check_name, is_analysed
from labeldp_jax.methods.pate import check_aggregator
from labeldp_jax.options import Teachers
from labeldp_jax.private_labels import Events

MAX_TEACHERS = 20_000

_TEACHERS_PER_SIGMA = 15  # With fewer, the noise often outvotes a plurality.
_ANSWERS_PER_CLASS = (30, 300)  # What a student needs, and past which it gains little.
_CHECK_SHARE = 0.2  # Of the budget, for the threshold step.
_MARGIN = 1 + 1e-9


class Design(NamedTuple):
    """Everything that the guarantee depends on, and the size of the ensemble."""

    teachers: int
    aggregator: Any
    max_queries: int
    max_answers: int
    rounds: int

    def describe(self) -> dict[str, Any]:
        """Returns it as JSON."""
        rule: dict[str, object] = {**mechanisms.describe_aggregator(self.aggregator)}
        if not is_analysed(self.aggregator):
            # Its fields may not show its noise, which a resume must find unchanged.
            rule["charges"] = [[repr(event), count] for event, count in self._stated]
        return self._asdict() | {"aggregator": rule}

    @property
    def _stated(self) -> Charges:
        return charges_of(self.aggregator, self.max_queries, self.max_answers)

    @property
    def charges(self) -> Charges:
        """The cost of both caps in full, however early the querying stops.

        Each query is a call of its own, so an aggregator gets no discount for a batch.
        """
        silences = self.max_queries - self.max_answers
        one_by_one = _tally(charges_of(self.aggregator, 1, 1), self.max_answers)
        one_by_one += _tally(charges_of(self.aggregator, 1, 0), silences)
        is_understated = one_by_one - _tally(self._stated)
        return [*one_by_one.items()] if is_understated else self._stated


def is_given(aggregator: object) -> bool:
    """Tells whether it is an object, which brings its own noise, and not a name."""
    return not isinstance(aggregator, str | None)


def is_gaussian(options: Teachers, delta: float) -> bool:
    """Tells whether the aggregator draws Gaussian noise."""
    if not is_given(options.aggregator):
        return _kind_of(options, delta) != "lnmax"
    charges = charges_of(cast(mechanisms.Aggregator, options.aggregator), 1, 1)
    return not Events(tuple(charges)).is_only(accounting.DpEvent)


def _kind_of(options: Teachers, delta: float) -> str:
    """Returns the name of the aggregator."""
    checks = options.threshold is not None or options.sigma1 is not None
    kind = options.aggregator or (
        "confident" if checks else "gnmax" if delta else "lnmax"
    )
    if options.rounds is not None and kind != "interactive":
        raise SettingsError("Only the aggregator interactive takes rounds.")
    check_name(kind)
    if kind != "lnmax" and not delta:
        raise SettingsError(
            f"The aggregator {kind} needs a delta, such as --delta 1e-5."
        )
    return str(kind)


class _NoiseLaw(NamedTuple):
    """Converts between a number of answers and their noise, `unit * answers ** power`."""

    unit: float
    power: float

    def noise(self, answers: float) -> float:
        return self.unit * answers**self.power * _MARGIN

    def answers(self, noise: float) -> float:
        return (noise / _MARGIN / self.unit) ** (1 / self.power)


def _useful_answers(classes: int, room: int) -> tuple[int, int]:
    """Returns how many a student needs, and how many are plenty."""
    wanted, plenty = (min(n * classes, room) for n in _ANSWERS_PER_CLASS)
    return wanted, min(plenty, max(wanted, 5_000))


def _teachers_and_answers(
    options: Teachers,
    law: _NoiseLaw,
    rows: int,
    classes: int,
    room: int,
    most_teachers: int,
) -> tuple[int, int]:
    """Returns the teachers and the answers. The constants were tuned on images."""
    wanted, plenty = _useful_answers(classes, room)
    # The standard deviation of Laplace noise is sqrt(2) times its scale.
    spread = _TEACHERS_PER_SIGMA * law.power**0.5 * math.sqrt(2)
    teachers = options.teachers
    if teachers is None:
        enough = spread * (options.sigma2 or law.noise(options.max_answers or plenty))
        teachers = rows // max(2 * classes, 20)
        if teachers < spread * law.noise(wanted):
            teachers = rows // max(classes, 10)
        teachers = max(1, min(teachers, max(math.ceil(enough), 100), most_teachers))
    if options.max_answers is not None:
        return teachers, options.max_answers
    if options.sigma2 is not None:
        return teachers, int(np.clip(law.answers(options.sigma2), 1, room))
    bearable = teachers / spread
    noise = max(bearable, math.sqrt(bearable * law.noise(wanted)))
    return teachers, int(np.clip(law.answers(noise), min(classes, room), plenty))


def choose(
    options: Teachers,
    budget: RunBudget,
    *,
    rows: int,
    pool: int,
    classes: int,
    most_teachers: int = MAX_TEACHERS,
) -> Design:
    """Fills in what `options` leave open. The caller's ledger checks the result.

    Args:
      rows: The labelled rows that the teachers share out.
      pool: The rows that can be asked about.
    """
    if max(options.max_queries or 0, options.max_answers or 0) > pool:
        raise SettingsError(f"There are only {pool} rows to ask about; lower the caps.")
    if is_given(options.aggregator):
        usual = max(1, min(rows // max(2 * classes, 20), most_teachers))
        return _for_fixed_noise(options, budget, rows, pool, classes, usual)
    kind = _kind_of(options, budget.delta)
    checks = kind not in ("gnmax", "lnmax")
    if not checks and options.max_queries is not None:
        fewest = min(options.max_queries, options.max_answers or pool)
        options = dataclasses.replace(options, max_queries=fewest, max_answers=fewest)
    room = options.max_queries or (max(pool // 2, 1) if checks else pool)

    by_hand = options.sigma2 and options.max_answers and (options.sigma1 or not checks)
    if by_hand and budget.epsilon is None:
        total, law = math.inf, _NoiseLaw(0.0, 1.0 if kind == "lnmax" else 0.5)
    elif kind == "lnmax":
        total, law = math.inf, _NoiseLaw(2 / budget.pure(), 1.0)
    else:  # Gaussian steps add up their squared sensitivities over variances.
        stddev = accounting.calibrate_gaussian(
            epsilon=budget.gaussian(), delta=budget.delta, l2_sensitivity=1
        )
        total = stddev**-2
        law = _NoiseLaw(math.sqrt(2 / total / (1 - _CHECK_SHARE * checks)), 0.5)
    teachers, answers = _teachers_and_answers(
        options, law, rows, classes, room, most_teachers
    )
    queries = options.max_queries or min(2 * answers if checks else answers, pool)
    answers = min(answers, queries)

    threshold, sigma1, sigma2 = options.threshold, options.sigma1, options.sigma2
    if checks:
        loads = (queries * (4 if kind == "margin" else 1), 2 * answers)
        sigma1, sigma2 = _split_budget(total, loads, sigma1, sigma2)
        if threshold is None:
            threshold = teachers * (0.3 + 0.5 / classes if kind == "confident" else 0.1)
        if threshold > teachers + 2 * sigma1:
            raise SettingsError(
                f"{teachers} teachers would hardly ever reach the threshold {threshold:g}."
            )
    sigma2 = sigma2 or max(law.noise(answers), 0.1)
    rule = mechanisms.build_aggregator(
        kind, threshold=threshold, sigma1=sigma1, sigma2=sigma2, teachers=teachers
    )
    rounds = min(options.rounds or 2, queries) if kind == "interactive" else 1
    return Design(teachers, rule, queries, answers, rounds)


def _tally(charges: Charges, times: int = 1) -> collections.Counter[accounting.Event]:
    """Returns how often each event occurs in so many repeats of the `charges`."""
    counts = (collections.Counter({event: times * n}) for event, n in charges)
    return sum(counts, collections.Counter())


def _for_fixed_noise(
    options: Teachers,
    budget: RunBudget,
    rows: int,
    pool: int,
    classes: int,
    usual_teachers: int,
) -> Design:
    """Fills in the teachers and the caps for an aggregator whose noise is fixed."""
    rule = cast(mechanisms.Aggregator, options.aggregator)
    is_interactive = isinstance(rule, mechanisms.InteractiveGNMax)
    refuse(
        "With an aggregator object",
        threshold=options.threshold,
        sigma1=options.sigma1,
        sigma2=options.sigma2,
        rounds=None if is_interactive else options.rounds,
    )
    teachers = options.teachers or getattr(rule, "num_teachers", usual_teachers)
    if options.teachers is None and teachers > rows:
        raise SettingsError(f"{rows} rows cannot serve {teachers} teachers; use fewer.")
    check_aggregator(rule, teachers, classes)
    silence = charges_of(rule, 1, 0)
    # Otherwise both caps in full would not be the worst case.
    if _tally(silence) - _tally(charges_of(rule, 1, 1)):
        raise SettingsError(
            "The aggregator charges something for silence alone. Charge it for every query."
        )
    checks = silence and silence != charges_of(rule, 1, 1)

    def with_answers(answers: int) -> Design:
        queries = options.max_queries or min(2 * answers if checks else answers, pool)
        answers = min(answers, queries)
        if not silence:  # Abstaining leaks too, so it is charged as an answer.
            queries = answers
        rounds = min(options.rounds or 2, queries) if is_interactive else 1
        return Design(teachers, rule, queries, answers, rounds)

    def is_too_dear(answers: int) -> bool:
        try:
            budget.plan(Events(tuple(with_answers(answers).charges)))
        except errors.BudgetExceededError:
            return True
        return False

    if options.max_answers or (options.max_queries and not checks):
        return with_answers(options.max_answers or pool)
    if budget.epsilon is None:
        raise SettingsError("This aggregator needs an epsilon, or max_answers.")
    plenty = _useful_answers(classes, options.max_queries or pool)[1]
    affordable = bisect.bisect_left(range(1, plenty + 1), True, key=is_too_dear)
    return with_answers(max(affordable, 1))


def _split_budget(
    total: float, loads: tuple[int, int], sigma1: float | None, sigma2: float | None
) -> tuple[float, float]:
    """Makes the sum of load / sigma^2 come to `total`; an open sigma gets what remains."""

    def remaining(step: int, other: float) -> float:
        if (spare := total - loads[1 - step] / other**2) <= 0:
            raise errors.BudgetExceededError(
                f"sigma{2 - step} = {other:g} spends the whole budget by itself. Raise it, "
                "or lower the caps."
            )
        return max(math.sqrt(loads[step] / spare) * _MARGIN, 0.2)

    if sigma1 is None:
        shared = max(math.sqrt(loads[0] / total / _CHECK_SHARE), 0.2)
        sigma1 = shared if sigma2 is None else remaining(0, sigma2)
    return sigma1, sigma2 or remaining(1, sigma1)
