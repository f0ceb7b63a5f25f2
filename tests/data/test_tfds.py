"""Data sets that TFDS's own builder writes, read back and compared with what went in."""

import importlib.util
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorboardX.record_writer import RecordWriter
from tensorflow_datasets import features as kinds

import labeldp_jax as ldp
from labeldp_jax import cli
from labeldp_jax.errors import DataError

VIT = Path(__file__).parents[1] / "reference/encoders/vit"
FORMATS = ["tfrecord", "array_record", "parquet"]
X = np.arange(80, dtype=np.float32).reshape(40, 2)
Y = np.arange(40) % 2
LABEL = kinds.ClassLabel(names=["no", "yes"])


def write_tfrecords(path, examples):
    """Stands in for TensorFlow's writer with another of the same format."""
    writer = RecordWriter(str(path))
    for _, example in examples:
        writer.write(example)
    writer.close()


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Prepares the data set `tiny` from rows, in two shards for each split."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(ldp, "setup", lambda: None)
    adapter = tfds.core.file_adapters.TfRecordFileAdapter
    monkeypatch.setattr(adapter, "write_examples", write_tfrecords)

    def build(features, keys, file_format="tfrecord", configs=(), **splits):
        class Tiny(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")
            BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=n) for n in configs)

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=kinds.FeaturesDict(features),
                    supervised_keys=keys,
                    disable_shuffling=True,
                )

            def _split_generators(self, _):
                return {n: self._generate_examples(rows) for n, rows in splits.items()}

            def _generate_examples(self, rows):
                return enumerate(rows)

        builder = Tiny(data_dir=tmp_path, file_format=file_format)
        config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
        builder.download_and_prepare(download_config=config)
        return builder

    return build


def vectors(build, file_format="tfrecord", configs=()):
    rows = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    features = {"x": kinds.Tensor(shape=(2,), dtype=np.float32), "y": LABEL}
    return build(
        features, ("x", "y"), file_format, configs, train=rows[:30], test=rows[30:]
    )


def assert_rows(split, rows):
    np.testing.assert_array_equal(split.x, X[rows])
    np.testing.assert_array_equal(split.y, Y[rows])


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_format_gives_its_splits_and_their_slices(build, file_format):
    vectors(build, file_format, configs=["plain"])
    whole = ldp.data.read("tfds:tiny")
    assert_rows(whole.train, range(30))
    assert_rows(whole.test, range(30, 40))
    assert whole.classes == ["no", "yes"] and not whole.is_public
    for spelling, rows in {
        "tiny:test": range(30, 40),
        "tiny:train[:10%]": range(3),
        "tiny/plain:train[12:19]": range(12, 19),
        "tiny/plain:1.0.0:train[-2:]+test[:3]": range(28, 33),
    }.items():
        part = ldp.data.read(f"tfds:{spelling}")
        assert_rows(part.train, rows)
        assert part.test is None


@pytest.mark.parametrize("split", ["dev", "train[:200%]", "train[", "train[3:3]"])
def test_a_wrong_split_is_not_called_damage(build, split):
    vectors(build)
    with pytest.raises(DataError, match=r"has no split.*'test'") as caught:
        ldp.data.read(f"tfds:tiny:{split}")
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: b[:-5] + b"\7" + b[-4:], lambda b: b"\xff" + b[1:]],
    ids=["cut", "content", "length"],
)
def test_a_damaged_tfrecord_is_refused(build, damage):
    path = min(Path(vectors(build).data_dir).glob("*train.tfrecord*"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=r"checksum.*damaged"):
        ldp.data.read("tfds:tiny")


def test_without_array_record_the_cause_is_named(build, monkeypatch):
    vectors(build, "array_record")
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda n, *a: None if n == "array_record" else find(n, *a),
    )
    with pytest.raises(DataError, match="only on Linux") as caught:
        ldp.data.read("tfds:tiny")
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("file_format", FORMATS[1:])
def test_a_data_source_is_read(build, file_format):
    builder = vectors(build, file_format)
    both = ldp.data.read(builder.as_data_source())
    assert_rows(both.train, range(30))
    assert_rows(both.test, range(30, 40))
    source = builder.as_data_source(split="train[4:]")
    assert_rows(ldp.data.read(source).train, range(4, 30))
    result = ldp.fit(source, epsilon=4, method="rr", model="linear", epochs=1)
    np.testing.assert_array_equal(
        result.predict_proba(source), result.predict_proba(X[4:30])
    )
    skipping = builder.as_data_source(decoders={"x": tfds.decode.SkipDecoding()})
    with pytest.raises(DataError, match="decoders"):
        ldp.data.read(skipping)


def test_texts_with_negative_numbers_as_labels(build):
    texts, scores = ["où est ma carte", "", "a b"] * 10, [-1.5, 0.25, 2.0] * 10
    rows = [{"text": t, "score": s} for t, s in zip(texts, scores, strict=True)]
    build({"text": kinds.Text(), "score": np.float32}, ("text", "score"), train=rows)
    dataset = ldp.data.read("tfds:tiny")
    assert dataset.train.x.to_pydict() == {"text": texts}
    assert dataset.train.y.tolist() == scores and dataset.classes is None
    result = ldp.fit("tfds:tiny", range=(-2, 2), method="none")
    assert np.corrcoef(result.predict("tfds:tiny"), scores)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("keys", "columns"),
    [
        (({"a": "note", "b": "person"}, {"y": "label"}), ["note", "person/age"]),
        ((("note", "sizes"), "label", "weight"), ["note", "sizes"]),
        (("person", "label"), ["age"]),
        (None, ["note", "person/age", "sizes", "weight"]),
    ],
    ids=["dicts", "tuples", "nested", "none"],
)
def test_several_inputs_are_a_table(build, keys, columns):
    features = {"note": kinds.Text(), "person": {"age": np.int64}, "label": LABEL}
    features |= {
        "sizes": kinds.Tensor(shape=(2,), dtype=np.float32),
        "weight": np.int64,
    }
    rows = [
        {
            "note": f"n{n}",
            "person": {"age": n},
            "sizes": X[n],
            "weight": 1,
            "label": Y[n],
        }
        for n in range(4)
    ]
    build(features, keys, train=rows, test=[row | {"label": -1} for row in rows])
    cells = {
        "note": ["n0", "n1", "n2", "n3"],
        "sizes": X[:4].tolist(),
        "weight": [1] * 4,
    }
    cells["age"] = cells["person/age"] = [0, 1, 2, 3]
    dataset = ldp.data.read("tfds:tiny")
    expected = ldp.data.read({name: cells[name] for name in columns}).train.x
    assert dataset.train.x.equals(expected)
    assert dataset.train.y.tolist() == [0, 1, 0, 1] and dataset.test.y is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (("n", "grid"), "not one class or one number"),
        (("n", ("n", "y")), "not one class or one number"),
        ((("n", "grid"), "y"), "cannot hold the image or matrix 'grid'"),
        (("steps", "y"), "vary in shape"),
    ],
)
def test_what_is_no_input_or_no_label_is_named(build, keys, cause):
    features = {"n": np.int64, "y": LABEL, "steps": kinds.Sequence(np.int64)}
    features["grid"] = kinds.Tensor(shape=(2, 2), dtype=np.float32)
    build(features, keys, train=[{"n": 1, "y": 0, "steps": [1], "grid": X[:2]}] * 2)
    with pytest.raises(DataError, match=cause):
        ldp.data.read("tfds:tiny")


@pytest.mark.parametrize("is_tensor", [False, True])
def test_images_of_varying_size_behave_as_a_folder(build, monkeypatch, is_tensor):
    rng = np.random.default_rng(0)
    images = [
        rng.integers(256, size=(70 + n, 50, 3), dtype=np.uint8) for n in range(12)
    ]
    Path("photos").mkdir()
    for n, image in enumerate(images):
        Image.fromarray(image).save(f"photos/{n:02}.png")
    feature = kinds.Image()
    cells = [io.BytesIO(path.read_bytes()) for path in sorted(Path("photos").iterdir())]
    if is_tensor:
        feature = kinds.Tensor(shape=(None, None, 3), dtype=np.uint8, encoding="zlib")
        cells = images
        monkeypatch.setenv("LABELDP_STREAM_MB", "0")
    rows = [{"image": cell, "label": n % 2} for n, cell in enumerate(cells)]
    build({"image": feature, "label": LABEL}, None, train=rows)

    encoder = ldp.features.Pretrained(VIT)
    np.testing.assert_array_equal(encoder("tfds:tiny"), encoder("photos"))
    flags = "--epsilon 4 --method rr --model linear --encoder none --epochs 1"
    assert (
        cli.main(f"train --data tfds:tiny --image-size 48 {flags} --out run".split())
        == 0
    )
    result = ldp.load("run")
    assert result.input_shape == (48, 48, 3)
    line = "predict run --data tfds:tiny --id file --out p.csv"
    assert cli.main(line.split()) == 0
    found = pd.read_csv("p.csv")
    assert found.file.tolist() == [*range(12)]
    np.testing.assert_allclose(
        found.p_yes, result.predict_proba("photos")[:, 1], atol=1e-6
    )
