"""Tables become the task that their columns and labels describe."""

import json

import numpy as np
import pytest
from support import SHARED, needs_shared

from ameicl import InputError, Settings
from ameicl.programs.layout import Layout, with_defaults
from ameicl.run.inputs import read_inputs


def read(source, dev=None, **settings):
    return read_inputs(source, dev, None, Settings(**settings)).splits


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


def test_templates_take_several_fields_and_keep_values_as_text():
    records = [{"Title": "{Body}", "Body": f"{{0}} {n}", "label": "ab"[n % 2]} for n in range(9)]
    splits = read(
        records, template="{{x}} {title}: {Body}\nKind: {label}", instruction="Sort {these}."
    )
    layout = Layout(with_defaults(splits.task, False), False, False)
    assert layout.prefix(splits.rows[:1]) == "Sort {these}.\n\n{x} {Body}: {0} 0\nKind: a\n"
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
    layout = Layout(with_defaults(splits.task, False), False, False)
    assert layout.body(splits.dev[0]) == prompts[0]["input"]
    assert layout.body(splits.rows[0]) == "Review: bare 0\nSentiment:"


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


@needs_shared
@pytest.mark.parametrize("task", ["sst2", "subj", "agnews", "scicite", "boolq"])
def test_the_public_tasks_keep_their_own_prompts(task):
    splits = read(SHARED / task / "train.jsonl", SHARED / task / "dev.jsonl")
    layout = Layout(with_defaults(splits.task, False), False, False)
    records = [json.loads(line) for line in (SHARED / task / "dev.jsonl").open()]
    assert list(map(layout.body, splits.dev)) == [record["input"] for record in records]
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
