"""A manifest tells its release from true labels, whatever a partner does to the table."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import labeldp_jax as ldp
from labeldp_jax import errors
from labeldp_jax.app.handover import verification
from labeldp_jax.data.tables import files, fingerprints
from labeldp_jax.methods import Manifest
from labeldp_jax.refusals import Allowed

SAMPLE = Path(__file__).parents[2] / "samples/v2-release"


def people(rows=6000):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"{i:05}" for i in rng.permutation(rows)],
            "x": rng.normal(size=rows),
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(18, 90, rows)),
            "town": rng.choice(["Ely", " Rye", "NA", "Århus"], rows),
            "member": rng.random(rows) < 0.5,
            "seen": pd.to_datetime(rng.integers(20_000, size=rows), unit="D"),
            "y": np.arange(rows) % 2,
        }
    )


def released(table, **options):
    options = {"classes": 2, "epsilon": 4, "noise_seed": 0} | options
    release = ldp.randomize(table, **options)
    return release.manifest, release.table.to_pandas()


def read(manifest, table, allow=()):
    return manifest.decode(files.read(table), Allowed.of(allow))


@pytest.fixture(scope="module")
def release():
    return released(people())


def test_a_balanced_true_table_is_refused_even_where_the_totals_agree():
    table, ties = people(600), 0
    for seed in range(40):
        manifest, _ = released(table, noise_seed=seed)
        ties += manifest.totals == (300, 300)
        with pytest.raises(errors.DataError, match="not the ones"):
            read(manifest, table)
    assert ties


@pytest.mark.parametrize(
    "part",
    [
        lambda t: t[:1500],
        lambda t: t.query("age > 70").assign(region="north"),
        lambda t: t[:3000].drop(columns="town"),
        lambda t: t[:3000].assign(x=t.x * 2),
    ],
)
def test_a_part_of_the_true_table_is_refused(release, part):
    with pytest.raises(errors.DataError, match="released with other labels"):
        ldp.fit(part(people()), manifest=release[0], id="id")


def test_rows_that_are_alike_are_counted():
    table = people()[["age", "member", "y"]]
    manifest, theirs = released(table)
    read(manifest, theirs.query("age > 50"))
    with pytest.raises(errors.DataError, match="released with other labels"):
        read(manifest, table.query("age > 50"))


@pytest.mark.parametrize("mechanism", ["subset", "laplace"])
def test_true_labels_in_the_form_of_another_release_are_refused(mechanism):
    table = people()
    manifest, theirs = released(table, mechanism=mechanism)
    read(manifest, theirs[::3])
    table["y:0"] = 1 - table.y
    table["y:1"] = table.y
    with pytest.raises(errors.DataError, match="released with other labels"):
        read(manifest, table[::3])


def as_a_spreadsheet(table, path):
    table.assign(
        id=table.id.astype(int), member=table.member.map({True: "TRUE", False: "FALSE"})
    ).to_csv(
        path,
        sep=";",
        decimal=",",
        float_format="%.9G",
        date_format="%d/%m/%Y %H:%M",
        index=False,
    )
    return path


def through_pandas(table, path):
    table.to_csv(path)
    return pd.read_csv(path).rename(columns=str.upper).iloc[::-1, ::-1]


def through_parquet(table, path):
    path = path.with_suffix(".parquet")
    table.astype({"x": "float32", "age": "Int8", "town": "category"}).to_parquet(path)
    return path


@pytest.mark.parametrize("trip", [as_a_spreadsheet, through_pandas, through_parquet])
def test_a_round_trip_changes_no_verdict(release, tmp_path, trip):
    # Without the parts' samples, any column that no longer matches is refused.
    manifest = dataclasses.replace(release[0], witnesses=release[0].witnesses[:1])
    read(manifest, trip(release[1][::2], tmp_path / "a.csv"))
    with pytest.raises(errors.DataError, match="released with other labels"):
        read(manifest, trip(people()[:3000], tmp_path / "b.csv"))


def test_one_part_that_tells_the_rows_apart_is_enough(release):
    manifest, theirs = release
    read(manifest, theirs.drop(columns="id").fillna(50))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t[["age", "y"]].assign(age=t.age + 1),
        lambda t: t[["age", "y"]].assign(age=t.age // 10 * 10)[::2],
        lambda t: t[["y"]].assign(score=t.x),
        lambda t: t.assign(id=range(len(t)), x=t.x * 2),
    ],
)
def test_a_release_with_other_features_must_be_vouched_for(change):
    manifest, theirs = released(people()[["id", "x", "age", "y"]])
    with pytest.raises(errors.DataError, match="cannot be verified"):
        read(manifest, change(theirs))
    assert read(manifest, change(theirs), ["unverified-release"])[1].all()


def test_the_row_samples_are_bounded():
    manifest, _ = released(people(), epsilon=1)
    marks, counts = manifest.witnesses[0].counts()
    assert len(marks) == counts.sum() == verification.MIN_MARKS
    assert len(manifest.to_bytes()) < 150_000


def test_a_part_is_verified_even_where_few_labels_change():
    manifest, theirs = released(people(40_000), epsilon=4.5)
    assert read(manifest, theirs[:2000])[1].all()


def test_a_cell_has_one_hash_whatever_stands_beside_it():
    cells = [
        "7",
        "+7.0",
        "-0",
        ".5",
        "5.",
        "1E3",
        "1e999",
        "1e-999",
        "inf",
        "NaN",
        None,
    ]
    alone, among_words = (
        fingerprints.of_cells(pa.chunked_array([cells + more])) for more in ([], ["a"])
    )
    np.testing.assert_array_equal(alone, among_words[:-1])
    assert len(set(among_words)) == 7


def test_a_stored_manifest_still_tells_its_release_from_the_true_table():
    manifest = Manifest.read(SAMPLE / "release.csv.manifest.json")
    assert len(read(manifest, SAMPLE / "release.csv")[0]) == manifest.rows
    with pytest.raises(errors.DataError, match="released with other labels"):
        read(manifest, SAMPLE / "data.csv")


@pytest.mark.parametrize(
    "damage", [{"marks": "zz:1"}, {"below": None}, {"columns": []}]
)
def test_damaged_row_samples_are_reported(tmp_path, damage):
    stored = json.loads((SAMPLE / "release.csv.manifest.json").read_text())
    stored["witnesses"][0] |= damage
    (tmp_path / "a").write_text(json.dumps(stored))
    with pytest.raises(errors.StorageError, match="damaged"):
        Manifest.read(tmp_path / "a")
