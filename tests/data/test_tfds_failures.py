import importlib.util

import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder

from labeldp_jax.cli import main


def noisy_failure(*arguments, **options):
    print("Downloading and preparing")
    raise ConnectionError("no route\nand a long story")


@pytest.mark.parametrize(
    ("module", "name", "cause"),
    [
        (tfds, "builder", "Cannot download and prepare tfds:mnist (no route)"),
        (read_only_builder, "builder_from_files", "Cannot read tfds:mnist (no route)"),
    ],
    ids=["preparing", "opening"],
)
def test_tfds_prints_to_standard_error_and_its_failure_is_one_line(
    module, name, cause, tmp_path, monkeypatch, capsys
):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: n == "tensorflow" or find(n, *a)
    )
    monkeypatch.setattr(module, name, noisy_failure)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    line = "train --data tfds:mnist --epsilon 1 --json --out"
    assert main([*line.split(), str(tmp_path / "out")]) == 2
    out, err = capsys.readouterr()
    assert out == "" and "Downloading and preparing" in err
    assert cause in err.splitlines()[-1] and "long story" not in err
