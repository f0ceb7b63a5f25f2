import pytest

from labeldp_jax import cli
from labeldp_jax.app.run.store import open_store
from labeldp_jax.cli import flags
from labeldp_jax.errors import StorageError


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("10", 10),
        ("0, 1", [0, 1]),
        ("-1,1", [-1, 1]),
        ("01,02", ["01", "02"]),
        ("-1,+1", ["-1", "+1"]),
        ("+,-", ["+", "-"]),
        ('No, "Yes, often"', ["No", "Yes, often"]),
        ('5" disk,"Fine" I said', ['5" disk', '"Fine" I said']),
    ],
)
def test_classes_are_read_as_given(text, classes):
    assert flags.classes(text) == classes


@pytest.mark.parametrize("classes", ["01,02", "+,-", '"Yes, often",No'])
@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.PrivacyWarning")
def test_a_release_spells_the_classes_as_given(tmp_path, classes):
    first, second = classes.rsplit(",", 1)
    (tmp_path / "in.csv").write_text(f"k,y\na,{first}\nb,{second}\n")
    command = ["randomize", "--epsilon", "30", "--keep-order", f"--classes={classes}"]
    paths = ["--data", str(tmp_path / "in.csv"), "--out", str(tmp_path / "out.csv")]
    assert cli.main(command + paths) == 0
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "in.csv").read_text()


def test_a_run_begun_with_respelt_classes_resumes(tmp_path):
    for classes in ([1, 2], ["01", "02"]):
        with open_store(tmp_path, {"classes": classes}):
            pass
    swapped = open_store(tmp_path, {"classes": ["02", "01"]})
    with pytest.raises(StorageError, match="other classes"), swapped:
        pass
