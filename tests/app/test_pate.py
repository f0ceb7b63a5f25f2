import json
import shutil
import types

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, hold_releases, published
from scipy import special

import labeldp_jax as ldp
from labeldp_jax import labels, randomness, storage
from labeldp_jax.app.plans.base import DataInfo
from labeldp_jax.app.plans.pate import fixmatch, pseudo_labels
from labeldp_jax.app.settings import Settings
from labeldp_jax.mechanisms import Answers, ConfidentGNMax, LNMax

X, Y = blobs(1200)
POOL, TEST = blobs(200, seed=2)[0], blobs(100, seed=1)


def quadrants(rows, seed):
    """Each class fills two opposite quadrants, so no line and no two labels can learn it."""
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 2)).astype(np.float32)
    return x, (x.prod(1) > 0).astype(int)


def on_digits(**options):
    """One label a class scores about 60% here."""
    digits = ldp.data.read("digits")
    usual = {"x": digits.train.x, "y": digits.train.y, "test": digits.test}
    return fit(classes=10, noise_seed=0, **usual | options)


def fit(out=None, x=X, y=Y, **options):
    usual = {
        "classes": 3,
        "epsilon": 4.0,
        "delta": 1e-5,
        "method": "pate",
        "encoder": "whiten",
    }
    return ldp.fit(x, y, out=out, **usual | options)


def own(sigma, least=0):
    """A user's aggregator, whose noise is in no field. It is silent below `least` votes."""

    def aggregate(key, votes):
        noisy = votes + sigma * randomness.normal(key, votes.shape)
        passed = noisy.max(-1) >= least if least else jnp.ones(len(votes), bool)
        return Answers(jnp.where(passed, noisy.argmax(-1), -1), passed)

    def charges(queries, answers):
        return [(ldp.accounting.GaussianEvent(sigma, 2**0.5), answers)]

    return types.SimpleNamespace(aggregate=aggregate, charges=charges)


def private(out, name):
    return storage.read_arrays(out.with_suffix(".private") / f"{name}.safetensors")


def priced_by_dp_accounting(chosen):
    rule, accountant = chosen["aggregator"], dp_accounting.pld.PLDAccountant()
    sigma = rule.get("sigma") or rule["sigma2"]
    accountant.compose(
        dp_accounting.GaussianDpEvent(sigma / 2**0.5), chosen["max_answers"]
    )
    if "sigma1" in rule:
        reach = 2 if rule.get("on_margin") else 1
        accountant.compose(
            dp_accounting.GaussianDpEvent(rule["sigma1"] / reach), chosen["max_queries"]
        )
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"validation_fraction": 0.1},
        {"aggregator": "confident", "sigma2": 8.0, "max_answers": 12},
        {"aggregator": "margin"},
        {"aggregator": "interactive", "rounds": 3},
    ],
    ids=str,
)
def test_the_caps_spend_the_budget_and_a_resume_asks_nothing(
    tmp_path, monkeypatch, options
):
    result = fit(out := tmp_path / "a", test=TEST, **options)
    chosen = result.report["chosen"]
    assert result.guarantee == ldp.Guarantee("label", "replace-one", 4, 1e-5, True)
    assert priced_by_dp_accounting(chosen) == pytest.approx(4, rel=1e-3)
    assert 0 < chosen["answers"] <= chosen["max_answers"]

    analysis = json.loads((tmp_path / "a.private/analysis.json").read_text())
    assert "data_dependent_epsilon" in analysis["private"]
    assert analysis["expected_answered"] == chosen["answers"]
    assert analysis["worst_case_epsilon"] == pytest.approx(4)
    assert "data_dependent" not in (out / "report.json").read_text()
    assert (
        np.load(tmp_path / "a.private/votes.npy").sum(1) == chosen["teachers"]
    ).all()
    before = published(out)
    shutil.rmtree(out)
    monkeypatch.setattr(  # As if another version of NumPy shuffled otherwise.
        "labeldp_jax.learners.base.named_key",
        lambda key, _: randomness.named_key(key, ""),
    )
    fit(out, test=TEST, **options)
    assert published(out) == before


def test_without_a_delta_it_is_pure_and_learns():
    result = on_digits(delta=None, epsilon=200.0)
    chosen = result.report["chosen"]
    assert (result.guarantee.epsilon, result.guarantee.delta) == (200, 0)
    assert chosen["max_answers"] * 2 / chosen["aggregator"]["scale"] == pytest.approx(
        200
    )
    assert result.report["test_accuracy"] > 0.8


def test_one_changed_label_changes_one_teacher_and_held_out_labels_none(tmp_path):
    def teachers(name, y):
        fit(tmp_path / name, y=y, noise_seed=0, teachers=200, validation_fraction=0.1)
        return private(tmp_path / name, "teachers-0")["outputs"]

    before = teachers("a", Y)
    order, shards = (
        private(tmp_path / "a", name)["value"] for name in ("order", "shards")
    )
    assert len(set(shards)) == len(shards) == 200 * (1080 // 200)
    y = (Y + 1) % 3
    y[order[shards[1:]]] = Y[order[shards[1:]]]
    assert np.flatnonzero((teachers("b", y) != before).any(1)).tolist() in ([], [0])
    y[order[shards[:5]]] = (Y[order[shards[:5]]] + 1) % 3
    assert np.flatnonzero((teachers("c", y) != before).any(1)).tolist() == [0]


def test_with_the_answers_fixed_no_published_byte_depends_on_the_records(
    tmp_path, monkeypatch
):
    hold_releases(monkeypatch)
    cached = []
    monkeypatch.setattr(
        "labeldp_jax.features.encoder._cached",
        lambda cache, kind, x, name, compute: cached.append(len(x)) or compute(),
    )
    for name, x, y in [("a", X, Y), ("b", np.arange(X.size).reshape(X.shape), 0 * Y)]:
        result = fit(tmp_path / name, x, y, public=POOL)
    assert (result.guarantee.protects, result.guarantee.neighbours) == (
        "record",
        "replace-one",
    )
    assert published(tmp_path / "a") == published(tmp_path / "b")
    assert set(cached) == {len(POOL)}


def test_shards_are_secret(tmp_path):
    for name in "ab":
        fit(tmp_path / name, public=X[:200], allow=["public-overlap"])
    assert (
        np.mean(
            private(tmp_path / "a", "shards")["value"]
            != private(tmp_path / "b", "shards")["value"]
        )
        > 0.9
    )


def test_votes_from_elsewhere_and_noise_by_hand():
    truth = ldp.data.read("digits").train.y
    votes = 55 * np.eye(10, dtype=int)[truth] + 5
    result = on_digits(y=None, votes=votes, epsilon=None, sigma2=10.0, max_answers=200)
    assert result.report["chosen"]["teachers"] == 105
    assert result.guarantee.epsilon == pytest.approx(
        priced_by_dp_accounting(result.report["chosen"]), rel=1e-3
    )
    assert result.report["test_accuracy"] > 0.8


def planned(**options):
    settings = Settings.of({"method": "pate", "delta": 1e-5, **options})
    return settings.plan(
        DataInfo(1200, labels.ClassSpace(np.arange(3)), (5,), "float32")
    )


def gaussian_epsilon(sigma, answers):
    return priced_by_dp_accounting(
        {"aggregator": {"sigma": sigma}, "max_answers": answers}
    )


def test_ones_own_aggregator_answers_as_often_as_the_budget_allows(tmp_path):
    result = fit(out := tmp_path / "a", aggregator=own(12), noise_seed=0)
    answers = result.report["chosen"]["answers"]
    assert gaussian_epsilon(12, answers) <= 4 < gaussian_epsilon(12, answers + 1)
    assert result.guarantee.epsilon == pytest.approx(
        gaussian_epsilon(12, answers), 1e-3
    )
    shutil.rmtree(out)
    with pytest.raises(ldp.errors.StorageError, match="other noise"):
        fit(out, aggregator=own(12.001), noise_seed=0)


def test_silence_that_an_aggregator_does_not_price_is_paid_as_an_answer():
    rule = own(12, least=60)
    result = fit(aggregator=rule, max_queries=500, max_answers=30, noise_seed=0)
    chosen = result.report["chosen"]
    assert chosen["answers"] < chosen["max_queries"] == 30


def test_a_built_in_aggregator_as_an_object_is_priced_for_both_steps():
    rule = ConfidentGNMax(threshold=30, sigma1=20, sigma2=10)
    plan = planned(aggregator=rule, max_answers=40)
    caps = {"max_queries": 80, "max_answers": 40}
    expected = priced_by_dp_accounting({"aggregator": vars(rule), **caps})
    assert plan.planned.guarantee.epsilon == pytest.approx(expected, rel=1e-3)


def test_ones_own_aggregator_is_compared_priced_and_audited():
    entry = {"method": "pate", "aggregator": own(12), "delta": 1e-5}
    (run,) = ldp.compare(
        X,
        Y,
        classes=3,
        test=TEST,
        methods={"own": entry},
        epsilons=[4],
        draws=1,
        encoder="whiten",
        noise_seed=0,
    ).runs
    assert 3.9 < run["guarantee"]["epsilon"] <= 4
    analysis = ldp.account([[9, 1]] * 50, own(12), delta=1e-5)
    assert analysis.data_dependent_epsilon == pytest.approx(
        gaussian_epsilon(12, 50), 1e-3
    )

    def is_caught(rule):
        return ldp.audit.mechanism(rule, delta=1e-5, key=jax.random.key(0)).violated

    liar = types.SimpleNamespace(aggregate=own(0.5).aggregate, charges=own(12).charges)
    assert is_caught(liar) and not is_caught(own(12))


@pytest.mark.slow
def test_networks_as_teachers_and_student():
    tiny = ldp.models.MLP(2, widths=(32,))
    options = {
        "teacher_model": tiny,
        "model": tiny,
        "teacher_epochs": 300,
        "epochs": 300,
    }
    result = fit(
        None,
        *quadrants(1200, 0),
        classes=2,
        learning_rate=0.02,
        epsilon=50.0,
        encoder=None,
        teachers=21,
        test=quadrants(300, 1),
        noise_seed=0,
        max_answers=64,
        **options,
    )
    assert result.report["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"encoder": "whiten"},
        {
            "model": "linear",
            "teacher_model": "cnn",
            "encoder": "standardize",
            "teachers": 4,
        },
    ],
    ids=["heads", "networks"],
)
@pytest.mark.slow
def test_pate_fm_learns_and_reloads(tmp_path, options):
    digits = ldp.data.read("digits")
    x, test = 15 * digits.train.x, (15 * digits.test.x, digits.test.y)
    sizes = {
        "teacher_steps": 60,
        "steps": 100,
        "batch_size": 16,
        "unlabelled_ratio": 1,
        "flip": False,
        "crop": 0,
    }
    result = fit(
        tmp_path / "a",
        x,
        digits.train.y,
        classes=10,
        method="pate-fm",
        epsilon=3000.0,
        test=test,
        noise_seed=0,
        **sizes | options,
    )
    assert result.report["test_accuracy"] > 0.4
    np.testing.assert_array_equal(
        ldp.load(tmp_path / "a").predict(x), result.predict(x)
    )


def test_a_class_that_a_model_neglects_gets_its_share_of_pseudo_labels():
    logits = np.column_stack([100 + np.arange(200.0), np.zeros(200)]) / 10
    answers = np.repeat([0, 1], [120, 20])  # With 30 more of each, 3 to 1.
    rows, labels = pseudo_labels.surest(logits, answers, 0.5).T
    assert {*rows[labels == 0]} == {*range(125, 200)}
    assert {*rows[labels == 1]} == {*range(25)}


@pytest.mark.slow
def test_fast_cnn_learns_from_the_heads_pseudo_labels_and_resumes(tmp_path, request):
    def striped(y, seed):
        """Each class has its own bright row, which a flip leaves in place."""
        x = np.random.default_rng(seed).integers(100, size=(len(y), 8, 8))
        x[np.arange(len(y)), 3 * y] += 150
        return x.astype(np.uint8)

    def run():
        return fit(
            tmp_path / "a",
            striped(Y[:300], 0),
            None,
            votes=100 * np.eye(3, dtype=int)[Y[:300]],
            method="pate-fm",
            model=ldp.models.FastCNN(3, widths=(16,)),
            encoder=None,
            max_answers=30,
            steps=40,
            epochs=6,
            batch_size=32,
            crop=0,
            test=(striped(TEST[1], 1), TEST[1]),
            noise_seed=0,
            callback=recorded.append,
        )

    recorded = []
    report = run().report
    assert report["test_accuracy"] > 0.8
    assert recorded == report["history"]
    assert [entry["epoch"] for entry in recorded] == [*range(1, 13)]
    before = published(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    request.getfixturevalue("no_new_noise")
    run()
    assert published(tmp_path / "a") == before


def test_the_papers_cifar10_preset_has_a_worst_case_near_its_published_figure():
    settings = Settings.of({"method": "pate-fm", "delta": 1e-5, "preset": "cifar10"})
    plan = settings.plan(
        DataInfo(50_000, labels.ClassSpace(np.arange(10)), (32, 32, 3), "uint8")
    )
    rule = {"sigma1": 800, "sigma2": 500}
    expected = priced_by_dp_accounting(
        {"aggregator": rule, "max_queries": 500, "max_answers": 250}
    )
    assert (
        plan.planned.guarantee.epsilon == pytest.approx(expected, rel=2e-3)
        and 0.15 < expected < 0.18
    )


IMAGES = np.random.default_rng(0).integers(256, size=(900, 8, 8), dtype=np.uint8)


def with_cifar10_preset(out, monkeypatch, **options):
    """Returns the result for 800 unanimous teachers, with a student that does not train."""
    monkeypatch.setattr(
        "labeldp_jax.training.run_steps", lambda _, state, *__, **___: (state, {})
    )
    votes = 800 * np.eye(3, dtype=int)[Y[: len(IMAGES)]]
    usual = {"method": "pate-fm", "preset": "cifar10", "votes": votes, "noise_seed": 0}
    models = {"model": "linear", "encoder": "bytes"}
    return fit(out, IMAGES, None, **usual | models | options)


@pytest.mark.parametrize("epsilon", [0.1, 0.18])
def test_an_epsilon_bounds_a_presets_queries_and_keeps_its_noise(monkeypatch, epsilon):
    result = with_cifar10_preset(None, monkeypatch, epsilon=epsilon)
    chosen = result.report["chosen"]
    rule, answers = chosen["aggregator"], chosen["max_answers"]
    assert (rule["threshold"], rule["sigma1"], rule["sigma2"]) == (400, 800, 500)
    assert chosen["max_queries"] == 2 * answers

    def delta_at_epsilon(answers):
        mu = np.sqrt(2 * answers / 800**2 + 2 * answers / 500**2)
        above, below = special.ndtr([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return above - np.exp(epsilon) * below

    assert delta_at_epsilon(answers) <= 1e-5 < delta_at_epsilon(answers + 1)
    assert result.guarantee.epsilon <= epsilon


def test_fewer_teachers_than_a_presets_get_the_noise_that_the_epsilon_affords(
    monkeypatch,
):
    votes = 50 * np.eye(3, dtype=int)[Y[: len(IMAGES)]]
    result = with_cifar10_preset(None, monkeypatch, epsilon=2.0, votes=votes)
    assert result.report["chosen"]["aggregator"]["sigma2"] < 100
    assert result.guarantee.epsilon == pytest.approx(2, rel=1e-3)


def test_caps_that_pass_the_epsilon_at_a_presets_noise_are_refused(monkeypatch):
    with pytest.raises(ldp.errors.BudgetExceededError, match=r"epsilon to 0\.1696"):
        with_cifar10_preset(None, monkeypatch, epsilon=0.1, max_answers=250)


def test_a_run_that_began_without_its_presets_noise_resumes_on_its_own(
    tmp_path, monkeypatch, request
):
    with monkeypatch.context() as earlier:
        earlier.setattr(fixmatch, "_begun_otherwise", lambda *_: {*fixmatch._RULE})
        before = with_cifar10_preset(tmp_path / "a", monkeypatch, epsilon=2.0)
    assert before.report["chosen"]["aggregator"]["sigma2"] < 100
    shutil.rmtree(tmp_path / "a")
    request.getfixturevalue("no_new_noise")
    after = with_cifar10_preset(tmp_path / "a", monkeypatch, epsilon=2.0)
    assert after.report["chosen"] == before.report["chosen"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sigma2": 1.0, "max_answers": 100}, "past the budget"),
        (
            {"aggregator": "lnmax", "sigma2": 100.0, "max_answers": 300},
            "past the budget",
        ),
        ({"aggregator": "confident", "sigma1": 0.5}, "whole budget"),
        ({"aggregator": "gnmax", "delta": None}, "needs a delta"),
        ({"aggregator": "gnmax", "threshold": 3}, "no threshold"),
        ({"aggregator": "best"}, "Unknown aggregator"),
        ({"epsilon": None}, "needs an epsilon"),
        ({"aggregator": object()}, "Cannot price"),
        ({"aggregator": own(20), "max_answers": 200}, "past the budget"),
        ({"aggregator": own(0.2)}, "past the budget"),
        ({"aggregator": own(20), "epsilon": None}, "needs an epsilon"),
        ({"aggregator": own(20), "delta": None}, "needs a delta"),
        ({"aggregator": own(20), "sigma2": 3.0}, "takes no sigma2"),
        ({"aggregator": LNMax(scale=9, num_teachers=5), "teachers": 9}, "for 5"),
        ({"threshold": 5000}, "hardly ever"),
        ({"teachers": 5000}, "use fewer"),
        ({"max_queries": 5000}, "lower the caps"),
        ({"public": POOL, "validation_fraction": 0.1}, "Holding out"),
        ({"method": "alibi", "public": POOL}, "takes no public"),
        ({"method": "auto", "teachers": 5}, "it is for pate"),
        ({"method": "pate-fm"}, "uint8"),
        ({"votes": np.ones((1200, 3))}, "place of the labels"),
    ],
)
def test_bad_settings_touch_nothing(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(tmp_path / "a", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("pool", [X[:200], X[:200].copy()], ids=["a view", "a copy"])
def test_a_pool_of_private_rows_is_refused(tmp_path, pool):
    with pytest.raises(ldp.errors.DataError, match="both private and public"):
        fit(tmp_path / "a", public=pool)
    assert not [*tmp_path.iterdir()]


def test_an_aggregator_gets_no_discount_for_a_batch():
    class FirstFive:
        """Breaks the protocol: it answers, and charges for, five rows of any call."""

        def aggregate(self, key, votes):
            answers = LNMax(scale=2, num_teachers=20).aggregate(key, votes)
            return answers.capped(5)

        def charges(self, queries, answers):
            return [(ldp.accounting.DpEvent(1.0), min(queries, 5))]

    options = {"teachers": 20, "max_queries": 40, "max_answers": 40}
    with pytest.raises(ldp.errors.BudgetExceededError, match="bring epsilon to 40"):
        fit(aggregator=FirstFive(), epsilon=5.0, delta=None, **options)
