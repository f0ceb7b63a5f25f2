"""Expected values are tensorflow/privacy's; the file names its source."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import dp_accounting
import jax
import numpy as np
import pytest
from helpers import chacha_key
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax.accounting import renyi, smooth, vote_costs

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/pate.json").read_text())
ORDERS = np.array(REFERENCE["orders"])


def close(found, expected):
    np.testing.assert_allclose(np.squeeze(found), expected, rtol=1e-6, atol=1e-14)


def test_gnmax():
    for case in REFERENCE["gnmax"]:
        for entry in case["by_sigma"]:
            log_q = vote_costs.gnmax_log_q([case["votes"]], entry["sigma"])
            close(log_q, entry["log_q"])
            close(
                vote_costs.gaussian_rdp(log_q, entry["sigma"], ORDERS),
                entry["rdp_data_dependent"],
            )
    for case in REFERENCE["gnmax_rdp_from_log_q"]:
        close(
            vote_costs.gaussian_rdp([case["log_q"]], case["sigma"], ORDERS),
            case["rdp_data_dependent"],
        )


def test_threshold():
    for case in REFERENCE["threshold"]:
        log_q = vote_costs.threshold_log_q(
            [case["max_count"]], case["threshold"], case["sigma1"]
        )
        close(
            vote_costs.gaussian_rdp(log_q, 2**0.5 * case["sigma1"], ORDERS),
            case["rdp_data_dependent"],
        )


def test_lnmax_and_the_moments_accountant():
    for case in REFERENCE["lnmax"]:
        scale, moments = case["laplace_scale"], np.arange(1.0, 9.0)
        log_q = vote_costs.lnmax_log_q([case["votes"]], scale)
        close(log_q, case["log_q"])
        close(vote_costs.pure_rdp(log_q, 2 / scale, ORDERS), case["rdp_data_dependent"])
        close(
            moments * vote_costs.pure_rdp(log_q, 2 / scale, moments + 1),
            case["log_moments_l1_to_l8"],
        )
    run = REFERENCE["lnmax_run"]
    rule = ldp.mechanisms.LNMax(
        scale=run["laplace_scale"], num_teachers=sum(run["votes"][0])
    )
    summary = ldp.account(run["votes"], rule, delta=run["delta"]).summary()
    close(summary["moments_epsilon"], run["epsilon_data_dependent"])
    assert summary["worst_case_epsilon"] <= run["epsilon_data_independent"]


def test_gnmax_smooth_sensitivity():
    for case in REFERENCE["gnmax_smooth_sensitivity"]:
        votes, sigma, order = np.array([case["votes"]]), case["sigma"], case["order"]
        curve = smooth.GNMaxCurve(sigma, votes.shape[1], order)
        close([curve.log_q0, curve.log_q1], [case["log_q0"], case["log_q1"]])
        found = smooth.gnmax_sensitivity(votes, np.ones(1), sigma, order)
        close(found[case["distances"]], case["local_sensitivity_at_distances"])
        close(found.sum(), case["local_sensitivity_sum"])
        close(
            smooth.smooth_sensitivity(found, case["beta"]), case["smooth_sensitivity"]
        )


def test_threshold_smooth_sensitivity():
    for case in REFERENCE["threshold_smooth_sensitivity"]:
        counts = np.arange(case["num_teachers"] + 1)
        log_q = vote_costs.threshold_log_q(counts, case["threshold"], case["sigma1"])
        costs = vote_costs.gaussian_rdp(
            log_q, 2**0.5 * case["sigma1"], np.array([case["order"]])
        )
        found = smooth.table_sensitivity(costs[:, 0], [case["max_count"]], 1)
        close(found[case["distances"]], case["local_sensitivity_running_max"])


def test_conditions_and_the_cost_of_a_release():
    for case in REFERENCE["monotonicity_conditions"]:
        curve = smooth.GNMaxCurve(case["sigma"], case["num_classes"], case["order"])
        assert curve.conditions() == (case["c5"], case["c6"]), case
    for case in REFERENCE["gnss_release_cost"]:
        close(
            smooth.release_cost(case["beta"], case["sigma_ss"], case["order"]),
            case["rdp"],
        )


def analyse(run, **options):
    student = run.get("student_probabilities")
    kind = ldp.mechanisms.InteractiveGNMax if student else ldp.mechanisms.ConfidentGNMax
    rule = kind(**{name: run[name] for name in ("threshold", "sigma1", "sigma2")})
    return ldp.account(
        run["votes"], rule, delta=run["delta"], student=student, **options
    )


@pytest.mark.parametrize(
    "run", REFERENCE["runs"], ids=lambda run: str(run["num_teachers"])
)
def test_whole_runs(run):
    expected, given = analyse(run), analyse(run, answered=run["answered"])
    close(expected.expected_answered, run["expected_answered"])
    release = run["release"]
    for found, name in [(expected, "expected"), (given, "given_answered")]:
        close(
            found.data_dependent_epsilon,
            run["on_long_orders"][f"data_dependent_{name}"]["epsilon_improved"],
        )
        close(
            found.smooth_sensitivity(order=release["order"], beta=release["beta"]),
            [release[name]["rdp"], release[name]["smooth_sensitivity_running_max"]],
        )
    worst = run["on_long_orders"]["data_independent_given_answered"]
    answers, orders = sum(run["answered"]), renyi.ORDERS
    rdp = orders * (
        len(run["votes"]) / 2 / run["sigma1"] ** 2 + answers / run["sigma2"] ** 2
    )
    close(renyi.renyi_epsilon(rdp, orders, run["delta"]), worst["epsilon_improved"])
    exact = analyse(run, max_answers=answers).worst_case_epsilon
    assert 0.88 * worst["epsilon_improved"] < exact < worst["epsilon_improved"]


def test_a_released_epsilon_has_the_stated_law(monkeypatch):
    monkeypatch.setattr(smooth.GNMaxCurve, "check", lambda _: None)  # For speed.
    run = REFERENCE["runs"][1]
    terms = {name: run["release"][name] for name in ("order", "beta", "sigma_ss")}
    law, analysis = (
        run["release"]["given_answered"],
        analyse(run, answered=run["answered"]),
    )
    released = [analysis.release(key, **terms) for key in map(chacha_key, range(150))]
    assert all(
        one.secret_noise and one.worst_case_epsilon > analysis.worst_case_epsilon
        for one in released
    )
    z = (
        np.array([one.epsilon for one in released]) - law["released_epsilon_mean"]
    ) / law["released_epsilon_std_running_max"]
    assert stats.kstest(z, "norm").pvalue > 0.01 > stats.kstest(2 * z, "norm").pvalue
    assert not analysis.release(jax.random.key(0), **terms).secret_noise


def test_a_release_is_refused_where_its_proof_fails():
    votes = 250 * np.eye(10, dtype=int)
    analysis = ldp.account(votes, ldp.mechanisms.GNMax(sigma=20), delta=1e-5)
    with pytest.raises(ldp.errors.SettingsError, match="C6 fails"):
        analysis.release(chacha_key(0), order=25)
    with pytest.raises(ldp.errors.SettingsError, match="1 / \\(2 beta\\)"):
        analysis.release(chacha_key(0), order=25, beta=0.02)
    with pytest.raises(ldp.errors.SettingsError, match="jumps"):
        ldp.account([[0, 7, 11]], ldp.mechanisms.GNMax(sigma=1), delta=1e-5).release(
            chacha_key(0), order=1.5
        )
    with pytest.raises(ldp.errors.SettingsError, match="which queries were answered"):
        analyse(REFERENCE["runs"][0]).release(chacha_key(0), order=14)


@pytest.mark.parametrize("on_margin", [False, True])
def test_smooth_sensitivity_bounds_every_neighbour_and_is_smooth(on_margin):
    rule = ldp.mechanisms.ConfidentGNMax(
        threshold=22, sigma1=4, sigma2=6, on_margin=on_margin
    )
    found = {
        first: ldp.account(
            [[first, 50 - first]], rule, delta=1e-5, answered=[1]
        ).smooth_sensitivity(order=3, beta=0.1)
        for first in range(24, 51)
    }
    tightest = 0
    for (rdp, bound), (other, other_bound) in itertools.pairwise(found.values()):
        tightest = max(tightest, abs(rdp - other) / min(bound, other_bound))
        assert abs(np.log(bound / other_bound)) <= 0.1 + 1e-9
    assert 0.5 < tightest <= 1 + 1e-9


def test_100_answers_at_epsilon_1_need_sigma_52_76():
    def epsilon(sigma):
        return ldp.account(
            [[1, 1]] * 100, ldp.mechanisms.GNMax(sigma=sigma), delta=1e-5
        ).worst_case_epsilon

    assert epsilon(52.76) <= 1 < epsilon(52.75)


@pytest.mark.parametrize(
    ("votes", "cause"),
    [
        ([[3, 0], [1, 1]], "row 1 to 2"),
        ([[1.5, 1.5]], "whole"),
        ([[4, -1]], "below 0"),
        ([3, 0], "shape"),
        ([[np.nan, 1]], "whole"),
    ],
)
def test_bad_votes(votes, cause):
    with pytest.raises(ldp.errors.DataError, match=cause):
        ldp.account(votes, ldp.mechanisms.GNMax(sigma=1), delta=1e-5)


HOT = {"threshold": 200, "num_teachers": 250}
AGREED = [[200, 50]] * 100


class Leaky(ldp.mechanisms.GNMax):
    """Publishes its noisy counts too, which cost the worst case whatever the votes."""

    def aggregate(self, key, votes):
        return votes + self.sigma * jax.random.normal(key, votes.shape)


@pytest.mark.parametrize(
    "rule",
    [
        ldp.mechanisms.Homogeneous(**HOT, sigma=5.0),
        ldp.mechanisms.Heterogeneous(**HOT, sigma=5.0),
        Leaky(sigma=5.0),
        SimpleNamespace(sigma=1e6, charges=ldp.mechanisms.GNMax(sigma=5.0).charges),
    ],
    ids=["homogeneous", "heterogeneous", "subclass", "own"],
)
def test_an_aggregator_without_an_analysis_is_priced_by_its_charges(rule):
    analysis = ldp.account(AGREED, rule, delta=1e-5)
    expected = [
        dp_accounting.get_epsilon_gaussian(5 / (2 * n) ** 0.5, 1e-5)
        for n in range(1, 101)
    ]
    close(analysis.epsilons, expected)
    summary = analysis.summary()
    assert summary["data_dependent_epsilon"] == summary["worst_case_epsilon"] > 7.7
    (line,) = analysis.plot().axes[0].lines
    close(line.get_ydata()[-1], expected[-1])
    with pytest.raises(ValueError, match="no data-dependent analysis"):
        analysis.release(chacha_key(0), order=14)
    with pytest.raises(ValueError, match="no data-dependent analysis"):
        analysis.smooth_sensitivity(order=14, beta=0.02)


@pytest.mark.parametrize("noise", [{"sigma": 5.0}, {"epsilon": 0.5}])
def test_failed_attempts_and_a_cap_on_answers_save_hot_pate_nothing(noise):
    rule = ldp.mechanisms.Homogeneous(**HOT, **noise)
    every = ldp.account(AGREED[:6], rule, delta=1e-5)
    capped = ldp.account(
        AGREED[:6], rule, delta=1e-5, answered=[0, 1, 0, 0, 0, 0], max_answers=1
    )
    assert capped.expected_answered == 1 and (np.diff(capped.epsilons) > 0).all()
    assert capped.data_dependent_epsilon == every.worst_case_epsilon


def test_a_subclass_that_overrides_nothing_keeps_the_analysis():
    class Named(ldp.mechanisms.GNMax):
        name = "mine"

    analysis = ldp.account(AGREED, Named(sigma=5.0), delta=1e-5)
    assert analysis.data_dependent_epsilon == pytest.approx(0.192, abs=1e-3)


@pytest.mark.parametrize(
    "rule",
    [
        SimpleNamespace(sigma=5.0),
        SimpleNamespace(charges=lambda *_: [(SimpleNamespace(mu=0.1), 1)]),
        ldp.mechanisms.GNMax,
    ],
)
def test_what_states_no_price_is_refused(rule):
    with pytest.raises(ValueError, match="Cannot price"):
        ldp.account(AGREED, rule, delta=1e-5)


def test_votes_are_read_from_a_file_and_their_plot_is_private(tmp_path):
    votes, rule = np.array([[40, 10]] * 5), ldp.mechanisms.GNMax(sigma=10)
    np.save(tmp_path / "votes.npy", votes)
    analysis = ldp.account(tmp_path / "votes.npy", rule, delta=1e-5)
    assert isinstance(analysis, ldp.methods.VoteAnalysis)
    assert analysis.summary() == ldp.account(votes, rule, delta=1e-5).summary()
    analysis.save_plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_mode & 0o077 == 0
