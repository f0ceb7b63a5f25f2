"""Pretrained encoders. `experiments/references/encoders.py` wrote the expected vectors."""

import json
import pickle
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import hold_releases, published, watch_features
from PIL import Image
from safetensors import numpy as tensors

import labeldp_jax as ldp
from labeldp_jax import cli, errors
from labeldp_jax.app.plans import registry
from labeldp_jax.features import Pretrained
from labeldp_jax.pretrained import embedding, vision

TINY = Path(__file__).parents[1] / "reference/encoders"
REFERENCE = json.loads((TINY / "vectors.json").read_text())
SEEING, READING = (f"pretrained:{TINY / name}" for name in ("dinov2", "bert"))
LABELS = np.arange(240) % 2
PIXELS = np.random.default_rng(0).integers(80, size=(240, 10, 10, 3), dtype=np.uint8)
PIXELS[LABELS == 1, ..., 0] += 170
RUN = {"classes": 2, "epsilon": 4.0, "noise_seed": 0}


def notes(rows=400):
    """The label follows from the text in half the rows, and from the age in the others."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=rows)
    is_told = np.arange(rows) % 2 == 0
    words = np.where(is_told, np.where(y, "bad bad", "bee bee"), "cab cab")
    text = [f"{word} a my {n}" for n, word in enumerate(words)]
    return pd.DataFrame(
        {"note": text, "age": np.where(is_told, 50, 20 + 60 * y), "y": y}
    )


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LABELDP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ldp, "setup", lambda: None)


@pytest.fixture
def encoded(monkeypatch):
    """Gets the rows of each chunk that a network is run on."""
    seen, run = [], embedding._Engine.run

    def watch(self, items, rows, *others, **named):
        seen.append(rows)
        return run(self, items, rows, *others, **named)

    monkeypatch.setattr(embedding._Engine, "run", watch)
    return seen


def cached():
    return {p.name: p.read_bytes() for p in Path("cache").rglob("*pretrained*")}


def save_images(folder, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, str(label), f"{number:03}.png"))
    return folder


def cases():
    for case in REFERENCE["cases"]:
        marks = [pytest.mark.slow] * ("/" in case["name"])
        yield pytest.param(case, id=f"{case['name']}-{case['image_size']}", marks=marks)


@pytest.mark.parametrize("case", [*cases()])
def test_vectors_match_those_of_transformers(case):
    name, is_real = case["name"], "/" in case["name"]
    try:
        encoder = Pretrained(
            name if is_real else TINY / name,
            image_size=case["image_size"],
            may_download=False,
        )
    except errors.StorageError:
        assert is_real
        pytest.skip(f"{name} has not been downloaded")
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=s, dtype=np.uint8) for s in REFERENCE["shapes"]]
    is_text = "vit" not in name and "dino" not in name
    vectors = encoder(
        REFERENCE["texts"] if is_text else save_images("in", images, "aaa")
    )
    np.testing.assert_allclose(vectors[:, :: case["step"]], case["vectors"], atol=3e-4)


def test_every_form_of_an_image_gives_its_vector():
    encoder, grey = Pretrained(TINY / "vit"), PIXELS[:3, ..., 0]
    expected = encoder(np.stack([grey] * 3, -1))
    for same in (grey, grey[..., None], grey / 255, save_images("in", grey, "aaa")):
        np.testing.assert_allclose(encoder(same), expected, atol=1e-6)
    halved = Pretrained(TINY / "vit", bfloat16=True)(grey)
    assert 1e-5 < np.abs(halved - expected).max() < 0.1
    with pytest.raises(errors.DataError, match="floats from 0 to 1"):
        encoder(grey / 1.0)


def test_all_devices_give_what_one_does():
    one = Pretrained(TINY / "dinov2")(PIXELS[:9])
    with jax.default_device(None):
        encoder = Pretrained(TINY / "dinov2")
        assert len(encoder._engine._team.devices) == 4
        np.testing.assert_allclose(encoder(PIXELS[:9]), one, atol=1e-5)


def test_a_kill_loses_one_chunk_and_a_subset_is_found(monkeypatch, encoded):
    monkeypatch.setattr(vision.Vision, "chunk", 100)
    encoder, keep = Pretrained(TINY / "dinov2"), embedding.cache.keep_rows
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            embedding.cache, "keep_rows", lambda *a: keep(*a) if not cached() else 1 / 0
        )
        encoder(PIXELS)
    whole = encoder(PIXELS)
    assert (encoder(PIXELS[::-7]) == whole[::-7]).all()
    assert [*map(len, encoded)] == [100, 100, 100, 40]
    for path in Path("cache").rglob("*pretrained*"):
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert (encoder(PIXELS) == whole).all()
    assert not np.allclose(Pretrained(TINY / "dinov2", image_size=8)(PIXELS), whole)


def mixing(batch):
    """It lets each row's place and its neighbours into its vector.

    That is as wide as the vectors of `SEEING`, so their fits share compiled programs.
    """
    rows = np.reshape(batch, (len(batch), -1))[:, :16] / 255
    return rows + rows.mean(0) + np.arange(len(rows))[:, None] / 100


@pytest.mark.parametrize("encoder", [SEEING, mixing], ids=["pretrained", "own"])
@pytest.mark.parametrize("is_folder", [False, True])
def test_the_order_of_the_items_reaches_no_file(monkeypatch, encoder, is_folder):
    hold_releases(monkeypatch)
    seen = []
    for n, labels in enumerate((LABELS, np.sort(LABELS))):
        order = np.argsort(labels, stable=True)
        x, y = PIXELS[order], labels[order]
        data = [save_images(f"{n}/in", x, y)] if is_folder else [x, y]
        ldp.fit(*data, encoder=encoder, out=f"run{n}", **RUN)
        seen.append((published(Path(f"run{n}")), cached()))
        shutil.rmtree("cache", ignore_errors=True)
    assert seen[0] == seen[1] and bool(seen[0][1]) == (encoder is SEEING)


OPTIONS = {
    "label-sums": {"delta": 1e-5},
    "pate": {"delta": 1e-5},
    "pate-fm": {"delta": 1e-5, "steps": 60, "teacher_steps": 30, "teachers": 20},
    "dp-sgd": {"delta": 1e-5},
    "pd-sgd": {"epsilon": None, "sigma": 0.01, "gamma": 1e9, "learning_rate": 0.1},
    "none": {"epsilon": None},
}


@pytest.mark.parametrize("method", registry.METHODS)
def test_every_method_learns_from_it(method):
    options = RUN | {"epsilon": 8.0} | OPTIONS.get(method, {})
    if "classes" not in registry.METHODS[method].kinds:
        options |= {"classes": None, "range": (0, 1)}
    result = ldp.fit(PIXELS, LABELS, method=method, encoder=SEEING, **options)
    assert np.mean(result.predict(PIXELS).round() == LABELS) > 0.85
    assert result.input_shape == (16,)


@pytest.mark.parametrize("options", [{"method": "dp-sgd"}, {"method": "pate"}], ids=str)
def test_private_records_are_encoded_singly_and_never_cached(options):
    sizes = []

    def watched(batch):
        sizes.append(len(batch))
        return mixing(batch)

    options = RUN | options | {"delta": 1e-5}
    if options["method"] == "pate":
        options["public"] = 255 - PIXELS[:60]
    ldp.fit(PIXELS, LABELS, encoder=SEEING, **options)
    ldp.fit(PIXELS, LABELS, encoder=watched, **options)
    assert not cached() and {*sizes} == {1}


def test_text_mixes_with_other_columns():
    table = notes()
    ldp.fit(table, encoder=READING, out="run", **RUN)
    result = pickle.loads(pickle.dumps(ldp.load("run")))
    assert result.report["columns"] == {"age": "number", "note": "embedding"}
    assert np.mean(result.predict(table) == table.y) > 0.95
    assert result.features(table)[:, 1:] == pytest.approx(
        Pretrained(TINY / "bert")(table.note), abs=1e-6
    )


def test_it_gives_rewards_for_texts_and_for_images():
    better, worse = ([f"{w} {w} a {n}" for n in range(100)] for w in ("bee", "bad"))
    table = pd.DataFrame({"chosen": better, "rejected": worse})
    options = {"epsilon": 3, "noise_seed": 0}
    layout = {"chosen": "chosen", "rejected": "rejected"}
    result = ldp.fit(table, encoder=READING, **layout, **options)
    assert (result.reward(better[:5]) > result.reward(worse[:5])).all()
    pairs = PIXELS.reshape(-1, 2, 10, 10, 3)
    result = ldp.fit(pairs, np.ones(120, int), pair=True, encoder=SEEING, **options)
    assert np.mean(result.predict(pairs)) > 0.9
    assert np.corrcoef(result.reward(PIXELS), LABELS)[0, 1] > 0.7


def test_an_audit_encodes_its_rows_once(encoded):
    audit = ldp.audit.canaries(
        PIXELS, np.arange(240) % 3, encoder=SEEING, count=20, **RUN | {"classes": 3}
    )
    assert audit.epsilon_lower_bound < 4 and [*map(len, encoded)] == [240]


def test_a_saved_model_names_its_weights_and_refuses_others(capsys):
    shutil.copytree(TINY / "dinov2", "weights")
    folder = save_images("photos", PIXELS, LABELS)
    flags = "--classes 2 --epsilon 4 --image-size 12 --encoder pretrained:weights"
    assert cli.main(f"train --data {folder} {flags} --out run".split()) == 0
    assert "encoding images" in capsys.readouterr().err
    expected = ldp.load("run").predict_proba(folder)
    Path("weights").rename("moved")
    predict = f"predict run --data {folder} --id file --out found.csv"
    for more, message in (
        ("", "not on this machine"),
        (f"--encoder {SEEING}-swiglu", "differ"),
    ):
        assert cli.main(f"{predict} {more}".split()) == 2
        assert message in capsys.readouterr().err
    assert cli.main(f"{predict} --encoder pretrained:moved".split()) == 0
    assert pd.read_csv("found.csv").p_1.tolist() == pytest.approx(
        expected[:, 1], abs=1e-5
    )


def test_a_saved_model_downloads_nothing_unasked(monkeypatch):
    asked = []

    def download(name, *, local_files_only, revision, **_):
        asked.append((local_files_only, revision))
        return TINY / "dinov2"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    ldp.fit(PIXELS, LABELS, encoder="pretrained:some/model", out="run", **RUN)
    asked.clear()
    ldp.load("run").predict(PIXELS[:2])
    assert {*asked} == {(True, "dinov2")}


def test_ones_own_function_must_be_given_again():
    table = notes()[["note", "y"]]

    def counts(texts):
        return [[text.count(word) for word in ("bad", "bee")] for text in texts]

    expected = ldp.fit(table, encoder=counts, out="run", **RUN).predict(table)
    assert (expected == table.y)[::2].all()
    assert (ldp.load("run", encoder=counts).predict(table) == expected).all()
    with pytest.raises(errors.SettingsError, match="encoder=function"):
        ldp.load("run").predict(table)


def test_auto_mentions_the_flag(capsys):
    ldp.fit(notes(), model="sparse-linear", progress=True, **RUN)
    assert "--encoder pretrained:sentence" in capsys.readouterr().err


def changed(name, file, **fields):
    path = Path(shutil.copytree(TINY / name, "model"), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return "model"


def quantized():
    path = Path(shutil.copytree(TINY / "bert", "model"), "model.safetensors")
    weights = tensors.load_file(path)
    tensors.save_file({n: w.astype(np.int8) for n, w in weights.items()}, path)
    return "model"


def damaged():
    Path(shutil.copytree(TINY / "bert", "model"), "model.safetensors").write_text("cut")
    return "model"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: changed("bert", "config.json", model_type="t5"), "type t5"),
        (lambda: changed("bert", "config.json", hidden_act="mish"), "activation mish"),
        (lambda: changed("bert", "config.json", is_decoder=True), "another way"),
        (lambda: changed("bert", "config.json", num_hidden_layers=3), "weights lack"),
        (
            lambda: changed("bert", "config.json", quantization_config={"bits": 4}),
            "is quantized",
        ),
        (
            lambda: changed(
                "bert", "1_Pooling/config.json", pooling_mode_lasttoken=True
            ),
            "pools by",
        ),
        (
            lambda: changed(
                "bert",
                "sentence_bert_config.json",
                processing_kwargs={"text": {"max_length": 4}},
            ),
            "processing_kwargs",
        ),
        (quantized, "is quantized"),
        (damaged, "Cannot load the model"),
        (lambda: TINY / "vit", "takes images.*given texts"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(make, message):
    with pytest.raises(errors.LabelDPError, match=message):
        ldp.fit(notes(), encoder=f"pretrained:{make()}", out="run", **RUN)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("x", "encoder", "message"),
    [
        (PIXELS, READING, "takes texts"),
        (PIXELS.transpose(0, 3, 1, 2), SEEING, "channels last"),
        (pd.DataFrame({"age": np.arange(240) % 37}), READING, "--text"),
        (PIXELS, "pretrained:", "pretrained:NAME"),
        (PIXELS, lambda batch: batch, "a vector of one length"),
        (PIXELS, lambda batch: np.full((len(batch), 2), np.nan), "NaN"),
    ],
)
def test_bad_input(x, encoder, message):
    with pytest.raises(errors.LabelDPError, match=message):
        ldp.fit(x, LABELS, encoder=encoder, **RUN)


def test_a_streamed_table_is_encoded_as_a_whole(monkeypatch, encoded):
    table = notes(100).sort_values("y")
    encode = ldp.features.Columns(ignore=["y"], embedder=Pretrained(TINY / "bert")).fit(
        table
    )
    expected = encode(table)
    shutil.rmtree("cache")
    monkeypatch.setenv("LABELDP_STREAM_MB", "0")
    monkeypatch.setattr("labeldp_jax.data.tables.schema._VALUES_PER_BATCH", 9 * 30)
    assert (np.asarray(encode(table)) == expected).all() and len(encoded[-1]) == 100


def test_no_private_record_changes_anothers_vector(monkeypatch):
    seen, buffer = watch_features(monkeypatch), np.empty((1, 3), np.float32)
    options = RUN | {"method": "dp-sgd", "delta": 1e-5, "epochs": 1}
    options["encoder"] = lambda batch: np.mod(batch, 2, out=buffer, casting="unsafe")
    x = np.random.default_rng(0).integers(2**25, 2**30, (240, 3))
    x[0, 0] = 2**31
    ldp.fit(x, LABELS, **options)
    assert (seen[0] == x % 2).all()
    with pytest.raises(errors.DataError, match="Give an array"):
        ldp.fit(x.tolist(), LABELS, **options)


def test_a_model_of_private_records_caches_none_later_either():
    result = ldp.fit(
        PIXELS, LABELS, encoder=SEEING, method="dp-sgd", delta=1e-5, out="run", **RUN
    )
    copies = (
        ldp.load("run"),
        ldp.load("run", encoder=SEEING),
        pickle.loads(pickle.dumps(result)),
    )
    expected = result.predict_proba(PIXELS)
    assert all((copy.predict_proba(PIXELS) == expected).all() for copy in copies)
    assert not cached() and "encoder" in result.statement


def corner(batch):
    return 255 - batch[:, :4, :4, 0].reshape(-1, 16)


@pytest.mark.parametrize("encoder", [SEEING, corner], ids=["pretrained", "own"])
def test_evaluate_encodes_once(encoder):
    result = ldp.fit(PIXELS, LABELS, encoder=encoder, **RUN)
    accuracy = ldp.evaluate(result, PIXELS, LABELS, epsilon=1e3).measure("accuracy")
    assert accuracy.value == pytest.approx(
        np.mean(result.predict(PIXELS) == LABELS), abs=0.01
    )
