"""Runs the ```sh blocks of the manual, page by page, on small made-up files."""

import dataclasses
import functools
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from labeldp_jax import cli
from labeldp_jax.app import fitting
from labeldp_jax.cli import flags, parser
from labeldp_jax.runtime import hosts

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests/reference"
ROWS = 400
WAITING = 3

# These take minutes, download Fashion-MNIST or need a cluster. They pass the checks that
# `train` makes before it spends, on made-up images. Each is named by a part of its line.
ONLY_CHECKED = {
    "methods.md": ["--effort high", "--method dp-sgd", "--method pd-sgd"],
    "pate.md": ["--method pate --epsilon", "--method pate-fm"],
    "scale.md": ["--preset cifar10", "--model wrn-28-4", "--hosts 4"],
}
# These set up an environment. Only the targets and extras that they name are checked.
INSTALLERS = ("make", "source", "pip")
# A folder with a hub's name is read in place of the hub's model.
TINY_MODELS = {
    "facebook/dinov2-small": REFERENCE / "encoders/dinov2",
    "sentence-transformers/all-MiniLM-L6-v2": REFERENCE / "encoders/bert",
    "HuggingFaceTB/SmolLM2-135M-Instruct": REFERENCE / "tiny-llama",
}


def commands(page):
    """The page's commands in order, each on one line but for a here-document."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    script = "".join(blocks).replace("\\\n", " ")
    return re.findall(r"(?m)^[^#\s](?:.*<<'END'\n(?s:.*?)\nEND$|.*)", script)


PAGES = [
    page
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "results.md" and commands(page)
]


def is_installer(command):
    return command.split()[0] in INSTALLERS


def is_only_checked(page, command):
    return any(part in command for part in ONLY_CHECKED.get(page.name, []))


def arguments(command):
    """The words after `labeldp`, which a launcher may take as one quoted word."""
    words = shlex.split(command, comments=True)
    if "labeldp" not in words:
        words = shlex.split(words[-1])
    return words[words.index("labeldp") + 1 :]


def rows(seed, count=ROWS):
    """Every column that some example names. A file takes a few of them."""
    rng = np.random.default_rng(seed)
    age = rng.integers(20, 90, count)
    is_yes = rng.random(count) < age / 110
    answer = np.where(is_yes, "yes", "no")
    ids = [f"id-{number:x}" for number in rng.integers(2**40, size=count)]
    area = rng.uniform(30, 200, count).round(1)

    def sentences():
        words = ["the", "order", "was", "late", "fine", "again", "very", "good"]
        return [" ".join(rng.choice(words, 8)) for _ in range(count)]

    return pd.DataFrame(
        {
            **dict.fromkeys(["patient", "click", "name"], ids),
            **dict.fromkeys(["ill", "bought", "churned", "smokes"], answer),
            "age": age,
            "area": area,
            "price": (2_000 * area + rng.normal(0, 30_000, count)).round(),
            "estimate": 2_000 * area,
            "old_risk": rng.random(count).round(4),
            "new_risk": (age / 110).round(4),
            "years": rng.uniform(0.5, 1, count).round(2),
            "share": rng.uniform(0.5, 2, count).round(2),
            "claims": rng.poisson(age / 100),
            "account": rng.integers(100, 120, count),
            "product": rng.integers(5, size=count),
            "winner": rng.choice(["a", "b"], count),
            **{name: sentences() for name in ("message", "a", "b")},
        }
    )


@functools.cache
def tables():
    known, new = rows(0), rows(1)
    people = ["patient", "name", "age", "area", "ill"]
    clicks = ["click", "age", "area", "bought"]
    return {
        "people.csv": known[people],
        "test.csv": new[people],
        "new.csv": new[people[:-1]],
        "visits.csv": known[people].assign(patient=np.arange(ROWS) // 2),
        "scored.csv": new[["old_risk", "new_risk", "ill"]],
        "homes.csv": known[["age", "area", "price"]],
        "new-homes.csv": new[["age", "area"]],
        "appraised.csv": known[["estimate", "price"]],
        "tickets.csv": known[["message", "account", "product", "churned"]],
        "policies.csv": known[["age", "years", "claims"]],
        "survey.csv": known[["age", "share", "smokes"]],
        "votes.csv": known[["a", "b", "winner"]],
        "pairs.jsonl": new[["a", "b"]].set_axis(["chosen", "rejected"], axis=1),
        "clicks.csv": known[clicks[:-1]],
        "outcomes.csv": known[["click", "bought"]],
        "buyers.csv": known.loc[known.bought == "yes", ["click"]],
        "week1.csv": known[clicks],
        "weeks1-2.csv": pd.concat([known, new])[clicks],
    }


def write_table(path):
    table = tables()[path.name]
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        table.to_csv(path, index=False)


def write_photos(folder, subfolders=("cat", "dog")):
    rng = np.random.default_rng(len(subfolders))
    for subfolder in subfolders:
        (folder / subfolder).mkdir(parents=True)
        for number in range(30):
            pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / subfolder / f"{number}.png")


def write_images(path, shape):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(5_000, *shape), dtype=np.uint8)
    np.savez(path, x=x, y=rng.integers(10, size=len(x)), classes=np.arange(10))


def write_votes(path):
    np.save(path, np.random.default_rng(0).multinomial(250, [0.9, 0.07, 0.03], 50))


def write_notes(path):
    path.write_text("My favourite animal is the frog\n" * 1024)


def write_inputs(script):
    """Writes into the current folder the inputs that `script` names."""
    writers = {
        **dict.fromkeys(tables(), write_table),
        "photos": write_photos,
        "new-photos": functools.partial(write_photos, subfolders=["."]),
        "cifar10.npz": functools.partial(write_images, shape=(32, 32, 3)),
        "fashion_mnist.npz": functools.partial(write_images, shape=(28, 28)),
        "votes.npy": write_votes,
        "notes.txt": write_notes,
    }
    for name in writers.keys() & script.split():
        writers[name](Path(name))
    for name, folder in TINY_MODELS.items():
        if name in script:
            Path(name).parent.mkdir()
            Path(name).symlink_to(folder)


@pytest.fixture(autouse=True)
def _in_a_folder_and_offline(tmp_path, monkeypatch, seeded_secret_keys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LABELDP_FASHION_MNIST", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def run(command):
    """Returns the exit status. `labeldp` runs in this process."""
    if command.startswith("labeldp "):
        return cli.main(arguments(command))
    assert command.startswith("python "), f"Say how to check this example: {command}"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command, shell=True, env=os.environ | {"PATH": path}
    ).returncode


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    script = [
        command
        for command in commands(page)
        if not (is_installer(command) or is_only_checked(page, command))
    ]
    write_inputs(" ".join(script))
    if page.name == "CHANGELOG.md":  # Its script reads a release that the user has.
        write_inputs("people.csv")
        export = "--data people.csv --label ill --classes no,yes --out release.csv"
        assert run(f"labeldp randomize --epsilon 1 {export}") == 0
    for command in script:
        assert run(command) == (WAITING if "--exchange" in command else 0), command


@pytest.mark.slow
def test_two_parties_finish_in_the_two_rounds_that_their_page_says():
    train, answer, *_ = commands(ROOT / "docs/two-parties.md")
    write_inputs(f"{train} {answer}")
    statuses = [run(command) for command in (train, answer, train, answer, train)]
    assert statuses == [WAITING, 0, WAITING, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part"),
    [(name, part) for name, parts in ONLY_CHECKED.items() for part in parts],
)
def test_the_examples_that_cannot_run_here_pass_the_checks(name, part, monkeypatch):
    (command,) = [line for line in commands(ROOT / "docs" / name) if part in line]
    command = command.replace("fashion_mnist", "fashion_mnist.npz")
    write_inputs(command)
    words = arguments(command)
    assert words[0] == "train"
    options = vars(parser._parser().parse_args(words))
    del options["run"], options["as_json"]

    cluster = [options.pop(field.name) for field in dataclasses.fields(flags.Hosts)]
    if any(cluster):
        monkeypatch.setattr(jax.distributed, "initialize", lambda **_: None)
        hosts.join(*cluster)
    x, y = options.pop("data"), options.pop("label")
    fitting.check(x, y, **flags.to_arguments(options))


def test_installers_name_targets_and_extras_that_exist():
    script = "\n".join(c for page in PAGES for c in commands(page) if is_installer(c))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {*",".join(re.findall(r"\[([\w,]+)\]", script)).split(",")}
    assert extras <= project["optional-dependencies"].keys()
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert {*re.findall(r"(?m)^make ([\w-]+)", script)} <= {*targets}
