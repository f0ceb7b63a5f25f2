"""The measures against scikit-learn's, and their intervals against their stated coverage."""

import functools

import numpy as np
import pytest
from helpers import chacha_key
from scipy import special, stats
from sklearn import metrics as sk

from labeldp_jax import mechanisms, metrics
from labeldp_jax.mechanisms.bounded_sums import UNIT, exact_sums
from labeldp_jax.metrics import intervals


def binary(rows, seed=0):
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.normal(size=rows) - 1
    labels = np.int32(rng.random(rows) < special.expit(logits))
    return special.expit(1.3 * logits), labels


def several(rows, seed=0):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(rows, 4)) + [1, 0, 0, 0]
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return special.softmax(1.3 * logits, axis=1), labels


def numbers(rows, seed=0):
    rng = np.random.default_rng(seed)
    predictions = rng.uniform(2, 7, rows)
    return predictions, (predictions + 0.3 + rng.laplace(size=rows)).clip(0, 10)


def true_figures(scores, y):
    if y.dtype.kind == "f":
        rmse = sk.root_mean_squared_error(y, scores)
        return {"rmse": rmse, "r2": sk.r2_score(y, scores)}
    if scores.ndim == 2:
        accuracy = sk.accuracy_score(y, scores.argmax(1))
        return {"accuracy": accuracy, "log_loss": sk.log_loss(y, scores)}
    return {
        "auc": sk.roc_auc_score(y, scores),
        "accuracy": sk.accuracy_score(y, scores > 0.5),
        "log_loss": sk.log_loss(y, scores),
        "rate": y.mean(),
    }


@functools.cache
def population_figures(make):
    return true_figures(*make(400_000, 999))


def metric(scores, y):
    if y.dtype.kind == "f":
        return metrics.Numbers(scores, 0, 10)
    if scores.ndim == 2:
        return metrics.for_classes(scores)
    return metrics.TwoClasses(scores)


def summed(y, seed, epsilon=1.0):
    noise = mechanisms.BoundedSums(epsilon=epsilon)
    key = chacha_key(seed)
    return metrics.Summed(noise, lambda summands: noise.release(key, summands(y)))


def randomized(y, seed):
    rr = mechanisms.RandomizedResponse(epsilon=1, num_classes=int(y.max()) + 1)
    release = mechanisms.randomize_rows(rr, chacha_key(seed), y)
    return metrics.Randomized(np.asarray(rr.unbiased_one_hot(release), float))


@pytest.mark.parametrize("digits", [1, 8])
@pytest.mark.parametrize("make", [binary, several, numbers])
def test_without_noise_the_measures_are_scikit_learns(make, digits):
    scores, y = make(3000)
    if scores.ndim == 1:  # One digit makes many ties.
        scores = scores.round(digits).clip(0.01, 0.99 if make is binary else None)
    for source in (metrics.Exact(y), summed(y, 0, 1e8)):
        (found,) = metrics.judge(source, [metric(scores, y)])
        for name, figure in true_figures(scores, y).items():
            assert found[name]["value"] == pytest.approx(figure, abs=2e-5), name


def test_calibration_lift_and_the_constant_are_those_of_the_rows():
    scores, y = binary(2000)
    (found,) = metrics.judge(metrics.Exact(y), [metric(scores, y)])
    ends = [1000, 1500, 1800]
    parts = np.split(np.argsort(scores), ends)
    for own, rows in zip(found["calibration"], parts, strict=True):
        wanted = len(rows), scores[rows].mean(), y[rows].mean()
        assert (own["rows"], own["predicted"], own["value"]) == pytest.approx(wanted)
    top = found["lift"][0]
    assert (top["top"], top["value"]) == pytest.approx(
        (0.1, y[parts[-1]].mean() / y.mean())
    )
    constant = true_figures(np.full(2000, y.mean()), y)
    assert found["constant"] == pytest.approx(
        {n: constant[n] for n in found["constant"]}
    )


def test_a_share_without_noise_has_wilsons_interval():
    wilson = stats.binomtest(3, 40).proportion_ci(method="wilson")
    assert intervals.share_of_rows(3, 40, 0) == pytest.approx(
        (0.075, *wilson), abs=1e-4
    )


@pytest.mark.parametrize(
    ("make", "source"),
    [
        *((make, summed) for make in (binary, several, numbers)),
        *((make, randomized) for make in (binary, several)),
    ],
)
def test_intervals_cover_and_half_as_wide_ones_would_not(make, source):
    truth = population_figures(make)
    reaches = {name: [] for name in truth}
    for seed in range(150):
        scores, y = make(1500, seed)
        (found,) = metrics.judge(source(y, seed), [metric(scores, y)])
        for name, figure in truth.items():
            value, low, high = found[name].values()
            reaches[name].append(
                (figure - value) / ((high if figure > value else low) - value)
            )
    for name, reach in reaches.items():
        assert np.mean(np.less(reach, 1)) >= 0.9, name
        assert np.mean(np.less(reach, 0.5)) < 0.85, name


def rare(rows, seed):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=rows) - 5
    return special.expit(0.9 * logits), np.int32(
        rng.random(rows) < special.expit(logits)
    )


def rare_figures(scores, y):
    return {
        "average_precision": sk.average_precision_score(y, scores),
        "precision": sk.precision_score(y, scores >= 0.2),
        "recall": sk.recall_score(y, scores >= 0.2),
    }


def test_the_measures_of_a_rare_event_are_scikit_learns():
    scores, y = rare(200_000, 0)
    (found,) = metrics.judge(
        metrics.Exact(y), [metrics.TwoClasses(scores, threshold=0.2)]
    )
    for name, figure in rare_figures(scores, y).items():
        assert found[name]["value"] == pytest.approx(
            figure, abs=2e-3 if "_" in name else 1e-9
        )


@pytest.fixture(scope="module")
def truth():
    return rare_figures(*rare(2_000_000, 999))


@pytest.mark.parametrize("rows", [3000, 30_000])
def test_a_rare_events_intervals_cover_and_half_as_wide_ones_would_not(rows, truth):
    reaches = {name: [] for name in truth}
    for seed in range(150):
        scores, y = rare(rows, seed)
        (found,) = metrics.judge(summed(y, seed), [metrics.TwoClasses(scores, 1, 0.2)])
        for name, figure in truth.items():
            if (high := found[name]["high"]) is not None:
                low = found[name]["low"]
                reaches[name].append(abs(2 * figure - low - high) / (high - low))
    for name, reach in reaches.items():
        assert len(reach) > 100 and np.mean(np.less(reach, 1)) >= 0.9, name
        assert np.mean(np.less(reach, 0.5)) < 0.85, name


def test_intervals_allow_for_persons_whose_rows_are_alike():
    truth = population_figures(binary)["auc"]
    held = []
    for seed in range(150):
        scores, y = (part.repeat(5) for part in binary(300, seed))
        for groups in (np.arange(1500) // 5, None):
            (found,) = metrics.judge(metrics.Exact(y), [metric(scores, y)], groups)
            held.append(found["auc"]["low"] < truth < found["auc"]["high"])
    assert np.mean(held[::2]) > 0.9 > 0.75 > np.mean(held[1::2])


def test_what_is_only_noise_or_a_clipped_end_has_no_value():
    assert intervals.share_of_rows(50, 100, 30**2) == (None, None, None)
    assert intervals.share_of_rows(50, 100, 5**2).value == 0.5
    for count, deviation in ((50, 20), (104, 5)):
        value, low, high = intervals.share_of_rows(count, 100, deviation**2)
        assert value is None and 0 < low < high <= 1
    assert intervals.share_of_rows(100.1, 100, 0.1).value == 1


def test_r2_is_unknown_where_the_labels_variance_is_lost_in_the_noise():
    y = np.random.default_rng(0).uniform(0, 0.5, 200)
    for seed in range(50):
        (found,) = metrics.judge(summed(y, seed), [metric(np.full(200, 0.25), y)])
        assert found["r2"]["value"] is found["constant"]["rmse"] is None


@pytest.mark.parametrize("make", [binary, several, numbers])
def test_one_label_moves_all_the_sums_of_two_models_by_one_at_most(make):
    scores, y = make(400)
    both = [metric(scores, y), metric(scores[::-1], y)]

    def sums(labels):
        found = []

        def release(summands):
            found.append(exact_sums(summands(labels)))
            return found[0] / UNIT

        source = metrics.Summed(mechanisms.BoundedSums(epsilon=1), release)
        metrics.judge(source, both)
        return found[0]

    moves = []
    for row in range(0, 400, 20):
        ends = (np.where(np.arange(400) == row, end, y) for end in (y.min(), y.max()))
        moves.append(np.abs(np.subtract(*map(sums, ends))).sum())
    assert UNIT / 2 < max(moves) <= UNIT
