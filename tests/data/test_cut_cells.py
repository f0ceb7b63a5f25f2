"""A cell that was cut short is refused, and a valid cell with line breaks is read."""

import csv
import io
import random

import pandas as pd
import pytest

import labeldp_jax as ldp
from labeldp_jax.data import records
from labeldp_jax.data.tables import files, labels, quotes
from labeldp_jax.errors import DataError

CLASSES = ["no", "yes"]
ENDS = ["\n", "\r\n", "\r"]
ROWS = "20,a,no\n21,b,yes\n" * 6
# Each has its quote on the line given, and the word "secret" inside it.
CUT = {
    "never closed": ('age,ill,note\n1,no,a\n2,no,"cough, fe\n3,yes,secret\n', 3),
    "last row": ('age,ill,note\n1,no,a\n2,no,"secret', 3),
    "stray quote": (f'age,note,ill\n{ROWS}4,"secret, fe,yes\n{ROWS}5,mole 1",no\n', 14),
    "next row": (f'age,note,ill\n{ROWS}4,"secret, fe,yes\n5,mole 1",no\n', 14),
    "blank rows": (f'age,note,ill\n{ROWS}4,"secret,yes\n \n,\n5,mole 1",no\n', 14),
    "rest lost": ('ill,note\n\nno,"secret\nyes,mole 1"\n', 3),
    "well-formed quote": ('note,ill\na,no\n"secret,yes\n"b",no\n', 3),
    "own line": ('a,ill,b\nx,no,y\n"secret,yes,"c,no,d"\n', 3),
    "own line and a delimiter": ('a,ill,b\nx,no,y\n"secret,yes,",no,d"\n', 3),
    "label": (f'age,note,ill\n{ROWS}4,a,"ye\nsecret"\n', 14),
    "header": ('ill,"note\nyes,secret"\nno,a\n', 1),
    "title": (f'"Export\nage,note,ill\n1,secret,no\n2"\n{ROWS}', 1),
    "after a valid cell": ('note,ill\n"a\nb",no\n"secret,yes\nc",no\n', 4),
}


def read_labelled(path):
    table = files.read(path)
    labels.check_classes_apart(table, files.find(table.column_names, "ill"), CLASSES)
    return table


def write(path, text, encoding="utf8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("way", CUT)
def test_randomize_names_the_line_of_a_cut_cell(tmp_path, way, end):
    text, line = CUT[way]
    for delimiter, encoding in zip(
        ",;\t|", ["utf8", "utf-8-sig", "utf-16", "utf8"], strict=True
    ):
        saved = text.replace("\n", end).replace(",", delimiter)
        path = write(tmp_path / "a.csv", saved, encoding)
        with pytest.raises(DataError, match=f"line {line} of .*Parquet") as error:
            ldp.randomize(path, label="ill", classes=CLASSES, epsilon=0.01)
        assert "secret" not in str(error.value)


@pytest.mark.parametrize("role", ["x", "test", "public"])
def test_fit_checks_each_table(tmp_path, role):
    sound = write(tmp_path / "sound.csv", f"age,note,ill\n{ROWS}")
    tables = {"x": sound, role: write(tmp_path / "cut.csv", CUT["next row"][0])}
    method = {"method": "pate", "delta": 1e-5} if role == "public" else {}
    with pytest.raises(DataError, match=r"line 14 of .*cut\.csv"):
        ldp.fit(tables.pop("x"), "ill", classes=CLASSES, epsilon=1, **tables, **method)


def test_a_record_cannot_swallow_another_users(tmp_path):
    path = write(tmp_path / "a.csv", 'user,text\nann,"I was\nbob,a 5"\n')
    with pytest.raises(DataError, match="line 2 of"):
        records.read(path, user="user")


def test_valid_cells_with_line_breaks_are_read(tmp_path):
    path = write(tmp_path / "a.csv", 'text\n"hello\nworld"\nfine\n')
    assert records.read(path).texts == ["hello\nworld", "fine"]
    write(path, 'addr,k,y\n"12 High St, Flat 2\nLeeds, UK",1,0\nb,2,1\nb,3,1\n')
    release = ldp.randomize(path, classes=2, epsilon=1, keep_order=True)
    assert release.table["addr"][0].as_py() == "12 High St, Flat 2\nLeeds, UK"
    assert not release.table.schema.metadata


@pytest.mark.parametrize("order", [["text", "ill"], ["ill", "text"]])
def test_paragraphs_as_pandas_writes_them_are_read(tmp_path, order):
    lines = ["Dear Sir, hello", 'It was "fine"; mostly', "", "So; a, b, c", "Best, Al"]
    rng = random.Random(0)
    texts = ["\n".join(["Hi", *rng.choices(lines, k=i % 9), "Bye"]) for i in range(300)]
    frame = pd.DataFrame({"text": texts, "ill": CLASSES * 150})
    frame[order].to_csv(path := tmp_path / "a.csv", index=False)
    assert read_labelled(path)["text"].to_pylist() == texts
    assert records.read(path).texts == texts


def test_stray_quotes_that_swallow_nothing_are_read(tmp_path):
    path = write(tmp_path / "a.csv", 'a,b,ill\n"Smith, J",5" pipe,no\n"A" b,"c" ,yes\n')
    assert read_labelled(path)["b"].to_pylist() == ['5" pipe', "c "]


def random_table(rng, delimiter):
    """Returns a header and rows. Only a label spells a class, and each cell names its row."""
    width = rng.randint(2, 5)
    label = rng.randrange(width)
    endings = ["", "", "", " é", f"{delimiter} b", f"{delimiter}b", ' "b"', "\nb", '"']
    rows = [
        [
            rng.choice(CLASSES) if place == label else f"r{row}{rng.choice(endings)}"
            for place in range(width)
        ]
        for row in range(rng.randint(2, 30))
    ]
    return [["ill" if p == label else f"c{p}" for p in range(width)], *rows]


def spelt(row, delimiter, rng):
    """Quotes cells where it must, and at times elsewhere. A row of one line may have strays."""
    marks = delimiter + ('\n"' if "\n" in "".join(row) else "")
    return [
        '"' + cell.replace('"', '""') + '"'
        if any(mark in cell for mark in marks) or rng.random() < 0.03
        else cell
        for cell in row
    ]


@pytest.mark.parametrize("block_bytes", [256, quotes.BLOCK_BYTES])
def test_a_random_file_is_read_as_written_or_refused(
    tmp_path, monkeypatch, block_bytes
):
    monkeypatch.setattr(quotes, "BLOCK_BYTES", block_bytes)
    rng = random.Random(block_bytes)
    path = tmp_path / "a.csv"

    def outcome(rows, delimiter, end):
        write(path, "".join(delimiter.join(row) + end for row in rows))
        table = read_labelled(path)
        return [table.column_names, *([*row.values()] for row in table.to_pylist())]

    for _ in range(400):
        delimiter = rng.choice(",;\t|")
        end = rng.choice(ENDS)
        rows = random_table(rng, delimiter)
        saved = [spelt(row, delimiter, rng) for row in rows]
        assert outcome(saved, delimiter, end) == rows

        row = rng.randrange(len(rows))
        place = rng.randrange(len(rows[0]))
        whole = '"' + rows[row][place].replace('"', '""')
        rest = saved[row][place + 1 :] if rng.random() < 0.5 else []
        saved[row][place:] = [whole[: rng.randint(1, len(whole))], *rest]
        if row + 1 < len(rows) and rng.random() < 0.7:
            saved[min(row + rng.randint(1, 3), len(rows) - 1)][place] = 'stray"'
        try:
            parsed = outcome(saved, delimiter, end)
        except DataError:
            continue
        text = path.read_bytes().decode()
        assert parsed == [
            *csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        ]
        # A row whose label was lost may have merged with the next. No label is in a cell.
        label = parsed[0].index("ill")
        assert len(parsed) >= len(rows) - 1
        assert not any(
            name in cell
            for cells in parsed
            for cell in cells[:label] + cells[label + 1 :]
            for name in CLASSES
        )


VALID = {
    "thousands": ('text,y\n"Paid $1,000\nfor nothing",0\nGood,1\n', {"classes": 2}),
    "prose": ('text,y\n"Well, no\nthanks",no\nGood,yes\n', {"classes": CLASSES}),
    "reply": ('y,text\nno,"Is it?\nNo, sadly"\nyes,Good\n', {"classes": CLASSES}),
    "own lines": ('text,y\n"a,no\nb\nc",no\nGood,yes\n', {"classes": CLASSES}),
    "miles": ('text,y\n"Drove 12,500\nmiles",4\nGood,5\n', {"range": (1, 5)}),
    "code": (
        'a,b\n"Sure:\n```\nf(a,0)\n```",No\nc,d\n',
        {"chosen": "a", "rejected": "b"},
    ),
    "escapes": (
        'a,b\n"Hi,you\nthere",No\n"5"" pipe",d\n',
        {"chosen": "a", "rejected": "b"},
    ),
}


@pytest.mark.parametrize("way", VALID)
def test_lines_that_are_no_rows_with_labels_are_read(tmp_path, way):
    text, labels = VALID[way]
    release = ldp.randomize(write(tmp_path / "a.csv", text), epsilon=1, **labels)
    cell = max([*csv.reader(io.StringIO(text))][1], key=len)
    assert any(cell in row.values() for row in release.table.to_pylist())


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('text,y\n"cut,4.5\nmole 1",4\nGood,5\n', {"range": (1, 5)}),
        ('text,y\n"cut,$900\nmole 1",$400\nGood,$5\n', {"range": (1, 5)}),
        ('y,text\n1,"cut\n37,mole 1"\n2,Good\n', {"range": (1, 5)}),
        ('text, y\n"cut, no\nmole 1", no\nGood, yes\n', {"classes": CLASSES}),
        ('a,b\n"cut,lost\nmole 1",d\ne,f\n', {"chosen": "a", "rejected": "b"}),
        ('a,b\nc,"cut\nshort\nd,e\nf,g\nh,i\nj,1"\n', {"chosen": "a", "rejected": "b"}),
        ('y,text\nno,"Well, I\nyes,a\nno,5"\nyes, b\n', {"classes": CLASSES}),
        ('y,text\nno,"I thi\nno, a 5"\nyes, b\n', {"classes": CLASSES}),
        ('p,a,b\nq,"One\ntw,c\nr,5",d\ns,e,f\n', {"chosen": "a", "rejected": "b"}),
        ('a,b\n"cut,c\nd,e\n5",f\n"say ""hi""",g\n', {"chosen": "a", "rejected": "b"}),
        ('a,b,y\n"cut,c,a\nmole 1",d,b\ne,f,a\n', {"pair": ("a", "b")}),
    ],
)
def test_a_swallowed_number_or_preference_is_refused(tmp_path, text, labels):
    with pytest.raises(DataError, match=r"line 2 of .* swallow"):
        ldp.randomize(write(tmp_path / "a.csv", text), epsilon=1, **labels)
