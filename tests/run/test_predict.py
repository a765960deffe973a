"""`predict` gives back what it was given, with labels."""

import numpy as np
import pandas as pd
import pytest

import ameicl
from ameicl.cli.main import run


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_predict_reproduces_the_test_accuracy(tiny_run, files, tmp_path, suffix, capsys):
    from ameicl.data.table import read_table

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
