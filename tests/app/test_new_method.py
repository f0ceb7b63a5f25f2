"""A method of one's own is a function that `fit` takes, and it cannot misstate its cost."""

import functools
import gc
import types

import numpy as np
import pytest
from helpers import chacha_key, wedges

import labeldp_jax as ldp
from labeldp_jax import errors, mechanisms, randomness
from labeldp_jax.app.run.labels import PaidRecords
from labeldp_jax.learners.linear_head import LinearLearner

X, Y = wedges(600)


def in_halves(key, labels, x, learner, *, epsilon, num_classes, overlap=0, name="half"):
    """Randomizes each half of the rows apart."""
    rr = mechanisms.RandomizedResponse(epsilon=epsilon, num_classes=num_classes)
    middle = len(labels) // 2
    first = labels.release(name, rr, np.arange(middle + overlap))[:middle]
    second = labels.release(name, rr, np.arange(middle, len(labels)))
    return learner.fit(key, x, ldp.learners.targets_of(rr, np.append(first, second)))


def fit(method=in_halves, **options):
    usual = {"classes": 3, "epsilon": 2, "encoder": "whiten", "noise_seed": 0}
    return ldp.fit(X, Y, method=method, **usual | options)


def test_it_trains_saves_and_resumes_and_disjoint_rows_pay_once(tmp_path, monkeypatch):
    keys = map(chacha_key, range(2))  # The resume gets another key.
    monkeypatch.setattr(randomness.keys, "secret_key", lambda: next(keys))
    options = {"private_dir": tmp_path / "p", "noise_seed": None}
    result = fit(out=tmp_path / "run", **options)
    assert result.guarantee == ldp.Guarantee("label", "replace-one", 2, 0, True)
    assert np.mean(result.predict(X) == Y) > 0.85
    for again in (fit(**options), ldp.load(tmp_path / "run")):
        np.testing.assert_array_equal(again.predict_proba(X), result.predict_proba(X))


def test_a_row_in_both_releases_is_refused():
    with pytest.raises(errors.BudgetExceededError, match="bring epsilon to 4"):
        fit(functools.partial(in_halves, overlap=1))


def test_a_changed_function_draws_no_second_set_in_the_same_folder(tmp_path, request):
    fit(private_dir=tmp_path)
    request.getfixturevalue("no_new_noise")
    with pytest.raises(errors.StorageError, match="other noise"):
        fit(functools.partial(in_halves, name="other"), private_dir=tmp_path)


def test_its_noise_is_secret_by_default():
    first, second = (fit(noise_seed=None).predict_proba(X) for _ in range(2))
    assert not np.array_equal(first, second)


def test_a_person_pays_for_all_their_rows():
    seen = []

    def watched(*arguments, epsilon, num_classes):
        seen.append(epsilon)
        return in_halves(*arguments, epsilon=2 * epsilon, num_classes=num_classes)

    with pytest.raises(errors.BudgetExceededError, match="bring epsilon to 4"):
        fit(watched, group=np.arange(len(X)) // 2, max_rows_per_group=2)
    assert seen == [1]


def test_a_mixture_of_noises_that_was_not_fixed_beforehand_is_refused():
    def mixing(key, labels, x, learner, *, epsilon, delta, num_classes):
        labels.release("a", mechanisms.Gaussian(stddev=50, num_classes=num_classes))
        return in_halves(key, labels, x, learner, epsilon=0.1, num_classes=num_classes)

    with pytest.raises(errors.SettingsError, match="but not both"):
        fit(mixing, delta=1e-5)


def test_a_wrong_signature_is_refused_before_a_folder_is_made(tmp_path):
    with pytest.raises(
        errors.SettingsError, match=r"must take \(key, labels, x, learner"
    ):
        fit(lambda x, y: None, out=tmp_path / "run")
    assert not [*tmp_path.iterdir()]


def test_compare_and_the_audits_take_it_as_fit_does():
    methods = [in_halves, ldp.methods.cluster_counts]
    shared = {"classes": 3, "encoder": "whiten", "noise_seed": 0}
    scores = ldp.compare(
        X, Y, test=wedges(seed=1), methods=methods, epsilons=[2], draws=1, **shared
    ).scores()
    assert scores.keys() == {"in_halves", "cluster_counts"}
    assert min(by_epsilon[2][0] for by_epsilon in scores.values()) > 0.85
    audit = ldp.audit.canaries(X, Y, method=in_halves, epsilon=2, **shared)
    assert audit.claimed_epsilon == 2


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
        isinstance(value, ldp.PrivateLabels | PaidRecords)
        or (
            isinstance(value, np.ndarray)
            and value.shape == Y.shape
            and np.array_equal(np.sort(value), np.sort(Y))
        )
        for value in reachable(*roots)
    )


@pytest.mark.parametrize(
    "method",
    ["alibi", "subset", "lp-mst", "cluster-prior", "cluster-counts", "pate", "none"],
)
def test_no_learner_is_handed_anything_that_leads_to_a_true_label(monkeypatch, method):
    found, fit = [], LinearLearner.fit

    def watched(*arguments, **options):
        found.append(holds_labels(*arguments))
        return fit(*arguments, **options)

    monkeypatch.setattr(LinearLearner, "fit", watched)
    epsilon = None if method == "none" else 2
    ldp.fit(X, Y, classes=3, method=method, epsilon=epsilon, encoder="whiten", epochs=1)
    assert set(found) == {method == "none"}
