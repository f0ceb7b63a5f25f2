"""Decimal marks, currencies, percents, zones and lists: each is read rightly, or refused."""

import datetime
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from openpyxl.chart import BarChart
from pyarrow import parquet

import labeldp_jax as ldp
from labeldp_jax import cli
from labeldp_jax.data.label_readers import NumberReader
from labeldp_jax.data.tables import cells, files
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError, DataWarning, SettingsError

pytestmark = pytest.mark.filterwarnings("error::labeldp_jax.errors.DataWarning")


@pytest.fixture
def table_of(tmp_path):
    def save(column, delimiter=",", **options):
        lines = (f'{row}{delimiter}"{cell}"' for row, cell in enumerate(column))
        (path := tmp_path / "a.csv").write_text(
            "\n".join([f"z{delimiter}a", *lines]), "utf8"
        )
        return files.read(path, **options)

    return save


def labels(table, high=1e6):
    space = NumberReader.of((0, high))
    return space.unscaled(
        space.encode_cells(table, "a", allow_empty=False).astype(float)
    )


def fitted(table, **options):
    return Schema.fit(table, ignore=[], **options)


def read(schema, table):
    return schema.features(table)[:, 0]


@pytest.mark.parametrize(
    ("column", "delimiter", "values"),
    [
        (["$376,974", "£5"], ",", [376_974, 5]),
        (["$376,974", "$5"], ";", [376_974, 5]),
        (["376974 EUR", "EUR 5"], ",", [376_974, 5]),
        (["376.974", "5"], ",", [376.974, 5]),
        (["376,974", "5"], ";", [376.974, 5]),
        (["376.974", "12.5"], "\t", [376.974, 12.5]),
        (["376.974 €", "12,50 €"], ";", [376_974, 12.5]),
        (["376,974", "1,200.5"], ",", [376_974, 1200.5]),
        (["12,5", "12.5"], ",", [12.5, 12.5]),
    ],
)
def test_labels_with_one_reading(table_of, column, delimiter, values):
    np.testing.assert_allclose(labels(table_of(column, delimiter)), values, 1e-6)


@pytest.mark.parametrize(
    ("column", "delimiter"),
    [
        (["376.974 €", "950 €"], "\t"),
        (["376.974 €", "950 €"], ","),
        (["376.974", "285.590,50"], "\t"),
        (["376.974", "285.590,50"], ","),
        (["376.974", "285.590"], ";"),
        (["376.974", "12.5"], ";"),
    ],
)
def test_labels_with_two_readings_need_the_mark(table_of, column, delimiter):
    with pytest.raises(DataError, match=r"row 1 .* --decimal"):
        labels(table_of(column, delimiter))
    for mark, value in ((",", 376_974), (".", 376.974)):
        first = labels(table_of(column, delimiter, decimal=mark))[0]
        assert first == pytest.approx(value)


def test_the_public_range_rules_a_reading_out(table_of):
    assert labels(table_of(["3.125", "2"], "\t"), 10) == pytest.approx([3.125, 2])
    with pytest.raises(DataError, match="--decimal"):
        labels(table_of(["25,000", "1,200.50"]), 1000)


def test_no_label_changes_the_number_that_another_gets(table_of):
    others = ["1", "1.5", "1,5", "1.234", "1,234", "$1,234", "1.234,5", "5 €", "5 USD"]
    for delimiter in ",;\t":
        for cell in ("2.345", "2,345", "2.345 €", "$2,345"):
            values = set()
            for other in others:
                try:
                    values.add(labels(table_of([cell, other], delimiter))[0])
                except DataError:
                    continue
            assert len(values) <= 1


@pytest.mark.parametrize(
    ("column", "high", "cause"),
    [
        (["5 EUR", "6 USD"], 10, "'eur', 'usd'"),
        (["5k", "6k"], 1e4, "no number"),
        (["12%", "15%"], 100, "--range 0,1"),
        (["2%", "5%"], 10, "--range 0,1"),
        (["12%", "15"], 1, "12%, which is 0.12"),
    ],
)
def test_labels_on_two_scales_are_refused(table_of, column, high, cause):
    with pytest.raises(DataError, match=cause):
        labels(table_of(column), high)


def test_a_percent_is_a_fraction(table_of):
    assert labels(table_of(["12%", "0.5", "7,5 %"]), 1) == pytest.approx(
        [0.12, 0.5, 0.075]
    )
    percents, points = ["12%", "40%"], ["12", "40"]
    assert read(fitted(table_of(percents)), table_of(["0.3"])) == pytest.approx([0.3])
    for trained, new in ((percents, points), (points, percents)):
        with pytest.raises(DataError, match=r"12%, which is 0\.12"):
            read(fitted(table_of(trained)), table_of(new))
    earlier = fitted(table_of(percents), rules=2)
    assert read(earlier, table_of(percents)).tolist() == [12, 40]


def test_only_a_cell_with_two_readings_follows_training(table_of, tmp_path):
    schema = fitted(table_of(["38,5", "1.200"], ";"))
    assert read(schema, table_of(["38.5", "7"])).tolist() == [38.5, 7]
    assert read(schema, table_of(["1.250"])).tolist() == [1250]
    with pytest.raises(DataError, match=r"'38\.5' .* '1\.250' .* --decimal"):
        read(schema, table_of(["38.5", "1.250"]))
    assert read(schema, table_of(["38.5", "1.250"], decimal=".")).tolist() == [
        38.5,
        1.25,
    ]


def test_a_typed_number_has_one_reading(table_of, tmp_path):
    schema = fitted(table_of(["38,5", "1.200"], ";"))

    def sources(column):
        rows = [{"z": 0, "a": cell} for cell in column]
        (lines := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        book = openpyxl.Workbook()
        for row in [rows[0], *(row.values() for row in rows)]:
            book.active.append([*row])
        book.save(sheet := tmp_path / "a.xlsx")
        return lines, sheet, rows

    for source in sources([1.125, "2,5"]):
        assert read(schema, files.read(source)).tolist() == [1.125, 2.5]
        assert labels(files.read(source, decimal=",")) == pytest.approx([1.125, 2.5])
    for source in sources(["376.974", "950"]):
        with pytest.raises(DataError, match="--decimal"):
            labels(files.read(source))
    for text in ("1.125", "1.125 EUR", "\u22121\uff0e125"):
        for source in sources([1.125, text]):
            with pytest.raises(DataError, match="both numbers and text"):
                labels(files.read(source, decimal=","))


@pytest.mark.parametrize("column", [["376.974 €", "285.590 €"], ["1.200", "950"]])
def test_a_feature_that_may_have_points_between_thousands_needs_the_mark(
    table_of, column
):
    with pytest.raises(DataError, match="--decimal"):
        fitted(table_of(column, "\t"))
    table = table_of(column, "\t", decimal=",")
    assert read(fitted(table), table).min() >= 950


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.PrivacyWarning")
def test_every_command_takes_the_mark(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    areas = np.random.default_rng(0).integers(50, 200, 300)
    prices = 2000 * areas + np.random.default_rng(1).integers(10**5, size=300)
    lines = [
        f"{a}\t{p:,} €".replace(",", ".") for a, p in zip(areas, prices, strict=True)
    ]
    (tmp_path / "a.tsv").write_text("\n".join(["area\ty", *lines]), "utf8")
    common = "--data a.tsv --range 0,500000 --epsilon 50 --noise-seed 0"
    for line in (
        f"train {common} --out run",
        f"evaluate run {common}",
        f"randomize {common} --out b.csv",
    ):
        assert cli.main(line.split()) == 2
        assert "--decimal" in capsys.readouterr().err
        assert cli.main([*line.split(), "--decimal", ","]) == 0
    (tmp_path / "new.csv").write_text('area\n"100,000"\n')
    line = "predict run --data new.csv --decimal , --out p.csv"
    assert cli.main(line.split()) == 0
    assert float(files.read("p.csv")[0][0].as_py()) == pytest.approx(250_000, rel=0.1)
    with pytest.raises(SettingsError, match="decimal mark"):
        files.read("new.csv", decimal=";")


ZONED, LOCAL = ["2024-01-02T08:00+02:00", "2024-01-03 09:00Z"], ["2024-01-02 08:00"] * 2


@pytest.mark.parametrize(
    ("trained", "new"), [(ZONED, LOCAL), (LOCAL, ZONED), (ZONED + LOCAL,) * 2]
)
def test_times_with_and_without_a_zone_do_not_mix(table_of, trained, new):
    with pytest.raises(DataError, match="a zone or an offset"):
        read(fitted(table_of(trained)), table_of(new))
    assert len(read(fitted(table_of(trained)), table_of(["2024-01-02"]))) == 1


@pytest.mark.parametrize(
    ("cell", "iso"),
    [
        ("2024-03-01t23:30:15.25z", "2024-03-01T23:30:15Z"),
        ("2024-03-01 00:30+05:30", "2024-03-01T00:30+05:30"),
        ("2024-03-01 20:00:00 -0800", "2024-03-01T20:00-08:00"),
        ("2024-03-01 20:00:00+02", "2024-03-01T20:00+02:00"),
        ("3/1/2024 12:05 am", "2024-03-01T00:05Z"),
        ("mar 1, 2024, 1:05:09 pm utc", "2024-03-01T13:05:09Z"),
    ],
)
def test_times_need_no_more_than_the_strptime_of_windows(monkeypatch, cell, iso):
    strptime = pc.strptime

    def lacking(text, form, *arguments, **options):
        assert not any(mark in form for mark in ("%z", "%p", "%I"))
        return strptime(text, form, *arguments, **options)

    monkeypatch.setattr(pc, "strptime", lacking)
    read = cells.dates(pa.array([cell, "2024-03-01 25:00"]), "month-first")
    assert read[0] == datetime.datetime.fromisoformat(iso).timestamp()
    assert np.isnan(read[1])


def test_lists_of_numbers_in_any_spelling(table_of):
    column = [
        "[0.5, 1]",
        "[ 5.e-01\n 1.e+00]",
        "[[np.float32(0.5)], [1.0]]",
        "[]",
        "NA",
    ]
    table = table_of([*column, "[2, null]"])
    with pytest.warns(DataWarning, match="1 of the 6 cells .* count as 0"):
        x = fitted(table).features(table)[:, :3]
    assert x.tolist() == [[0.5, 1, 0]] * 3 + [[0, 0, 1]] * 2 + [[2, 0, 0]]
    matrix = np.arange(6.0).reshape(3, 2)
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(matrix)
    for source in ({"a": matrix}, pa.table({"a": tensor})):
        table = files.read(source)
        assert fitted(table).features(table).tolist() == matrix.tolist()


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ("[0.5]", "Row 3 .* list of 1 numbers"),
        ("failed", "Row 3 .* not a list"),
        ("[0.5 ... 1.5]", "cut short"),
    ],
)
def test_a_list_that_does_not_fit_is_named(table_of, odd, cause):
    with pytest.raises(DataError, match=cause):
        fitted(table_of(["[0.5, 1]", "[1.5, 1]", odd]))


def test_lists_of_ids_and_text_in_brackets_are_no_vectors(table_of):
    for column in (["[1, 2]", "[3]"], ["[1] Smith", "[2] Jones"]):
        assert fitted(table_of(column * 2)).readings["a"] == "category"


def test_text_without_spaces_is_text_and_names_are_not(table_of):
    rng = np.random.default_rng(0)
    reviews = ["".join(rng.choice([*"这个东西很好不太行"], 12)) for _ in range(40)]
    assert fitted(table_of([*reviews, reviews[0]])).fields[0].kind == "text"
    assert (
        fitted(table_of([r[:3] for r in reviews] + [reviews[0][:3]] * 60))
        .fields[0]
        .kind
        == "category"
    )


def workbook(path, stray=None):
    book = openpyxl.Workbook()
    for row in [["a", "y"], *([n, n % 2] for n in range(50))]:
        book.active.append(row)
    if stray:
        book.active[stray] = " "
    book.create_chartsheet("Chart", 0).add_chart(BarChart())
    book.save(path)
    return path


def test_a_chart_is_passed_over_and_a_stray_cell_adds_nothing(tmp_path):
    clean = files.read(workbook(tmp_path / "a.xlsx"))
    assert clean.shape == (50, 2)
    assert (
        files.read(workbook(tmp_path / "b.xlsx", "AB900"), keep_empty_rows=True)
        == clean
    )


@pytest.mark.parametrize(
    ("stray", "place"),
    [("XFD3", "row 3 and column 16,384"), ("AN1000000", "row 1,000,000 and column 40")],
)
def test_a_far_cell_is_named(tmp_path, stray, place):
    with pytest.raises(DataError, match=place):
        files.read(workbook(tmp_path / "a.xlsx", stray))


@pytest.mark.parametrize("name", ["{}-00000-of-00001.parquet", "data/{}/k=1/0.parquet"])
def test_parts_that_are_named_as_splits_are_told_apart(tmp_path, name):
    def write(split, values):
        (path := tmp_path / name.format(split)).parent.mkdir(
            parents=True, exist_ok=True
        )
        parquet.write_table(pa.table({"a": values, "y": [0] * len(values)}), path)

    write("train", [1, 2])
    assert ldp.data.read(tmp_path).test is None
    write("test", [3])
    dataset = ldp.data.read(tmp_path)
    assert [s.x["a"].to_pylist() for s in (dataset.train, dataset.test)] == [
        [1, 2],
        [3],
    ]
    with pytest.raises(DataError, match="the splits 'train', 'test'"):
        ldp.randomize(tmp_path, classes=2, epsilon=1)
    write("validation", [4])
    with pytest.warns(DataWarning, match="validation"):
        assert ldp.data.read(tmp_path).test == dataset.test
