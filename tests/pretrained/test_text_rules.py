"""Which tokens of a text an encoder reads, and how a saved model keeps to that."""

import json
import pickle
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pandas as pd
import pytest

import labeldp_jax as ldp
from labeldp_jax import errors
from labeldp_jax.features import Pretrained
from labeldp_jax.pretrained import choosing

TESTS = Path(__file__).parents[1]
BERT, SAVED = (TESTS / "reference/encoders" / n for n in ("bert", "bert-saved"))
SAMPLE = TESTS / "samples/v2-sentences"
"""A model on `SAVED` whose file has no `rules`. Its texts pass the tokenizer's limit."""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LABELDP_CACHE", str(tmp_path / "cache"))


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "encoder",
    [lambda: None, lambda: "pretrained:tiny/bert-saved", lambda: Pretrained(SAVED)],
    ids=["found", "named", "object"],
)
def test_a_model_without_rules_predicts_what_it_did(monkeypatch, encoder):
    asked = set()

    def download(name, *, allow_patterns, **_):
        asked.update(allow_patterns)
        return SAVED

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    result = ldp.load(SAMPLE / "model", encoder=encoder())
    expected = pd.read_csv(SAMPLE / "predictions.csv").p_1
    found = result.predict_proba(SAMPLE / "data.csv")[:, 1]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    # Its user has not downloaded this file, and may be offline.
    assert "tokenizer_config.json" not in asked


@pytest.mark.parametrize(
    "encoder", [lambda: f"pretrained:{SAVED}", lambda: Pretrained(SAVED)]
)
def test_a_run_begun_under_the_first_rules_reads_as_it_did(encoder):
    """`BERT` has the same weights, no prompt, and room for these texts."""
    texts = ["a bad cab " * 8, "be a bee"]
    resumed = choosing.embedder(encoder(), None, False, rules=1)
    expected = Pretrained(BERT)(texts)
    for same in (resumed, resumed.for_pairs()):
        np.testing.assert_allclose(same.vectors(texts), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("tokenizer_config.json", {"model_max_length": 12}),
        ("config_sentence_transformers.json", {"default_prompt_name": "document"}),
    ],
)
def test_a_changed_setting_is_another_encoder(tmp_path, file, fields):
    folder = shutil.copytree(SAVED, tmp_path / "model")
    described = Pretrained(folder).describe()
    change(folder / file, **fields)
    with pytest.raises(errors.StorageError, match="differ"):
        Pretrained.saved(described)(["a"])


def test_the_cache_tells_apart_the_ways_to_read_one_model(tmp_path):
    folder = shutil.copytree(BERT, tmp_path / "model")
    (folder / "tokenizer_config.json").unlink()
    change(folder / "tokenizer.json", pre_tokenizer=None)
    # Without a pre-tokenizer, " a" is an unknown word. sentence-transformers 6 strips none.
    texts = [" " * n + "a" for n in range(1, 17)]
    first, latest = Pretrained(folder, rules=1), Pretrained(folder)
    assert first.describe()["sha256"] == latest.describe()["sha256"]
    known, unknown = latest(["a", "unheard"])
    np.testing.assert_allclose(first(texts), [known] * 16, atol=1e-6)
    np.testing.assert_allclose(latest(texts), [unknown] * 16, atol=1e-6)
    assert not np.allclose(known, unknown, atol=1e-3)


def test_for_pairs_reads_a_quarter_from_the_start_and_the_rest_from_the_end():
    """The limit is 30: [CLS] and 6 words, then 22 words and [SEP]."""
    rng = np.random.default_rng(0)
    lengths = [3, 28, 29, *range(40, 52), 5000]
    words = [rng.choice(["a", "be", "bee", "bad", "cab"], n).tolist() for n in lengths]
    texts = [" ".join(text) for text in words]
    plain = Pretrained(BERT)
    expected = plain([" ".join(text[:6] + text[6:][-22:]) for text in words])
    starts = plain(texts)  # They are now in the cache.
    encoder = plain.for_pairs()
    described = json.loads(json.dumps(encoder.describe()))
    copies = (
        encoder,
        pickle.loads(pickle.dumps(encoder)).for_private_items(),
        choosing.restored(described, f"pretrained:{BERT}").for_private_items(),
        choosing.restored(described, plain).for_private_items(),
    )
    for copy in copies:
        np.testing.assert_allclose(copy(texts), expected, atol=1e-5)
    assert (np.abs(starts - expected)[2:].max(1) > 1e-4).all()
    np.testing.assert_array_equal(plain(texts), starts)


def test_for_pairs_leaves_functions_and_encoders_of_images_as_they_are():
    for encoder in (np.asarray, f"pretrained:{BERT.with_name('vit')}"):
        embedder = choosing.embedder(encoder, None, False)
        assert embedder.for_pairs() is embedder


@pytest.mark.parametrize("rules", [1, 2])
def test_a_run_on_pairs_resumes_under_the_rules_that_it_began_with(tmp_path, rules):
    notes = (pd.read_csv(SAMPLE / "data.csv").note + " ") * 3
    pairs = pd.DataFrame({"chosen": notes + " bee", "rejected": notes + " cab"})
    options = {"chosen": "chosen", "rejected": "rejected", "epsilon": 5}
    options["private_dir"] = tmp_path / "private"
    ldp.fit(pairs, encoder=Pretrained(SAVED, rules=rules), **options)
    resumed = ldp.fit(pairs, encoder=Pretrained(SAVED), out=tmp_path / "run", **options)
    assert resumed.report["pretrained"]["rules"] == rules
    saved = ldp.load(tmp_path / "run")
    won, lost = saved.reward(pairs.chosen), saved.reward(pairs.rejected)
    assert np.allclose(won, lost) == (rules == 1)
