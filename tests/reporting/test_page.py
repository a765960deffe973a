"""What the report says about a run's mistakes, doubtful labels and chat prompts."""

import re
from dataclasses import replace

import pandas as pd
from sklearn.metrics import confusion_matrix, recall_score

import ameicl
from ameicl.reporting.mistakes import mistakes


def section(page, name):
    return re.search(rf'<table id="{name}".*?</table>', page, re.S)[0]


def test_mistakes_are_those_of_the_saved_predictions(tiny_run):
    saved, found = pd.read_csv(tiny_run.path / "test_predictions.csv"), mistakes(tiny_run)
    assert found.matrix == confusion_matrix(saved.label, saved.prediction).tolist()
    recalls = 100 * recall_score(saved.label, saved.prediction, average=None)
    assert [round(each[2], 6) for each in sorted(found.recalls)] == recalls.round(6).tolist()
    wrong = saved[saved.label != saved.prediction]
    assert float(found.worst[0]["confidence"]) == wrong.confidence.max()
    assert f"<td>{found.worst[0]['row']}</td>" in section(ameicl.report(tiny_run), "errors")


def test_doubtful_rows_and_chat_turns_are_listed_as_text(tiny_run):
    rows = [row | {"label_doubt": 0.0} for row in tiny_run.rows]
    rows[7] |= {"label_doubt": 0.9, "suggested_label": "<b>other"}
    record = replace(tiny_run.record, settings=replace(tiny_run.record.settings, chat=True))
    result = ameicl.Result(record, tiny_run.prompt, rows, tiny_run.path)
    page = ameicl.report(result)
    assert re.findall(r"<tr><td>(\d+)<", section(page, "doubtful")) == ["7"]
    assert "&lt;b&gt;other" in section(page, "doubtful")
    assert re.findall("<th>(.*?)</th>", section(page, "turns")) == ["user", "assistant"] * 3
    assert "1 row may have a wrong label" in repr(result)
