"""`predict` gives back what it was given, with labels."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

import ameicl
from ameicl.cli.main import run
from ameicl.data.table import read_table


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_predict_reproduces_the_test_accuracy(tiny_run, files, tmp_path, suffix, capsys):
    command = [
        "predict",
        str(tiny_run.path),
        files[2],
        "--no-offsets",
        "--out",
        str(tmp_path / f"out.{suffix}"),
    ]
    assert run(command) == 0
    frame = pd.DataFrame(read_table(command[-1], "").records)
    assert 100 * (frame.prediction == frame.label).mean() == tiny_run.about["test"]["accuracy"]
    np.testing.assert_allclose(frame.filter(like="p_").astype(float).sum(axis=1), 1, atol=1e-5)
    assert run(command) == 1
    assert "exists" in capsys.readouterr().err


def test_predict_keeps_every_row_and_column(tiny_run, tiny_engine):
    records = [{"text": "", "prediction": "mine"}, {"text": "=1+1", "prediction": "mine"}]
    empty, full = ameicl.predict(tiny_run, records, tiny_engine).records
    assert (empty["prediction_new"], full["prediction"]) == (None, "mine")
    assert full["prediction_new"] in tiny_run.task.labels


@pytest.mark.parametrize(
    ("name", "content", "start"),
    [
        ("ids.csv", ",text,via\nA-1,late,web\nA-1,late,web\n", None),
        ("index.csv", ",text\n0,late\n1, lost\n", None),
        ("signs.csv", "text,a,b,c\nlate,-1e-05,+44 20,-\nlost,#N/A,007,1.50\n", None),
        ("joined.csv", "text,n\nlate,1\ntext,n\nlost,2\nTotal,3\n", None),
        (
            "lines.txt",
            "Hello, where is it?\nlate\n\nlost\n",
            'text\n"Hello, where is it?"\nlate\n\nlost',
        ),
    ],
)
def test_each_line_comes_back(tiny_run, tiny_engine, tmp_path, name, content, start):
    (tmp_path / name).write_text(content)
    found = ameicl.predict(tiny_run, tmp_path / name, tiny_engine, out=tmp_path / "out.csv")
    added = len(tiny_run.task.labels) + 1
    lines = [line.rsplit(",", added) for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert [line[0] for line in lines] == (start or content).splitlines()
    unlabelled = [line[0] for line in lines if not line[1]]
    assert unlabelled == {"joined.csv": ["text,n", "Total,3"], "lines.txt": [""]}.get(name, [])
    assert len(unlabelled) == found.empty + sum(found.skipped.values())


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_a_second_predict_reads_the_same_texts(tiny_run, tiny_engine, tmp_path, suffix):
    records = [{"text": text} for text in ("=1+1", "'=1+1", "- late", "@shop why", "+44 20")]
    first = ameicl.predict(tiny_run, records, tiny_engine, out=(out := tmp_path / f"a.{suffix}"))
    second = ameicl.predict(tiny_run, out, tiny_engine).to_frame()
    assert second.text.tolist() == [record["text"] for record in records]
    share = f"p_{tiny_run.task.labels[0]}"
    np.testing.assert_allclose(second[f"{share}_new"], first.to_frame()[share], atol=1e-5)


def test_what_cannot_be_written_is_refused_before_scoring(tiny_run, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["late"])
    book.save(single := tmp_path / "single.xlsx")
    book.create_sheet("Sums")["A1"] = "=1+1"
    book.save(double := tmp_path / "double.xlsx")
    (titled := tmp_path / "titled.csv").write_text("For May\ntext,n\nlate,1\nlost,2\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for data, out, message in [
        (f"{double}#Sheet", double, "its sheets Sheet, Sums"),
        (single, single, "formulas or formatting"),
        (titled, titled, "a title"),
        ([{"text": "a\x0bb"}], tmp_path / "a.xlsx", "row 0 of 'text'"),
        ([{"text": "a", "note": "b" * 40_000}], tmp_path / "a.xlsx", "over 32,767"),
        ([{"text": "a", "note": "\ud83d"}], tmp_path / "a.csv", "half a character"),
        ([{"text": "a", "note": "\ud83d"}], tmp_path / "a.parquet", "half a character"),
        ([{"text": "a"}], titled / "a.csv", "cannot write"),
    ]:
        with pytest.raises(ameicl.InputError, match=message):  # this engine could score nothing
            ameicl.predict(tiny_run, data, object(), out=out, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_command_takes_an_encoding(tiny_run, tmp_path):
    (tmp_path / "a.txt").write_bytes("Přišla pozdě".encode("cp1250"))
    command = ["predict", str(tiny_run.path), str(tmp_path / "a.txt"), "--encoding", "cp1250"]
    assert run([*command, "--out", str(tmp_path / "a.json")]) == 0
    assert json.loads((tmp_path / "a.json").read_bytes())[0]["text"] == "Přišla pozdě"
