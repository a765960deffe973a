"""Files as people save them give the clean file's examples, or a message naming the cause."""

import csv
import io
import json
import tracemalloc
import zipfile
from itertools import repeat

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ameicl import InputError, Settings
from ameicl.data import cells, limits
from ameicl.data.table import read_table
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
    "semicolons.csv": delimited(";").encode(),
    "commas.txt": delimited(header=("Anliegen", "Gruppe")).encode(),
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
    "fenced.csv": f"```csv\n{delimited()}```\n".encode(),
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
    notes = book.create_sheet("Read me", 0)
    notes["A1"], notes["A2"] = "Label each ticket.", "Ask if unsure."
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


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Почему посылка ещё не пришла?", "cp1251"),
        ("Přišla mi špatná částka", "cp1250"),
        ("Paczka się spóźnia", "cp1250"),
        ("Ürün k\u0131r\u0131k geldi", "cp1254"),
        ("A devolução não chegou à mão", "windows-1252"),
        ("Le café est fermé", "mac_roman"),
        ("Mañana será", "latin-1"),
        ("荷物が届きません", "shift_jis"),
        ("no mark", "utf-16-le"),
    ],
)
def test_a_code_page_is_named_and_never_guessed(text, encoding, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(f"text,label\n{text},x\n".encode(encoding))
    with pytest.raises(InputError, match="--encoding cp1252"):
        read_table(path, "pool")
    assert read_table(path, "pool", encoding).texts("text") == [text]


def test_plain_windows_text_needs_no_option_and_unicode_ignores_it(tmp_path):
    text = "The café\u2019s “Grüße” card costs €5 or £4…"
    for saved, named in (("cp1252", None), ("utf-8", "cp1250"), ("utf-16", "cp1252")):
        (path := tmp_path / "a.csv").write_bytes(f"text,label\n{text},x\n".encode(saved))
        assert read_table(path, "pool", named).texts("text") == [text]
    with pytest.raises(InputError, match="klingon is unknown"):
        read_table(path, "pool", "klingon")


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_utf_8_is_read_as_utf_8(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_bytes(json.dumps({"text": text}, ensure_ascii=False).encode())
    assert read_table(path, "pool").records == [{"text": text}]


HEADER = ("text", "label")
CLEAN = [(f"The order number {n} is late.", ("post", "shop", "bank")[n // 4]) for n in range(12)]
UNTIDY = {
    "total": ([HEADER, *CLEAN, (), ("Total", 12)], {"total": 1}),
    "bare count": ([HEADER, *CLEAN, (None, 12)], {"total": 1}),
    "formula": ([HEADER, *CLEAN, ("Grand total:", "=COUNTA(B2:B13)")], {"total": 1}),
    "subtotals": ([HEADER, *CLEAN[:4], ("Subtotal", 4), *CLEAN[4:], ("Subtotal", 8)], {"total": 2}),
    "footer": ([HEADER, *CLEAN, (), ("Exported by", "the help desk")], {"footer": 1}),
    "title": ([("Late orders", "Spring"), HEADER, *CLEAN], {"title": 1}),
    "own names": ([("Stand:", "Mai 2024"), ("Anliegen", "Gruppe"), *CLEAN], {"title": 1}),
    "gap": ([("Kundendienst", "Mai"), (), ("Anliegen", "Gruppe"), *CLEAN], {"title": 1}),
    "joined": ([HEADER, *CLEAN[:5], ("Text", "Label"), *CLEAN[5:]], {"repeated header": 1}),
    "notes": ([(*HEADER, None, "Ask first"), (*CLEAN[0], None, None, "ok?"), *CLEAN[1:]], {}),
}


def save(path, rows):
    if path.suffix == ".csv":
        width = max(map(len, rows))
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([*row, *[None] * (width - len(row))] for row in rows)
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("kind", UNTIDY)
def test_rows_that_are_not_data_are_counted(kind, suffix, tmp_path):
    rows, skipped = UNTIDY[kind]
    table = read_table(save(tmp_path / f"a.{suffix}", rows), "pool")
    assert [tuple(r.values()) for r in table.records] == CLEAN
    assert table.skipped == skipped


def test_row_numbers_count_skipped_rows(tmp_path):
    path = save(tmp_path / "a.csv", UNTIDY["joined"][0])
    table = read_table(path, "pool")
    assert pd.read_csv(path).text[list(table.row_numbers)].tolist() == table.texts("text")


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *((f"review {n}", n % 2) for n in range(9)), ("total", 1), ("Total rubbish", 0)],
        [("field", "value"), *((("total", "tax")[n % 2], n + 0.5) for n in range(9))],
        [("id", "text"), *((n, f"review {n}") for n in range(9)), (9, "total rubbish")],
        [("Anliegen", "Gruppe"), ("hallo", "question"), *CLEAN, (), CLEAN[0]],
    ],
)
def test_data_that_resembles_a_total_or_a_header_stays(rows, tmp_path):
    table = read_table(save(tmp_path / "a.csv", rows), "pool")
    assert (len(table.records), table.skipped) == (len(rows) - 1, {})


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_error_cells_are_empty(suffix, tmp_path):
    rows = [HEADER, ("one", "#N/A"), ("two", "#REF!"), ("three", "N/A"), ("four", "#1")]
    labels = read_table(save(tmp_path / f"a.{suffix}", rows), "pool").texts("label")
    assert labels == ["", "", "N/A", "#1"]


def test_a_merged_cell_holds_for_its_rows(tmp_path):
    book = openpyxl.load_workbook(path := save(tmp_path / "a.xlsx", [("Late",), HEADER, *CLEAN]))
    for cells_ in ("A1:B1", "B3:B6", "B7:B10", "B11:B14"):
        book.active.merge_cells(cells_)
    book.save(path)
    assert pairs(path) == CLEAN


@pytest.mark.parametrize(
    "rows",
    [
        [(n % 3, f"Headline {n}", f"Story {n}") for n in range(9)],
        [("src", n % 2, "*" * (n % 2), f"Sentence {n}") for n in range(9)],
        [(f"Which is {n}?", n, n, n + 2, n + 3, "ABCD"[n % 4]) for n in range(9)],
        [("This one is unlike the others.", "rare"), *CLEAN],
        [(text,) for text, _ in CLEAN],
    ],
)
def test_a_missing_header_is_named(rows, tmp_path):
    with pytest.raises(InputError, match=r"no header row.*add a first row"):
        read_table(save(tmp_path / "a.csv", rows), "pool")


def test_fasttext_lines(tmp_path):
    (path := tmp_path / "a.txt").write_text("".join(f"__label__{y} {x}\n" for x, y in CLEAN))
    assert pairs(path) == CLEAN


def _many_rows(path, count):
    if path.suffix == ".parquet":
        pd.DataFrame({"text": ["a"] * count}).to_parquet(path)
    elif path.suffix == ".xlsx":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/worksheets/sheet1.xml", "<row><c><v>1</v></c></row>" * count)
    else:
        line = "a text,b\n" if path.suffix == ".csv" else '{"text": "a"}\n'
        path.write_text(line * count)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_too_many_rows_are_refused_unread(suffix, tmp_path, monkeypatch):
    import pyarrow.dataset  # noqa: F401  (its import is not part of the peak)

    monkeypatch.setattr(limits, "MOST_ROWS", 1000)
    _many_rows(path := tmp_path / f"a.{suffix}", 1_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit of 1,000 rows"):
            read_table(path, "pool")
        assert tracemalloc.get_traced_memory()[1] < 25 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match="limit of 1,000 rows"):
        read_table(repeat({"text": "without end"}), "pool")


def test_datasets_in_any_state():
    import datasets

    expected = [{"text": text, "label": label} for text, label in CLEAN]
    dataset = datasets.Dataset.from_list(expected).class_encode_column("label")
    for source in (
        dataset.with_format("torch"),
        dataset.with_format("pandas"),
        dataset.to_iterable_dataset().with_format("torch"),
        datasets.Dataset.from_list(expected).to_iterable_dataset().map(lambda row: row),
    ):
        assert read_table(source, "pool").records == expected
    assert pairs(pd.DataFrame(expected).assign(features=1, to_dicts=2)) == CLEAN
    with pytest.raises(InputError, match="splits: train"):
        read_table(datasets.DatasetDict(train=dataset), "pool")


def test_dataset_ids(tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)  # the library takes a local folder for an id
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "orders").mkdir()
    configs = []
    for name, rows in (("all", CLEAN), ("few", CLEAN[:3])):
        save(folder / f"{name}.csv", [HEADER, *rows])
        configs.append({"config_name": name, "data_files": f"{name}.csv", "default": name == "all"})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    sizes = {"": 12, ":few": 3, ":train[:5]": 5, ":few:train[1:]": 2}
    assert {end: len(read_table(f"orders{end}", "pool").records) for end in sizes} == sizes
    with pytest.raises(InputError, match=r"owner/name:config:split.*train"):
        read_table("orders:nothing", "pool")


@given(st.text("'=+-@\t\r a1.", max_size=6))
def test_guarded_cells_are_no_formulas_and_come_back(text):
    guarded = cells.guard(text)
    assert cells.unguard(guarded) == text
    assert not guarded.lstrip().startswith(("=", "@"))
