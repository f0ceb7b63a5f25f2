import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from labeldp_jax import accounting, storage
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.app.run import migrations
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.store import open_store
from labeldp_jax.errors import LabelDPError, StorageError

SAMPLES = Path(__file__).parents[1] / "samples"
ODD = (None, "x", -1, 10**400, float("nan"), [], [[]], {}, {"x": []}, True)


def edits(value):
    """Yields `value` with one field left out or replaced, at any depth."""
    yield from ODD
    if isinstance(value, dict):
        for name, field in value.items():
            yield {n: f for n, f in value.items() if n != name}
            yield from (value | {name: edited} for edited in edits(field))
    elif isinstance(value, list) and value:
        yield from ([edited, *value[1:]] for edited in edits(value[0]))


def resume(path):
    identity = json.loads((SAMPLES / "v1-pate/private/run.json").read_text())[
        "identity"
    ]
    migrations.begun(path.parent)
    with open_store(path.parent, identity) as workspace:
        workspace.once("order", lambda: 0)


def charge(path):
    book = LedgerFile.at(path, None)
    guarantee = accounting.Guarantee("user-labels", "replace-one", 1.0, 1e-5, True)
    book.claim("3de9fc5d0234a1ab", "release", "6a0eae9b2892c4b1")
    book.charge("new", guarantee, {"mu": 0.3, "people": {"ids": "2f7177799567d649"}})


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.PrivacyWarning")
@pytest.mark.parametrize(
    ("sample", "use"),
    [
        ("v1-pate/private/run.json", resume),
        ("v2-ledger/ledger.json", charge),
        ("v2-release/release.csv.manifest.json", Manifest.read),
    ],
)
def test_no_edit_of_a_field_gives_a_traceback(tmp_path, sample, use):
    shutil.copytree((SAMPLES / sample).parent, tmp_path / "copy")
    path = tmp_path / "copy" / Path(sample).name
    original = json.loads(path.read_text())
    use(path)
    crashes = set()
    for edited in edits(original):
        path.write_text(json.dumps(edited))
        try:
            use(path)
        except LabelDPError:
            pass
        except Exception as error:
            crashes.add(repr(error))
    assert not crashes


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("run", {"identity": None}),
        ("run", {"drawn": "order"}),
        ("run", {"format_version": "1"}),
        ("ledger", {"releases": {"a": {"epsilon": -1, "delta": 0}}}),
        ("ledger", {"budget": {"epsilon": float("inf"), "delta": 0}}),
    ],
)
def test_an_edited_file_is_called_damaged(tmp_path, kind, change):
    sample = {"run": "v1-pate/private/run.json", "ledger": "v2-ledger/ledger.json"}
    document = json.loads((SAMPLES / sample[kind]).read_text())
    (tmp_path / "edited.json").write_text(json.dumps(document | change))
    with pytest.raises(StorageError, match="damaged"):
        storage.read_json(tmp_path / "edited.json", kind)


def test_a_truncated_compiled_program_is_compiled_again(tmp_path):
    script = "import jax, labeldp_jax; labeldp_jax.setup(); print(jax.jit(jax.numpy.cos)(0.0))"
    command = [sys.executable, "-c", script]
    env = os.environ | {"LABELDP_CACHE": str(tmp_path)}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    subprocess.run(command, env=env, check=True)
    entry = next(tmp_path.glob("compiled/*-cache"))
    entry.write_bytes(entry.read_bytes()[:100])
    assert subprocess.check_output(command, env=env) == b"1.0\n"
