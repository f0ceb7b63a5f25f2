import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import labeldp_jax as ldp
from labeldp_jax import training
from labeldp_jax.features import patches
from labeldp_jax.models import FastCNN

KEY = jax.random.key(0)
THIN = {"num_classes": 3, "widths": (16, 16)}


def stripes(rows, seed=0):
    """Noisy colour images whose stripes lie flat, stand upright or are missing."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    waves = np.sin(np.arange(8) * 2 + rng.random((rows, 1)) * 7)
    x = rng.normal(size=(rows, 8, 8, 3))
    x += ((y == 0)[:, None] * waves)[:, :, None, None]
    x += ((y == 1)[:, None] * waves)[:, None, :, None]
    return x.astype(np.float32), y


@pytest.mark.parametrize("shape", [(28, 28), (29, 45, 3), (224, 224, 4)])
def test_it_takes_any_size_and_has_the_weights_of_its_description(shape):
    batch = jax.ShapeDtypeStruct((2, *shape), np.uint8)
    variables, logits = training.abstract_variables(FastCNN(100), batch)
    first = 8 * (shape[2] if len(shape) == 3 else 1)
    filters = 9 * (first * 32 + 32 * 32 + 32 * 96 + 96 * 96 + 96 * 128 + 128 * 128)
    count = sum(p.size for p in jax.tree.leaves(variables["params"]))
    assert count == filters + 2 * (32 + 96 + 128) + 128 * 100
    assert logits.shape == (2, 100)


IMAGES = stripes(4)[0]
PLAIN, SHIFTING = FastCNN(**THIN), FastCNN(**THIN, shift=True)


@pytest.fixture(scope="module")
def variables():
    """Weights like a network's first, drawn by NumPy since that compiles nothing."""
    rng = np.random.default_rng(0)
    like = jax.eval_shape(PLAIN.init, KEY, IMAGES)
    return jax.tree.map_with_path(
        lambda path, leaf: np.float32(
            (path[-1].key == "var") + 0.1 * rng.standard_normal(leaf.shape)
        ),
        like,
    )


def moved(places):
    return IMAGES[:, places][:, :, places]


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (FastCNN(**THIN, mirror=True), [IMAGES[:, :, ::-1]]),
        (SHIFTING, [moved([1, 0, 1, 2, 3, 4, 5, 6]), moved([1, 2, 3, 4, 5, 6, 7, 6])]),
    ],
    ids=["mirror", "shift"],
)
def test_a_prediction_is_the_mean_over_its_views(variables, model, others):
    views = [
        *map(functools.partial(jax.jit(PLAIN.apply), variables), [IMAGES, *others])
    ]
    assert np.abs(views[0] - views[1]).max() > 1e-3
    found = jax.jit(model.apply)(variables, IMAGES)
    np.testing.assert_allclose(found, np.mean(views, 0), atol=1e-5)


def test_a_shifting_model_trains_on_one_view(variables):
    def program(model):
        apply = functools.partial(model.apply, train=True, mutable="batch_stats")
        return jax.jit(apply).lower(variables, IMAGES).as_text()

    assert program(SHIFTING) == program(PLAIN)


def test_only_images_that_look_the_same_mirrored_may_be_mirrored():
    assert patches.looks_the_same_mirrored(
        np.random.default_rng(0).normal(size=(500, 8, 8, 3))
    )
    assert not patches.looks_the_same_mirrored(ldp.data.read("digits").train.x)


def test_muon_rescales_filters_and_steps_by_a_nearly_orthogonal_matrix():
    rng = np.random.default_rng(0)
    shapes = {"filters": (3, 3, 4, 4), "head": (4, 3), "bias": (4,)}
    params, grads = (
        {name: jnp.array(rng.normal(size=s), "f") for name, s in shapes.items()}
        for _ in range(2)
    )
    optimizer = training.optimizers.muon(lambda _: 0.1, 10, 0.0)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    rescaled = 2 * params["filters"] / np.linalg.norm(params["filters"].ravel())
    step = (rescaled - optax.apply_updates(params, updates)["filters"]).reshape(36, 4)
    left, _, right = np.linalg.svd(grads["filters"].reshape(36, 4), full_matrices=False)
    np.testing.assert_allclose(left.T @ step @ right.T / 0.1, np.eye(4), atol=0.35)
    # The first step of Nesterov's method is 1 + momentum gradients, here of a sum of 10.
    np.testing.assert_allclose(updates["head"], -0.75 * 18.5 * grads["head"], rtol=1e-5)
    np.testing.assert_allclose(updates["bias"], -0.06 * 18.5 * grads["bias"], rtol=1e-5)


def test_its_own_recipe_learns_in_a_few_epochs_and_the_model_loads(tmp_path):
    x, y = stripes(200, 1)
    how = {"method": "subset", "epsilon": 6, "epochs": 4, "noise_seed": 0}
    result = ldp.fit(
        *stripes(600), classes=3, model=FastCNN(**THIN), out=tmp_path / "run", **how
    )
    chosen = result.report["chosen"]
    assert (chosen["recipe"]["optimizer"], chosen["epoch"]) == ("muon", 4)
    assert np.mean(ldp.load(tmp_path / "run").predict(x) == y) > 0.9
