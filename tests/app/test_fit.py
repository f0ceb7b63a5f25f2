import math
import shutil

import flax.linen as nn
import numpy as np
import pytest
from helpers import Erasure, blobs, wedges
from scipy.spatial import distance
from sklearn import metrics

import labeldp_jax as ldp

X, Y = blobs(600)
TEST = blobs(200, seed=1)
NAMES = np.array(["no", "=maybe", "yes"])


def fit(x=X, y=Y, **options):
    usual = {"classes": 3, "epsilon": 3.0, "method": "alibi", "noise_seed": 0}
    return ldp.fit(x, y, **usual | options)


class Own(nn.Module):
    widths: list

    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(not training, momentum=0.9)(nn.Dense(self.widths[0])(x))
        return nn.Dense(self.widths[1])(nn.relu(x))


@pytest.mark.parametrize(
    ("options", "epsilon", "delta"),
    [
        ({}, 3, 0),
        ({"method": "rr", "delta": 1e-5}, 3, 0),
        ({"mechanism": "gaussian", "delta": 1e-5}, 3, 1e-5),
        ({"mechanism": Erasure(3), "epsilon": None}, 3, 0),
        ({"mechanism": ldp.mechanisms.RRWithPrior(epsilon=2, num_classes=3)}, 2, 0),
        ({"method": "none", "epsilon": None}, None, None),
    ],
)
def test_methods_learn_and_state_their_guarantee(options, epsilon, delta):
    result = fit(*wedges(), test=wedges(500, seed=1), epochs=10, **options)
    assert result.report["test_accuracy"] > 0.85
    assert result.guarantee.epsilon == pytest.approx(epsilon)
    assert result.guarantee.delta == delta
    assert result.guarantee.protects == (epsilon and "label")


def test_few_labels_are_not_enough_for_the_wedges():
    x, y = wedges()
    test_x, test_y = wedges(500, seed=1)
    examples = np.stack([x[y == c][:50] for c in range(3)], 1)
    guesses = [distance.cdist(test_x, three).argmin(1) for three in examples]
    assert np.mean(guesses == test_y) < 0.65


def test_the_posterior_predicts_better_than_the_largest_noisy_cell():
    options = {"epsilon": 1.0, "test": wedges(500, seed=1), "epochs": 30}
    losses = {
        name: fit(*wedges(), post_processing=name, **options).report["test_log_loss"]
        for name in ("posterior", "argmax")
    }
    assert losses["posterior"] < 0.7 * losses["argmax"]


def test_scores_agree_with_scikit_learn():
    result = fit(test=TEST, epsilon=0.2)
    p, y = result.predict_proba(TEST[0]), TEST[1]
    assert result.report["test_accuracy"] == metrics.accuracy_score(
        y, result.predict(TEST[0])
    )
    assert result.report["test_log_loss"] == pytest.approx(metrics.log_loss(y, p))
    assert result.report["test_auc"] == pytest.approx(
        metrics.roc_auc_score(y, p, multi_class="ovr")
    )


def test_images_with_every_augmentation():
    x, y = ldp.data.read("digits").train
    options = {"model": "cnn", "crop": 1, "flip": True, "mixup": 0.1, "epochs": 15}
    assert np.mean(fit(x, y, classes=10, epsilon=8, **options).predict(x) == y) > 0.5


@pytest.fixture(scope="module")
def result():
    return fit(y=NAMES[Y], classes=NAMES)


def test_a_saved_result_comes_back_whole(result, tmp_path):
    result.save(tmp_path / "run")
    loaded = ldp.load(tmp_path / "run")
    np.testing.assert_array_equal(loaded.predict_proba(X), result.predict_proba(X))
    assert (loaded.guarantee, loaded.report) == (result.guarantee, result.report)
    assert np.mean(loaded.predict(X) == NAMES[Y]) > 0.9
    loaded.write_predictions(X, tmp_path / "p.csv")
    assert "\n'=maybe," in (tmp_path / "p.csv").read_text()
    with pytest.raises(ldp.errors.StorageError, match="already holds"):
        result.save(tmp_path / "run")


def test_your_own_module_is_needed_to_load(tmp_path):
    result = fit(model=Own([8, 3]), epochs=2, out=tmp_path / "run")
    loaded = ldp.load(tmp_path / "run", model=Own([8, 3]))
    np.testing.assert_array_equal(loaded.predict_proba(X), result.predict_proba(X))
    with pytest.raises(ValueError, match="model=Own"):
        ldp.load(tmp_path / "run")
    with pytest.raises(ValueError, match="do not fit"):
        ldp.load(tmp_path / "run", model=Own([9, 3]))


def test_weights_cannot_borrow_another_runs_guarantee(result, tmp_path):
    result.save(tmp_path / "a")
    fit(y=NAMES[Y], classes=NAMES, noise_seed=1, out=tmp_path / "b")
    shutil.copy(tmp_path / "b/model.safetensors", tmp_path / "a")
    with pytest.raises(ldp.errors.StorageError, match="not those"):
        ldp.load(tmp_path / "a")


def test_one_row_is_enough():
    assert fit(X[:1], Y[:1], epochs=1).report["validation"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0}, "epsilon must"),
        ({"epsilon": math.nan}, "epsilon must"),
        ({"epsilon": None}, "needs an epsilon"),
        ({"delta": 1}, "delta must"),
        ({"mechanism": "gaussian"}, "delta above 0"),
        ({"mechanism": Erasure(3, 5.0)}, "past the budget"),
        ({"mechanism": Erasure(4)}, "4 classes"),
        ({"method": "none"}, "takes no epsilon"),
        ({"method": "magic"}, "Unknown method"),
        ({"model": "cnn"}, "takes images"),
        ({"model": Own([8, 4])}, "logits of shape"),
        ({"encoder": "magic"}, "Unknown encoder"),
        ({"flip": True}, "need images"),
        ({"epochs": 0}, "epochs must"),
        ({"epoch": 3}, "Unknown setting"),
        ({"seed": -1}, "seed must"),
        ({"classes": 1}, "classes"),
        ({"classes": 2}, "not among"),
        ({"y": Y[:-1]}, "599 labels"),
        ({"y": None}, "no labels"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": X * np.nan}, "NaN"),
        ({"test": (X[:, :2], Y)}, "test features"),
        ({"test": (X, Y + 1)}, "test label"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ldp.errors.LabelDPError, match=message):
        fit(out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_alibi_gives_up_none_of_many_separate_classes():
    rng = np.random.default_rng(0)
    y = rng.integers(50, size=10_000)
    centres = rng.normal(size=(50, 100)) * rng.uniform(0.4, 1.5, (50, 1))
    x = (centres[y] + rng.normal(size=(10_000, 100)) / 2).astype("f")
    options = {"method": "alibi", "model": "linear", "encoder": "whiten"}
    result = ldp.fit(x, y, classes=50, epsilon=2.0, noise_seed=0, **options)
    assert np.mean(result.predict(x) == y) > 0.95  # Three lost classes would cost 6%.
