"""Files as people save them give the clean file's examples, or a message naming the cause."""

import csv
import io
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ameicl import InputError, Settings
from ameicl.data import cells
from ameicl.run.inputs import read_inputs

ROWS = [
    ("The café was closed, again; twice", "NA"),
    ('"Great" they said', "007"),
    ("two\nlines {here}", "None"),
    ("=SUM(A1) costs €5", "NA"),
    ("naïve but it’s fine", "007"),  # noqa: RUF001
    ("last one", "None"),
] + [(f"filler number {n}", "NA") for n in range(6)]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def read(source, dev=None, **settings):
    return read_inputs(source, dev, None, Settings(**settings)).splits


def pairs(source, **settings):
    return [(example.fields["text"], example.label) for example in read(source, **settings).rows]


def delimited(separator=",", end="\r\n", header=("text", "label"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, **options).writerows([header, *ROWS])
    return text.getvalue()


LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
SAVED = {
    "plain.csv": delimited().encode(),
    "bom.CSV": delimited().encode("utf-8-sig"),
    "windows.csv": delimited(";").encode("cp1252"),
    "unicode.txt": delimited("\t").encode("utf-16"),
    "tabs.tsv": delimited("\t", "\n").encode(),
    "pipes.csv": delimited("|", quoting=csv.QUOTE_ALL).encode(),
    "mac.csv": delimited(end="\r", quoting=csv.QUOTE_ALL).encode(),
    "declared.csv": ("sep=;\r\n" + delimited(";")).encode(),
    "title.csv": ("Tickets for May\n\n" + delimited() + ",\r\n\r\n").encode(),
    "padded title.csv": ("Tickets;\r\n;\r\n" + delimited(";")).encode(),
    "blank lines.csv": delimited(end="\r\n\r\n").encode(),
    "header.csv": delimited(header=(" Text", "LABEL ")).encode(),
    "own names.csv": delimited(header=("Ticket", "Team")).encode(),
    "lines.jsonl": (LINES + "\n\n").encode("utf-8-sig"),
    "lines.json": LINES.encode(),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "columns.json": pd.DataFrame(RECORDS).to_json().encode(),
    "index.csv": pd.DataFrame(RECORDS).to_csv().encode(),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert pairs(tmp_path / name) == ROWS


def test_spreadsheets(tmp_path):
    book = openpyxl.Workbook()
    for row in [("Tickets",), (), (None, "Text", "Label"), *((None, *row) for row in ROWS)]:
        book.active.append(row)
    book.active["B7"].data_type = "s"
    book.active["C5"].value, book.active["C5"].number_format = 7, "000"
    book.save(path := tmp_path / "book.xlsx")
    assert pairs(path) == ROWS
    for row in (("a", "b"), (1, 2)):
        (book["Other"] if "Other" in book else book.create_sheet("Other")).append(row)
    book.save(path)
    with pytest.raises(InputError, match="Sheet, Other"):
        read(path)
    assert pairs(f"{path}#Sheet") == ROWS


def test_tabs_with_quotation_marks_as_text(tmp_path):
    rows = [
        ('"opens a quote', "a"),
        ("plain", "b"),
        ('closes it"', "a"),
        ("w", "b"),
        ("x", "a"),
        ("y", "b"),
    ]
    (path := tmp_path / "raw.tsv").write_text("\n".join(map("\t".join, [("text", "label"), *rows])))
    assert pairs(path) == rows


def test_frames_and_datasets(tmp_path, monkeypatch):
    import datasets

    frame = pd.DataFrame({"text": [text for text, _ in ROWS], "label": [0, 1, None] * 4})
    words = ["bad", "good", None] * 4
    assert [label for _, label in pairs(frame, labels={0: "bad", 1: "good"})] == words
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=words[:2])}
    )
    dataset = datasets.Dataset.from_dict(
        {"text": frame.text.tolist(), "label": [0, 1, -1] * 4}, features
    )
    dataset.to_parquet(tmp_path / "owner" / "name" / "train.parquet")
    for source in (dataset, tmp_path / "owner" / "name" / "train.parquet"):
        assert [label for _, label in pairs(source)] == words
    monkeypatch.chdir(tmp_path)  # the library takes a local folder for an id
    assert [label for _, label in pairs("owner/name:train")] == words


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "one,two,three\n1,2,3\n", "'one', 'two', 'three'"),
        ("a.csv", "text,label\nfine,a\nno, quotes,b\nok,a\n", "record 1 has 3 cells"),
        ("a.csv", 'text,label\n"open,a\nb,c\n', "line 2 has a stray quotation"),
        ("a.csv", "text,text\na,b\n", "appears twice"),
        ("a.csv", "".join(f"row {n},{'ab'[n % 2]}\n" for n in range(9)), "no header row"),
        ("a.csv", "text,label\na,x\nb,x\n", "1 different labels"),
        ("a.csv", "text,category,sentiment\na,x,y\n", "both 'category' and 'sentiment'"),
        ("a.jsonl", '{"text": "a"}\n{"text": oops}\n', "line 2"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[1, 2]", "record 0 is int"),
        ("a.xlsx", "text", "cannot read"),
        ("a.parquet", "text", "cannot read"),
        ("a.pdf", "text", "ending in one of"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_another_code_page_is_not_guessed(tmp_path):
    lines = "".join(f"Почему посылка номер {n} ещё не пришла?,доставка\n" for n in range(20))
    (tmp_path / "a.csv").write_bytes(f"text,label\n{lines}".encode("cp1251"))
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(tmp_path / "a.csv")


@given(st.text("'=+-@\t\r a1.", max_size=6))
def test_guarded_cells_are_no_formulas_and_come_back(text):
    guarded = cells.guard(text)
    assert cells.unguard(guarded) == text
    assert not guarded.lstrip().startswith(("=", "@"))
