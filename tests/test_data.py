"""Files as people save them give the clean file's examples, or a message naming the cause."""

import csv
import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, needs_shared, tiny_tokenizer

from ameicl import InputError, Settings
from ameicl.data.prompter import Prompter
from ameicl.data.task import Example, Task
from ameicl.engine.encoding import Encoder
from ameicl.run import cells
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


def test_odd_rows_are_counted_and_rows_keep_their_numbers():
    odd = [
        ("", "yes"),
        ("a", "Yes "),
        ("a", "yes"),
        ("b", ""),
        ("c", "yes"),
        ("c", "no"),
        ("d", "NO."),
        ("e", "no"),
        ("f", "yes"),
    ]
    records = [{"text": text, "label": label} for text, label in odd]
    splits = read(records, [{"text": "e", "label": "no"}, {"text": "z", "label": "YES"}])
    assert splits.task.labels == ("no", "yes")
    assert splits.counts == {
        "empty": 1,
        "unlabelled": 1,
        "duplicate": 1,
        "conflicting": 2,
        "also in dev": 1,
    }
    assert [example.row for example in splits.candidates] == [1, 4, 5, 6, 8]
    assert [splits.candidates[i].row for i in splits.trusted] == [1, 6, 8]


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


def test_templates_take_several_fields_and_keep_values_as_text():
    records = [{"Title": "{Body}", "Body": f"{{0}} {n}", "label": "ab"[n % 2]} for n in range(9)]
    splits = read(
        records, template="{{x}} {title}: {Body}\nKind: {label}", instruction="Sort {these}."
    )
    prompter = Prompter(splits.task, Encoder(tiny_tokenizer()), chat=False)
    assert prompter.prefix(splits.rows[:1]) == "Sort {these}.\n\n{x} {Body}: {0} 0\nKind: a\n"
    for template, message in (
        ("{Missing}", "no column 'Missing'"),
        ("{Body", "lone"),
        ("{label} {Body}", "at the end"),
    ):
        with pytest.raises(InputError, match=message):
            read(records, template=template)


def test_texts_that_are_prompts_already_keep_their_wording():
    prompts = [{"input": f"Review: film {n} \nSentiment:", "output": "ab"[n % 2]} for n in range(9)]
    splits = read([{"text": f"bare {n}", "label": "ab"[n % 2]} for n in range(9)], prompts)
    prompter = Prompter(splits.task, Encoder(tiny_tokenizer()), chat=False)
    assert prompter.query(splits.dev[0]) == prompts[0]["input"]
    assert prompter.query(splits.rows[0]) == "Review: bare 0\nSentiment:"


@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"question": f"q{n}", "choices": ["x", f"y{n}"], "answer": n % 2},
        lambda n: {"question": f"q{n}", "options": ["x", f"y{n}"], "answer": ["x", f"y{n}"][n % 2]},
        lambda n: {
            "question": f"q{n}",
            "choices": {"label": ["1", "2"], "text": ["x", f"y{n}"]},
            "answerKey": "12"[n % 2],
        },
        lambda n: {"Question": f"q{n}", "A": "x", "B": f"y{n}", "C": "", "Answer": "ab"[n % 2]},
    ],
)
def test_options_for_each_row(record):
    example = read([record(n) for n in range(9)]).rows[3]
    assert (example.fields, example.label) == ({"text": "q3", "options": "A. x\nB. y3"}, "B")


@given(st.text(min_size=1, max_size=40), st.integers(1, 60), st.integers(60, 200))
def test_shortening_touches_only_the_field(piece, repeats, tokens):
    prompter = Prompter(
        Task("Ticket: {text}\nTeam:", ("a", "b")), Encoder(tiny_tokenizer()), chat=False
    )
    example = Example(0, {"text": piece * repeats}, "a", "")
    body = prompter.body(prompter.shortened(example, tokens))
    assert prompter.count(body) <= tokens
    assert body.startswith("Ticket: ")
    assert body.endswith("\nTeam:")
    assert (body == prompter.body(example)) == (prompter.count(prompter.body(example)) <= tokens)


@given(st.text("'=+-@\t\r a1.", max_size=6))
def test_guarded_cells_are_no_formulas_and_come_back(text):
    guarded = cells.guard(text)
    assert cells.unguard(guarded) == text
    assert not guarded.lstrip().startswith(("=", "@"))


@needs_shared
@pytest.mark.parametrize("task", ["sst2", "subj", "agnews", "scicite", "boolq"])
def test_the_public_tasks_keep_their_own_prompts(task):
    splits = read(SHARED / task / "train.jsonl", SHARED / task / "dev.jsonl")
    prompter = Prompter(splits.task, Encoder(tiny_tokenizer()), chat=False)
    records = [json.loads(line) for line in (SHARED / task / "dev.jsonl").open()]
    assert list(map(prompter.query, splits.dev)) == [record["input"] for record in records]
    assert list(splits.task.labels) == records[0]["options"]


@needs_shared
@pytest.mark.parametrize(
    ("file", "classes"),
    [("banking77/train.csv", 77), ("commonsenseqa/train.jsonl", 5), ("sst2-20k/train.tsv", 2)],
)
def test_other_public_files(file, classes):
    splits = read(SHARED / file)
    assert len(splits.task.labels) == classes
    assert np.ptp(np.unique([example.label for example in splits.rows], return_counts=True)[1]) == 0
