"""Rule 10 for every method in the registry, and for `randomize`, through every kind of input.

With the release held fixed, nothing that is published may depend on the labels, on how
they are spelt or typed, or on the order of the rows.
"""

import contextlib
import io
import pickle
import shutil
import warnings
import zlib
from pathlib import Path

import flax.ids
import numpy as np
import pandas as pd
import pytest
from helpers import hold_releases, published, watch_features
from PIL import Image

import labeldp_jax as ldp
from labeldp_jax import cli, randomness
from labeldp_jax.app.plans import registry

ROWS = 120
CLASSES = ["1", "2", "4a"]
TABLES = ("csv", "parquet", "pandas", "groups")
IMAGES = ("arrays", "folder")

# A method that is not named here runs with `USUAL` alone.
USUAL = {"epsilon": 2.0, "encoder": "whiten", "epochs": 1}
OPTIONS = {
    "auto": {"encoder": None, "epochs": None, "epsilon": 3.0},
    "staged-counts": {"encoder": None, "epochs": None},
    "alibi": {"encoder": "standardize"},
    "label-sums": {"delta": 1e-5, "validation_fraction": 0.1},
    # With so large an epsilon, these few rows get all the stages.
    "staged-sums": {"encoder": None, "epochs": None, "epsilon": 24.0},
    "two-part": {"encoder": None, "epochs": None, "epsilon": 8.0},
    "pate": {"delta": 1e-5, "validation_fraction": 0.1},
    "pate-fm": {
        "epochs": None,
        "steps": 2,
        "teacher_steps": 1,
        "teachers": 3,
        "batch_size": 4,
    },
    "dp-sgd": {"delta": 1e-5, "protect": "label", "noise_multiplier": 20.0},
    "pd-sgd": {"epsilon": None, "encoder": "bytes", "sigma": 1.0, "gamma": 1e9},
    "none": {"epsilon": None},
}
KINDS = {"pate-fm": IMAGES, "pd-sgd": IMAGES, "dp-sgd": (*TABLES[:3], *IMAGES)}

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(ROWS, 8, 8), dtype=np.uint8)
FEATURES = pd.DataFrame(
    {
        "size": RNG.normal(size=ROWS).round(3),
        "rounded": (0.4 * RNG.normal(size=ROWS)).round(),  # It has both zeros.
        "gaps": np.where(
            RNG.random(ROWS) < 0.1, np.nan, RNG.normal(size=ROWS).round(2)
        ),
        "town": RNG.choice(["Ulm", "Bonn", "Köln"], ROWS),
        "note": [" ".join(RNG.choice([*"abcdefgh"], 4)) for _ in range(ROWS)],
        "shop": [f"s{n}" for n in RNG.integers(90, size=ROWS)],
        "code": 10**10 + RNG.integers(4, size=ROWS),
    }
)
PERSON = RNG.permutation(ROWS) // 3
SPELLINGS = ([" 1", "1.0", "01"], ["2 ", "2.00", "2"], ["4A", " 4a", "4a"])


def options_of(method, **more):
    options = (
        USUAL | OPTIONS.get(method, {}) | {"method": method, "noise_seed": 0} | more
    )
    return {name: value for name, value in options.items() if value is not None}


def about_labels(method):
    """Returns the arguments that say what the method's labels are."""
    has_classes = "classes" in registry.METHODS[method].kinds
    return {"classes": CLASSES} if has_classes else {"range": (0, 3)}


def secrets(name, *, are_numbers=False):
    """Yields labels as a user might hold them, each with an order of the rows."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if are_numbers:  # None, some and all of them are clipped.
        yield pd.Series(rng.uniform(0, 3, ROWS).round(2)), np.arange(ROWS)
        spelt = pd.Series(rng.choice(["-0", " 1e0", "$2.50", "17"], ROWS))
        yield spelt.astype("category"), np.argsort(spelt.to_numpy())
        yield pd.Series(rng.integers(4, 9, ROWS), dtype="int16"), rng.permutation(ROWS)
        return
    yield pd.Series(rng.choice(CLASSES, ROWS)), np.arange(ROWS)
    labels = rng.choice(3, ROWS, p=[0.7, 0.2, 0.1])
    spelt = pd.Series([rng.choice(SPELLINGS[label]) for label in labels])
    yield spelt.astype("category"), np.argsort(labels, kind="stable")
    # Without a "4a", a reader makes the column numeric.
    numbers = pd.Series(
        rng.integers(1, 3, ROWS), dtype=rng.choice(["int16", "float64"])
    )
    yield numbers, rng.permutation(ROWS)


def table_of(labels, order):
    table = FEATURES.assign(ill=labels).iloc[order]
    return table.assign(town=pd.Categorical(table.town, table.town.unique()))


def source_of(kind, labels, order):
    """Returns the arguments of `fit` that give it the data."""
    table, texts = table_of(labels, order), labels.astype(str).to_numpy(str)[order]
    if kind == "arrays":
        return {"x": PIXELS[order], "y": texts}
    if kind == "folder":
        for place, (row, label) in enumerate(zip(order, texts, strict=True)):
            (folder := Path("images", label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(PIXELS[row]).save(folder / f"{place:03}.png")
        return {"x": "images"}
    if kind == "groups":
        grouping = {"group": PERSON[order], "max_rows_per_group": 2}
        return {"x": table.drop(columns="ill"), "y": texts, **grouping}
    if kind == "csv":
        table.to_csv("table.csv", index=False)
    if kind == "parquet":
        table.to_parquet("table.parquet")
    return {"x": table if kind == "pandas" else f"table.{kind}", "y": "ill"}


@contextlib.contextmanager
def observed(folder):
    """Runs in an empty `folder`, and fills the dictionary with what was said there."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    seen, output = {}, io.StringIO()
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", ldp.errors.PrivacyWarning)
        yield seen
    seen["output"] = output.getvalue()
    seen["warnings"] = [
        str(w.message) for w in caught if w.category.__module__ == ldp.errors.__name__
    ]


class Pickler(pickle.Pickler):
    """Leaves out the serial number that flax gives each module of a process."""

    def persistent_id(self, value):
        return "module" if isinstance(value, flax.ids.FlaxId) else None


def pickled(value):
    """Pickles without the memo, which records which equal strings Python happens to share."""
    pickler = Pickler(content := io.BytesIO())
    pickler.fast = True
    pickler.dump(value)
    return content.getvalue()


def command(name, **options):
    options |= {
        flag: ",".join(map(str, options[flag]))
        for flag in options.keys() & {"classes", "range"}
    }
    flags = [f"--{flag.replace('_', '-')}={value}" for flag, value in options.items()]
    assert cli.main([name, *flags]) == 0


def train(folder, method, kind, labels, order):
    """Files go through the command, and data in memory through the estimator."""
    with observed(folder) as seen:
        options = options_of(method, out="run") | source_of(kind, labels, order)
        x, y = options.pop("x"), options.pop("y", None)
        if isinstance(x, str):
            options |= about_labels(method) | ({"label": y} if y else {})
            command("train", data=x, **options)
        else:
            own = {
                n: options.pop(n, None)
                for n in ("method", "epsilon", "delta", "noise_seed")
            }
            about = about_labels(method)
            kind = ldp.LabelDPRegressor if "range" in about else ldp.LabelDPClassifier
            model = kind(**about, **own, options=options).fit(x, y)
            model.result_.report["seconds"] = None
            seen["pickles"] = pickled(model), pickled(model.result_)
        seen["files"] = published(Path("run"))
    return seen


def cases():
    """`auto` meets every kind of input, and each other method one, in turn."""
    for number, method in enumerate(registry.METHODS):
        kinds = KINDS.get(method, TABLES + IMAGES)
        for kind in kinds if method == "auto" else [kinds[number % len(kinds)]]:
            yield method, kind


@pytest.fixture(autouse=True)
def _leave_the_process_alone(monkeypatch):
    monkeypatch.setattr(ldp, "setup", lambda: None)


@pytest.mark.parametrize(("method", "kind"), [*cases()])
def test_training_publishes_only_its_release(tmp_path, monkeypatch, method, kind):
    hold_releases(monkeypatch)
    first, *others = (
        train(tmp_path / "a", method, kind, *secret)
        for secret in secrets(
            method + kind, are_numbers="range" in about_labels(method)
        )
    )
    if method == "none":  # It has no release, so it shows that a leak would be seen.
        assert all(other["files"] != first["files"] for other in others)
    else:
        assert others == [first] * len(others)


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("mechanism", [*ldp.mechanisms.PURE, "unbiased"])
def test_randomize_publishes_only_its_release(tmp_path, monkeypatch, mechanism, kind):
    """The shuffle is held fixed too: it is what hides the order of the rows."""
    randomized, draw = ldp.mechanisms.randomize_rows, randomness.permutation
    seen = []
    about = about_labels("rr" if mechanism in ldp.mechanisms.PURE else mechanism)
    for labels, order in secrets(mechanism + kind, are_numbers="range" in about):
        places = np.argsort(order)

        def release(rule, key, given, order=order):
            fixed = randomized(rule, key, np.arange(ROWS) % 3)
            return fixed[order] if len(given) == ROWS else fixed[: len(given)]

        monkeypatch.setattr(ldp.mechanisms, "randomize_rows", release)
        monkeypatch.setattr(randomness, "permutation", lambda *a, p=places: p[draw(*a)])
        options = {
            "epsilon": 1.0,
            "mechanism": mechanism,
            "noise_seed": 0,
            "label": "ill",
            **about,
        }
        with observed(tmp_path / "a") as found:
            source = source_of("pandas" if kind == "groups" else kind, labels, order)[
                "x"
            ]
            if kind == "groups":
                source = source.assign(person=PERSON[order])
                options |= {"group": "person", "max_rows_per_group": 3}
            if isinstance(source, str):
                command("randomize", data=source, out=f"out/release.{kind}", **options)
                found["files"] = {p.name: p.read_bytes() for p in Path("out").iterdir()}
            else:
                found["pickle"] = pickled(ldp.randomize(source, **options))
        seen.append(found)
    assert seen == [seen[0]] * len(seen)


@pytest.mark.parametrize("kind", [*TABLES, *IMAGES])
def test_evaluate_publishes_only_its_release(tmp_path, monkeypatch, kind):
    options = options_of("rr", encoder="standardize", classes=CLASSES)
    x = FEATURES if kind in TABLES else PIXELS
    ldp.fit(x, np.resize(CLASSES, ROWS), **options).save(run := tmp_path / "run")
    hold_releases(monkeypatch)
    seen = []
    for labels, order in secrets(kind):
        with observed(tmp_path / "a") as found:
            source = source_of(kind, labels, order) | {"epsilon": 1, "out": "out"}
            if kind == "groups":  # Which rows a cap leaves out is secret and random.
                source["max_rows_per_group"] = 3
            if isinstance(source["x"], str):
                named = {"data": source.pop("x"), "label": source.pop("y", None)}
                flags = [f"--{n}={v}" for n, v in (source | named).items() if v]
                assert cli.main(["evaluate", str(run), *flags]) == 0
            else:
                found["pickle"] = pickled(ldp.evaluate(run, **source))
            found["files"] = {p.name: p.read_bytes() for p in Path("out").iterdir()}
        seen.append(found)
    assert seen == [seen[0]] * len(seen)


@pytest.mark.parametrize("about", [{"classes": CLASSES}, {"range": (0, 3)}], ids=str)
def test_two_parties_pass_only_bags_and_releases(tmp_path, monkeypatch, about):
    drawn, draw = {}, ldp.PrivateLabels._draw
    monkeypatch.setattr(
        ldp.PrivateLabels,
        "_draw",
        lambda self, name, *how: drawn.setdefault(name, draw(self, name, *how)),
    )
    named = FEATURES[["size", "town"]].assign(id=[f"r{n}" for n in range(ROWS)])
    agreed, seen = {"id": "id", "noise_seed": 0, **about}, []
    for labels, order in secrets("two parties", are_numbers="range" in about):
        held = named[["id"]].assign(ill=labels).iloc[order]
        with observed(tmp_path / "a") as found:
            while not Path("out").exists():
                try:
                    x = named.iloc[order[::-1]]
                    ldp.fit(x, epsilon=24.0, exchange="post", out="out", **agreed)
                except ldp.errors.WaitingError:
                    ldp.answer(
                        "post", held, "ill", ledger="ledger", budget=24, **agreed
                    )
            found["post"] = {p.name: p.read_bytes() for p in Path("post").iterdir()}
            found["files"] = published(Path("out"))
        seen.append(found)
    assert seen == [seen[0]] * len(seen) and len(seen[0]["post"]) >= 4


PROTECT_RECORDS = [
    m for m, entry in registry.METHODS.items() if entry.accepts("public")
]
FOR_RECORDS = {"protect": None, "validation_fraction": None}


def changed_tables(table):
    """Yields the table with its first record replaced, as pandas would then hold it."""
    for record in (
        {"size": 1e9, "town": "Nowhere", "code": 7, "ill": "2"},
        {"size": None, "rounded": None, "gaps": None, "town": None, "code": None},
        {"code": 0.5, "town": 'a "b";c\td'},
        {"size": "1,5", "code": "n/a"},
    ):
        rows = table.to_dict("records")
        yield pd.DataFrame([rows[0] | record, *rows[1:]])


def private_sources(kind):
    """Yields the arguments of `fit` for data that differ in their first record."""
    labels = np.resize(CLASSES, ROWS)
    if kind == "folder":
        images = [
            PIXELS[1],
            np.zeros((900, 700, 3), np.uint8),
            np.zeros((1, 1, 4), np.uint8),
        ]
        for pixels in (PIXELS[0], *images):
            source = source_of(kind, pd.Series(labels), np.arange(ROWS))
            Image.fromarray(pixels).save("images/1/000.png")
            # The pool has a quarter of the rows, and with `PIXELS[0]` one more.
            pool = PIXELS[[0, *range(2, ROWS // 4 + 2)]]
            yield source | {"public": pool, "allow": ["public-overlap"]}
        return
    table = FEATURES.assign(ill=labels)
    for data in (table, *changed_tables(table)):
        data.to_csv("table.csv", index=False)
        yield {
            "x": "table.csv" if kind == "csv" else data,
            "y": "ill",
            "public": FEATURES.assign(size=FEATURES["size"] + 10),
            "categorical": ["code"],
        }


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        (method, kind)
        for method in PROTECT_RECORDS
        for kind in (("folder",) if KINDS.get(method) == IMAGES else ("csv", "pandas"))
    ],
)
def test_one_record_changes_no_other_and_nothing_published(
    tmp_path, monkeypatch, method, kind
):
    hold_releases(monkeypatch)
    features, seen = watch_features(monkeypatch), []
    monkeypatch.chdir(tmp_path)
    for source in private_sources(kind):
        if isinstance(source["x"], str):
            source["x"] = tmp_path / source["x"]
        try:
            with observed(tmp_path / "a") as found:
                options = options_of(method, **FOR_RECORDS)
                result = ldp.fit(**source, classes=CLASSES, out="run", **options)
                found["files"] = {p.name: p.read_bytes() for p in Path("run").iterdir()}
                found["pickle"] = pickled(result)
        except ldp.errors.DataError:
            continue  # A malformed record may be refused, before anything is published.
        seen.append(found)
    assert len(seen) >= 4 and seen == [seen[0]] * len(seen)
    for changed in features[1:]:
        np.testing.assert_array_equal(changed[1:], features[0][1:])
        assert (changed[0] != features[0][0]).any()


@pytest.mark.parametrize(
    ("method", "kind"), [case for case in dict(cases()).items() if case[0] != "none"]
)
@pytest.mark.filterwarnings("ignore:This model tells only")
def test_a_resume_draws_nothing(tmp_path, monkeypatch, method, kind):
    """The noise is secret here, so a second draw would change the model."""
    monkeypatch.chdir(tmp_path)
    about = about_labels(method)
    secret = next(secrets(method + kind, are_numbers="range" in about))
    options = options_of(method, noise_seed=None, out="run") | about
    options |= source_of(kind, *secret)
    ldp.fit(**options)
    before = published(Path("run"))
    shutil.rmtree("run")
    for pattern in ("checkpoint*", "student*", "teachers-*"):
        for path in Path("run.private").glob(pattern):
            path.unlink()
    ldp.fit(**options)
    assert published(Path("run")) == before
