import numpy as np
import pytest
from helpers import blobs
from scipy import ndimage
from sklearn.linear_model import RidgeClassifier

from labeldp_jax import features, storage
from labeldp_jax.features import spectrum


def test_columns_are_standardised_and_constants_survive():
    x = np.random.default_rng(0).normal([5, -300, 2], [2, 10, 0], (500, 3)).astype("f")
    encoded = features.fit_encoder("standardize", x)(x)
    np.testing.assert_allclose(encoded.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(encoded.std(0), [1, 1, 0], atol=1e-4)


def test_images_are_standardised_by_channel():
    x = np.random.default_rng(0).integers(
        [9, 99, 255], size=(20, 8, 8, 3), dtype=np.uint8
    )
    expected = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2))
    np.testing.assert_allclose(
        features.fit_encoder("standardize", x)(x), expected, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["whiten", "kernel"])
def test_columns_come_out_uncorrelated_and_ranked(kind):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(600, 6)) @ rng.normal(size=(6, 6))).astype("f")
    encoded = features.fit_encoder(kind, x)(x)
    covariance = np.cov(encoded.T, bias=True)
    np.testing.assert_allclose(covariance, np.diag(np.diag(covariance)), atol=0.02)
    assert (np.diff(np.diag(covariance)) < 1e-2).all()
    assert np.square(encoded).mean() == pytest.approx(1, rel=0.01)


def test_a_wide_pca_finds_the_strong_components_and_their_exact_variances(monkeypatch):
    monkeypatch.setattr(spectrum, "_MAX_SOLVED_WHOLE", 0)
    x = np.random.default_rng(0).normal(size=(900, 400)) / np.arange(1, 401)
    _, variances, directions = spectrum.components(x.astype("f"), 20)
    wanted = np.linalg.eigvalsh(np.cov(x.T, bias=True))[::-1][:20]
    np.testing.assert_allclose(variances, wanted, rtol=1e-3)
    found = np.cov((x @ directions).T, bias=True)
    np.testing.assert_allclose(found, np.diag(variances), atol=1e-5)


def test_the_kernel_makes_an_interaction_linear():
    x = np.random.default_rng(0).normal(size=(1500, 2)).astype("f")
    y = x[:, 0] * x[:, 1] > 0
    scores = {}
    for kind in ("whiten", "kernel"):
        z = features.fit_encoder(kind, x)(x)
        scores[kind] = (
            RidgeClassifier().fit(z[:1000], y[:1000]).score(z[1000:], y[1000:])
        )
    assert scores["whiten"] < 0.7 and scores["kernel"] > 0.9


@pytest.mark.parametrize("shape", [(1, 3), (5, 3000), (9, 16, 16)])
def test_constant_features_are_encoded_as_finite_numbers(shape):
    x = np.ones(shape, "f")
    kind = "patches" if len(shape) == 3 else "kernel"
    assert np.isfinite(features.fit_encoder(kind, x)(x + 1)).all()


@pytest.mark.parametrize(
    ("shape", "symmetric"), [((20, 20), False), ((40, 36, 3), True)]
)
def test_patches_tell_textures_apart_and_notice_mirror_symmetry(shape, symmetric):
    rng = np.random.default_rng(0)
    y = np.arange(48) % 2
    noise = rng.normal(size=(48, *shape)).astype("f")
    x = np.array([ndimage.gaussian_filter1d(noise[i], 2, c) for i, c in enumerate(y)])
    if not symmetric:
        x[:, :, :5] = 0
    encoder = features.fit_encoder("patches", x)
    z = encoder(x)
    assert ("odd_centre" in encoder.arrays) == symmetric
    assert RidgeClassifier().fit(z[:24], y[:24]).score(z[24:], y[24:]) > 0.95
    np.testing.assert_allclose(encoder(x[5:6]), z[5:6], atol=1e-2)


def test_the_cache_is_keyed_by_the_features(tmp_path, monkeypatch):
    monkeypatch.setenv("LABELDP_CACHE", str(tmp_path))
    x = np.random.default_rng(0).normal(size=(30_000, 10)).astype("f")
    encoder = features.fit_encoder("whiten", x, cache=True)
    for rows in (x, x, x + 1):
        np.testing.assert_array_equal(
            encoder(rows, cache=storage.cached), encoder(rows)
        )
    assert len(list(tmp_path.glob("features/*"))) == 3


@pytest.mark.parametrize("count", [np.int64(8), 1500])
def test_clusters_do_not_straddle_separate_groups(count):
    x, y = blobs(6000, classes=4, columns=20)
    clusters = features.cluster(np.random.default_rng(0), x, count)
    assert 0.9 * count <= len(np.unique(clusters)) == clusters.max() + 1 <= 1.1 * count
    assert len(set(zip(clusters, y, strict=True))) == clusters.max() + 1
