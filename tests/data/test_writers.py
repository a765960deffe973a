"""A written table holds the values that went in, and none of them runs as a formula."""

import csv
import datetime
import json
import os
import re
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from ameicl import InputError
from ameicl.data import files, writers
from ameicl.data.cells import cell_text
from ameicl.data.table import read_table

TEXTS = st.text("'=+-@\t\n ,;|\"a1.eé", max_size=8) | st.sampled_from(
    ["-1e-05", "+44 20", "007", "#N/A", "=A1", "'=A1", "NA", "😀\u2028"]
)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
SCALARS = st.none() | st.booleans() | st.integers(-(10**25), 10**25) | FLOATS | TEXTS
NESTED = st.recursive(
    SCALARS | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


def rows_of(cells):
    row = st.fixed_dictionaries({"id": st.integers(0, 9), "text": TEXTS, "extra": cells})
    return st.lists(row, min_size=1, max_size=4)


def labelled(source, path):
    """What `predict` does to a table, without a model."""
    table = read_table(source, "input")
    writers.check_writable(path, True, table, ["prediction"])
    new = {index: {"prediction": "-x"} for index in range(len(table.records))}
    writers.write(path, True, writers.extend(table, ["prediction"], new))
    return read_table(path, "input").contents.rows


def same(given, back):
    """A format without the value's type holds its text."""
    return given == back or str("" if given is None else given) == cell_text(back)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "xlsx"])
@given(rows=rows_of(SCALARS))
def test_cells_come_back_twice(tmp_path_factory, suffix, rows):
    first, second = (tmp_path_factory.getbasetemp() / f"{name}.{suffix}" for name in "ab")
    once = labelled(rows, first)
    for row, back in zip(rows, once, strict=True):
        assert all(same(cell, back[name]) for name, cell in row.items())
    assert labelled(first, second) == [row | {"prediction_new": "-x"} for row in once]
    if suffix == "xlsx":
        assert all(c.data_type != "f" for row in openpyxl.load_workbook(second).active for c in row)
    elif suffix != "parquet":
        with second.open(newline="", encoding="utf-8") as file:
            for row in csv.reader(file, delimiter="," if suffix == "csv" else "\t"):
                assert not any(re.match(r"\s*([=@]|[+-].*[a=+@|](?<!e\+))", cell) for cell in row)


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@given(rows=rows_of(NESTED))
def test_json_comes_back_exactly(tmp_path_factory, suffix, rows):
    first, second = (tmp_path_factory.getbasetemp() / f"{name}.{suffix}" for name in "ab")
    labelled(rows, first)
    expected = [row | {"prediction": "-x", "prediction_new": "-x"} for row in rows]
    assert json.dumps(labelled(first, second)) == json.dumps(expected)


def test_a_worksheet_gets_as_text_what_it_would_change(tmp_path):
    naive = datetime.datetime(2024, 3, 1, 9, 30)
    row = {"text": "a", "id": 2**62 + 1, "zoned": naive.replace(tzinfo=datetime.UTC), "at": naive}
    labelled([row | {"share": 0.1 + 0.2}], tmp_path / "a.xlsx")
    _, cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active.values
    assert cells == ("a", str(2**62 + 1), "2024-03-01 09:30:00+00:00", naive, 0.1 + 0.2, "-x")


def test_parquet_keeps_its_types(tmp_path):
    table = pa.table(
        {
            "text": ["a"],
            "id": pa.array([2**64 - 1], pa.uint64()),
            "price": [Decimal("1.50")],
            "at": pa.array([1], pa.timestamp("ns", "Asia/Tokyo")),
            "image": [b"\xff"],
        }
    )
    parquet.write_table(table, source := tmp_path / "a.parquet")
    labelled(source, source)
    assert parquet.read_table(source).drop(["prediction"]).equals(table)
    with pytest.raises(InputError, match="only Parquet"):
        labelled(source, tmp_path / "a.csv")


def test_a_named_index_comes_back(tmp_path):
    frame = pd.DataFrame({"key": ["k"], "text": ["a"], "at": [pd.NaT]}).set_index("key")
    rows = labelled(frame, tmp_path / "a.json")
    assert rows == [{"key": "k", "text": "a", "at": None, "prediction": "-x"}]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    extended = writers.extend(read_table([{"text": "a"}], "input"), ["prediction"], {})
    (path := tmp_path / "a.csv").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        writers.write(path, False, extended)
    assert path.read_text() == "mine"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space")

    (path := tmp_path / "a.csv").write_text("old")
    path.chmod(0o600)
    files.write_text(path, "private")
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        files.write_text(path, "new")
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "private")]
