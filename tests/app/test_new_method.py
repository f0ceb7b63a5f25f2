"""A method is one file and a line in the registry, and it cannot misstate its cost."""

import dataclasses
import gc
import types

import numpy as np
import pytest
from helpers import chacha_key, wedges

import labeldp_jax as ldp
from labeldp_jax import learners, mechanisms, randomness
from labeldp_jax.app.plans import registry
from labeldp_jax.app.plans.base import Method, Outcome, Plan
from labeldp_jax.app.run.labels import PaidRecords, RunLabels
from labeldp_jax.private_labels import Events

X, Y = wedges(1000)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Repeats:
    """Asks for each label `asks` times, having planned for `planned`, at `each` epsilon."""

    asks: int = 2
    planned: int = 2
    each: float = 1.0
    same_name: bool = False


def plan(own, budget, info, spec):
    mechanism = mechanisms.RandomizedResponse(
        epsilon=own.each, num_classes=info.num_classes
    )
    learner = spec.choose(info, prefer_head=True)
    names = tuple(f"ask-{0 if own.same_name else n}" for n in range(own.asks))

    def run(context, vault):
        releases = [vault.release(name, mechanism) for name in names]
        likelihood = np.asarray(sum(map(mechanism.log_likelihood, releases)))
        encoder, x = learner.encode(context)
        task = learners.Task(x, mechanisms.marginal_loss, likelihood, np.arange(len(x)))
        fitted = learner.fit(context, task)
        network = learners.Network(encoder, learner.model, fitted.variables)
        return Outcome(learners.Mixture((network,)), fitted.chosen)

    return Plan(budget.plan(Events.of(*[mechanism] * own.planned)), names, run)


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.setitem(registry.METHODS, "repeats", Method(plan, Repeats))
    usual = {"classes": 3, "method": "repeats", "encoder": "whiten", "noise_seed": 0}
    return lambda **options: ldp.fit(X, Y, **usual | options)


def test_it_trains_saves_and_resumes_and_pays_for_both_releases(
    fit, tmp_path, monkeypatch
):
    keys = map(chacha_key, range(2))  # The resume gets another key.
    monkeypatch.setattr(randomness.keys, "secret_key", lambda: next(keys))
    options = {"private_dir": tmp_path / "p", "noise_seed": None, "epsilon": 5}
    result = fit(out=tmp_path / "run", **options)
    assert result.guarantee.epsilon == 2
    assert np.mean(result.predict(X) == Y) > 0.75
    for again in (fit(**options), ldp.load(tmp_path / "run")):
        np.testing.assert_array_equal(again.predict_proba(X), result.predict_proba(X))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"planned": 1}, ldp.errors.BudgetExceededError, "bring epsilon to 2"),
        ({"asks": 3}, ldp.errors.BudgetExceededError, "bring epsilon to 3"),
        ({"epsilon": 1.5}, ldp.errors.BudgetExceededError, "past the budget"),
        ({"same_name": True}, RuntimeError, "drawn twice"),
    ],
)
def test_a_release_that_was_not_paid_for_is_refused(fit, options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)


def reachable(*roots):
    """Yields all that attributes, containers and closures lead to, but for globals."""
    seen, waiting = set(), [*roots]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, types.FunctionType):
            waiting += value.__closure__ or ()
        else:
            waiting += gc.get_referents(value)


def holds_labels(*roots):
    return any(
        isinstance(value, RunLabels | PaidRecords)
        or (
            isinstance(value, np.ndarray)
            and value.shape == Y.shape
            and np.array_equal(np.sort(value), np.sort(Y))
        )
        for value in reachable(*roots)
    )


@pytest.mark.parametrize(
    "method", ["alibi", "subset", "lp-mst", "cluster-prior", "pate", "none"]
)
def test_no_learner_is_handed_anything_that_leads_to_a_true_label(monkeypatch, method):
    found, fit = [], learners.HeadLearner.fit

    def watched(*arguments, **options):
        found.append(holds_labels(*arguments))
        return fit(*arguments, **options)

    monkeypatch.setattr(learners.HeadLearner, "fit", watched)
    epsilon = None if method == "none" else 2
    ldp.fit(X, Y, classes=3, method=method, epsilon=epsilon, encoder="whiten", epochs=1)
    assert set(found) == {method == "none"}
