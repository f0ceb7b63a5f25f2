"""Each test fails if the rule of its number in docs/privacy.md is broken."""

from concurrent import futures

import numpy as np
import pytest
from helpers import blobs, chacha_key, hold_releases, p_value, published

import labeldp_jax as ldp
from labeldp_jax import randomness, storage
from labeldp_jax.app.plans import auto

X, Y = blobs(400)


def fit(out=None, x=X, y=Y, **options):
    usual = {"classes": 3, "epsilon": 1.0, "method": "alibi", "epochs": 2}
    return ldp.fit(x, y, out=out, **usual | options)


def stored(out, name="release"):
    return storage.read_arrays(out.with_suffix(".private") / f"{name}.safetensors")[
        "value"
    ]


def test_1_the_release_has_the_noise_that_the_guarantee_states(tmp_path, monkeypatch):
    key = chacha_key(0)
    monkeypatch.setattr(randomness.keys, "secret_key", lambda: key)
    monkeypatch.setattr(ldp.mechanisms.protocol, "_CELLS_PER_DRAW", 30_000)
    x = np.arange(50_000.0)
    result = fit(
        tmp_path / "a", x, np.zeros(len(x)), method="rr", epochs=1, batch_size=5000
    )
    assert result.guarantee == ldp.Guarantee("label", "replace-one", 1, 0, True)
    release = stored(tmp_path / "a")
    assert (
        p_value(release, np.exp([1, 0, 0]))
        > 1e-4
        > p_value(release, np.exp([1.1, 0, 0]))
    )
    assert len(np.unique(release.reshape(5, -1), axis=0)) == 5  # No chunk reuses a key.


def test_1_a_large_delta_gets_a_warning():
    with pytest.warns(ldp.errors.PrivacyWarning, match="1/rows"):
        fit(mechanism="gaussian", delta=1 / 400)


def test_2_the_seed_does_not_fix_the_noise(tmp_path):
    for name in "ab":
        assert fit(tmp_path / name, seed=5).guarantee.secret_noise
    assert np.mean(stored(tmp_path / "a") != stored(tmp_path / "b")) > 0.4


def test_2_a_noise_seed_repeats_the_run_and_marks_it(tmp_path):
    for name in "ab":
        assert not fit(tmp_path / name, noise_seed=5).guarantee.secret_noise
    assert published(tmp_path / "a") == published(tmp_path / "b")


def test_2_the_key_is_written_nowhere(tmp_path, monkeypatch):
    key = chacha_key(7)
    monkeypatch.setattr(randomness.keys, "secret_key", lambda: key)
    fit(tmp_path / "a")
    word = np.random.default_rng(7).integers(2**32, size=8, dtype=np.uint32)[0]
    for path in tmp_path.glob("*/*"):
        assert word.tobytes() not in path.read_bytes()
        assert str(word).encode() not in path.read_bytes()


def test_3_every_label_can_give_every_byte():
    mechanism = ldp.mechanisms.Laplace(epsilon=1.0, num_classes=2)
    release = np.asarray(mechanism.randomize(chacha_key(0), np.zeros(50_000, int)))
    assert [len(np.unique(column)) for column in release.T] == [256, 256]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"epsilon": 0.1}, "epsilon"),
        ({"epochs": 3}, "epochs"),
        ({"noise_seed": None}, "noise_seed"),
        ({"y": np.r_[(Y[0] + 1) % 3, Y[1:]]}, "labels"),
        ({"x": X + 1}, "features"),
    ],
)
def test_4_a_changed_run_cannot_resume(tmp_path, change, name):
    fit(private_dir=tmp_path, noise_seed=0)
    with pytest.raises(ldp.errors.StorageError, match=f"other {name}"):
        fit(**{"private_dir": tmp_path, "noise_seed": 0} | change)


def test_4_a_release_is_never_priced_as_another(tmp_path, monkeypatch):
    fit(private_dir=tmp_path)
    monkeypatch.setattr(ldp.mechanisms.Laplace, "event", ldp.accounting.DpEvent(0.5))
    with pytest.raises(ldp.errors.StorageError, match="other noise"):
        fit(private_dir=tmp_path)


def test_4_a_version_whose_auto_chooses_otherwise_finishes_on_the_stored_noise(
    tmp_path, monkeypatch
):
    options = {"private_dir": tmp_path, "method": "auto", "encoder": "whiten"}
    first = fit(**options)
    monkeypatch.setattr(auto, "choose", lambda *_: ("subset", "a newer rule"))
    second = fit(**options)
    assert second.report["chosen"]["method"] == "cluster-counts"
    np.testing.assert_array_equal(first.predict_proba(X), second.predict_proba(X))


def test_5_sorting_the_file_by_class_changes_nothing(tmp_path):
    order = np.argsort(Y)
    fit(tmp_path / "a", noise_seed=0)
    fit(tmp_path / "b", X[order], Y[order], noise_seed=0)
    assert published(tmp_path / "a") == published(tmp_path / "b")


def test_5_equal_rows_are_ordered_by_the_secret_key(tmp_path):
    for name in "ab":
        fit(tmp_path / name, x=np.zeros_like(X))
    assert (
        np.mean(stored(tmp_path / "a", "order") != stored(tmp_path / "b", "order"))
        > 0.9
    )


def test_6_with_the_release_fixed_no_test_score_depends_on_labels(
    tmp_path, monkeypatch
):
    drawn = hold_releases(monkeypatch)
    for name, y in [("a", Y), ("b", np.zeros_like(Y))]:
        fit(
            tmp_path / name,
            y=y,
            test=blobs(50, seed=1),
            mechanism="gaussian",
            delta=1e-5,
        )
    assert drawn and published(tmp_path / "a") == published(tmp_path / "b")


def test_6_test_data_choose_nothing():
    plain, tested = fit(noise_seed=0), fit(noise_seed=0, test=blobs(50, seed=1))
    np.testing.assert_array_equal(plain.predict_proba(X), tested.predict_proba(X))


def test_6_testing_on_the_training_rows_is_refused():
    with pytest.raises(ldp.errors.DataError, match="training rows"):
        fit(test=(X[9::-1], Y[9::-1]))


def test_8_the_private_folder_is_its_owners_alone(tmp_path):
    fit(tmp_path / "a")
    assert set(published(tmp_path / "a")) == {
        "curves.png",
        "model.json",
        "model.safetensors",
        "report.json",
        "privacy-statement.md",
    }
    for path in [tmp_path / "a.private", *tmp_path.glob("a.private/*")]:
        assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("private", ["a", "a/secret", ".", "link/secret"])
def test_8_the_private_folder_cannot_overlap_the_shared_one(tmp_path, private):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with pytest.raises(ldp.errors.StorageError, match="inside"):
        fit(tmp_path / "a", private_dir=tmp_path / private)


def test_8_nor_can_a_later_result_be_saved_around_it(tmp_path):
    result = fit(private_dir=tmp_path / "a/b/c")
    with pytest.raises(ldp.errors.StorageError, match="inside"):
        result.save(tmp_path / "a")
    with pytest.raises(ldp.errors.StorageError, match="inside"):
        fit(tmp_path / "a/b")


def test_8_two_runs_at_once_cannot_share_a_folder(tmp_path, monkeypatch):
    randomized, refusals = ldp.mechanisms.randomize_rows, []

    def meanwhile(*arguments):
        monkeypatch.setattr(ldp.mechanisms, "randomize_rows", randomized)
        with futures.ThreadPoolExecutor() as pool:
            second = pool.submit(
                fit, tmp_path / "a", epsilon=8.0, private_dir=tmp_path / "b"
            )
        refusals.append(str(second.exception()))
        return randomized(*arguments)

    monkeypatch.setattr(ldp.mechanisms, "randomize_rows", meanwhile)
    fit(tmp_path / "a")
    assert "Another run" in refusals[0] and not (tmp_path / "b").exists()
    assert ldp.load(tmp_path / "a").guarantee.epsilon == 1


def test_9_no_proof_no_epsilon():
    result = fit(method="none", epsilon=None)
    assert result.report["guarantee"]["epsilon"] is None
    assert "does not protect" in str(result.guarantee)
