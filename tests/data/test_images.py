import importlib.util
import shutil
import warnings

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import published
from PIL import Image

import labeldp_jax as ldp
from labeldp_jax.app import inputs, reading
from labeldp_jax.errors import DataError, DataWarning


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
def test_mixed_sizes_modes_and_strays(tmp_path):
    save(tmp_path / "a/1.png", Image.new("RGBA", (50, 20), (0, 0, 0, 0)))
    save(tmp_path / "a/deep/2.JPG", Image.new("CMYK", (300, 300), (255, 0, 255, 0)))
    save(tmp_path / "b/3.png", Image.fromarray(np.full((9, 9), 2**15, np.uint16)))
    save(tmp_path / "b/4.png", Image.new("RGB", (9, 9), "red").convert("P"))
    save(tmp_path / "cover.png", Image.new("L", (9, 9)))
    for stray in ("a/notes.txt", "a/._1.png", ".DS_Store"):
        (tmp_path / stray).write_text("?")
    images, labels = ldp.data.read(tmp_path).train
    assert labels.tolist() == ["a", "a", "b", "b"] and images.shape() == (32, 32, 3)
    np.testing.assert_allclose(
        images.pixels((32, 32, 3)).mean((1, 2)),
        [[255] * 3, [0, 255, 0], [128] * 3, [255, 0, 0]],
        atol=3,
    )
    (tmp_path / "b/5.png").write_text("?")
    with pytest.raises(DataError, match=r"5\.png is damaged"):
        ldp.fit(tmp_path, classes=["a", "b"], epsilon=1)


def test_5_paths_are_not_published_and_their_order_changes_nothing(tmp_path):
    x, y = (part[:40] for part in ldp.data.read("digits").train)
    for folder, sign in (("first", 1), ("second", -1)):
        for row in range(40):
            save(
                tmp_path
                / folder
                / "in"
                / "ab"[y[row] % 2]
                / f"secret{500 + sign * row}.png",
                Image.fromarray(x[row]),
            )
        result = ldp.fit(
            tmp_path / folder / "in",
            classes=["a", "b"],
            epsilon=2,
            method="rr",
            epochs=1,
            noise_seed=0,
            out=tmp_path / f"{folder}-run",
        )
    assert published(tmp_path / "first-run") == published(tmp_path / "second-run")
    result.write_predictions(tmp_path / "first/in/a", tmp_path / "p.csv", id="file")
    assert (tmp_path / "p.csv").read_text().splitlines()[1].endswith(".png")
    with pytest.raises(DataError, match="never read from the labels"):
        ldp.fit(tmp_path / "first/in", epsilon=2)


def test_a_prepared_tfds_data_set_is_read_without_tensorflow(tmp_path, monkeypatch):
    x, y = (part[:30] for part in ldp.data.read("digits").train)
    names = [f"digit {letter}" for letter in "abcdefghij"]

    class LocalDigits(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image = tfds.features.Tensor(shape=(8, 8), dtype=np.uint8, encoding="bytes")
            features = tfds.features.FeaturesDict(
                {"image": image, "label": tfds.features.ClassLabel(names=names)}
            )
            return tfds.core.DatasetInfo(
                builder=self,
                features=features,
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(range(20)),
                "test": self._generate_examples(range(20, 30)),
            }

        def _generate_examples(self, rows):
            return ((row, {"image": x[row], "label": y[row]}) for row in rows)

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    LocalDigits(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=config
    )
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    dataset = ldp.data.read("tfds:local_digits")
    np.testing.assert_array_equal(np.concatenate([dataset.train.x, dataset.test.x]), x)
    assert [*dataset.train.y, *dataset.test.y] == [*y] and dataset.classes == names

    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *_: None)
    for name, cause in [
        ("cifar10", r"labeldp-jax\[tfds\]"),
        ("nonesuch", "no data set"),
        ("a b", "not the name"),
    ]:
        with pytest.raises(DataError, match=cause):
            ldp.data.read(f"tfds:{name}")


def ramp(top, dtype=np.uint16):
    return Image.fromarray(np.linspace(0, top, 256).reshape(16, 16).astype(dtype))


def pixels(folder):
    return ldp.data.read(folder).train.x.pixels((16, 16))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("8.png", ramp(255)),
        ("12.png", ramp(4080)),
        ("16.png", ramp(65535)),
        ("12.tif", ramp(4080)),
        ("32.tif", ramp(2**30, np.int32)),
        ("unit.tif", ramp(1, np.float32)),
        ("signed.tif", Image.fromarray(np.asarray(ramp(2550, np.int32)) - 1000)),
    ],
)
def test_deep_images_keep_their_contrast_whatever_lies_beside_them(
    tmp_path, name, image
):
    save(tmp_path / "a" / name, image)
    alone = pixels(tmp_path)[0]
    np.testing.assert_allclose(alone.ravel().astype(int), np.arange(256), atol=1)
    save(tmp_path / "b/bright.png", ramp(65535))
    np.testing.assert_array_equal(pixels(tmp_path)[0], alone)


def test_16_bits_keep_their_top_byte_and_mixed_scales_are_named(tmp_path):
    save(tmp_path / "a/1.png", ramp(5000))
    np.testing.assert_array_equal(pixels(tmp_path)[0], np.asarray(ramp(5000)) >> 8)
    save(tmp_path / "a/2.png", ramp(4000))
    with pytest.warns(DataWarning, match="2 different scales"):
        ldp.data.read(tmp_path).train.x.shape()


@pytest.mark.parametrize(
    "suffix",
    "webp tiff bmp gif jp2 ppm tga pcx sgi ico dds jfif mpo".split(),  # noqa: SIM905
)
def test_still_formats_are_read(tmp_path, suffix):
    save(tmp_path / f"a/1.{suffix}", Image.new("RGB", (16, 16), (200, 100, 50)))
    shutil.copy(tmp_path / f"a/1.{suffix}", tmp_path / "a/no suffix")
    images = ldp.data.read(tmp_path).train.x
    colours = images.pixels(images.shape()).mean((1, 2))
    np.testing.assert_allclose(colours, [[200, 100, 50]] * 2, atol=4)


def test_postscript_is_never_opened(tmp_path):
    save(tmp_path / "a/1.eps", Image.new("L", (9, 9)))
    with pytest.raises(DataError, match="holds no images"):
        ldp.data.read(tmp_path)
    (tmp_path / "a/1.eps").rename(tmp_path / "a/1.png")
    with pytest.raises(DataError, match="not an image that can be read"):
        ldp.data.read(tmp_path).train.x.shape()


def test_prediction_reads_images_beside_folders_and_scoring_counts_them(tmp_path):
    for name in ("0.png", "1.png", "thumbs/t.png"):
        save(tmp_path / name, Image.new("L", (9, 9)))
    dataset = ldp.data.read(tmp_path)
    assert [p.name for p in dataset.split().x.paths] == ["0.png", "1.png", "t.png"]
    with pytest.warns(DataWarning, match="Images skipped: 2"):
        assert dataset.with_classes(["thumbs", "b"]).split().y.tolist() == ["thumbs"]


def test_what_is_skipped_is_counted_alike_whatever_the_labels(tmp_path):
    said = []
    for first, second in (("ill", "ill"), ("ill", "well")):
        folder = tmp_path / "images"
        for index, name in enumerate((first, second)):
            save(folder / "train" / name / f"{index}.png", Image.new("L", (9, 9)))
            for stray in (f"{index}.{name}", ".DS_Store", "Thumbs.db"):
                (folder / "train" / name / stray).write_text("?")
        save(folder / "val/ill/0.png", Image.new("L", (9, 9)))
        frames = [ramp(255, np.uint8), ramp(9, np.uint8)]
        frames[0].save(
            folder / "train/ill/2.tif", append_images=frames[1:], save_all=True
        )
        with pytest.warns(DataWarning) as caught:
            ldp.data.read(folder).train.x.shape()
        said.append([str(w.message).replace(str(folder / "train"), "") for w in caught])
        shutil.rmtree(folder)
    assert said[0] == said[1]
    assert [text.split(".")[0] for text in said[0]] == [
        ": Files skipped: 3",
        ": Files with several frames: 1",
    ]


@pytest.mark.parametrize("has_public", [False, True])
def test_private_images_cause_no_warning(tmp_path, has_public):
    for name in ("private/a/1.png", "private/loose.png", "public/1.png"):
        save(tmp_path / name, ramp(4000))
    save(tmp_path / "private/b/2.png", ramp(65535))
    (tmp_path / "private/a/notes.txt").write_text("?")
    with warnings.catch_warnings(action="error"):
        inputs.check(
            tmp_path / "private",
            None,
            ["a", "b"],
            reading.Reading(private_features=not has_public),
            test=None,
            public=tmp_path / "public" if has_public else None,
            votes=None,
            manifest=None,
        )


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp"])
def test_small_images_are_sized_upright(tmp_path, suffix):
    """EXIF's orientation 6 asks for a quarter turn clockwise."""
    upright = np.linspace(0, 255, 20 * 12).reshape(20, 12).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {"exif": exif} | ({} if suffix == "tiff" else {"quality": 100})
    Image.fromarray(np.rot90(upright)).save(tmp_path / f"turned.{suffix}", **options)
    Image.fromarray(upright).save(tmp_path / "plain.png")
    images = ldp.data.read(tmp_path).train.x
    assert images.shape()[:2] == (20, 12)
    np.testing.assert_allclose(images.pixels((20, 12)), [upright] * 2, atol=3)
