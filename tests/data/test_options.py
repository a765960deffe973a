"""Multiple choice: options in their many forms, and one reading for a column of answers."""

import json

import numpy as np
import pytest

from ameicl import InputError, Settings
from ameicl.data.table import read_table
from ameicl.run.inputs import read_inputs


def read(source, **settings):
    return read_inputs(source, None, None, Settings(**settings)).splits


def quiz(options, answer):
    """Row n's right option is number n % 3. `options` may give a cell or several columns."""
    records = []
    for n in range(12):
        texts = ["it's", "a, b", f"tea {n}"]
        cells = options(texts)
        cells = cells if isinstance(cells, dict) else {"choices": cells}
        records.append({"question": f"q{n}", **cells, "answer": answer(n % 3, texts)})
    return records


def sums(answer, form=list):
    """Options that are numbers, among which each answer also passes for a position."""
    rows = ([str((n + k) % 3) for k in (2, 0, 1)] for n in [0] * 6 + [1] * 6)
    return [
        {"question": f"q{n}", "choices": form(texts), "answer": answer(texts[n % 3])}
        for n, texts in enumerate(rows)
    ]


def letters(examples):
    return "".join(example.label for example in examples)


@pytest.mark.parametrize(
    "options",
    [
        json.dumps,
        repr,
        "|".join,
        lambda texts: repr(tuple(texts)),
        lambda texts: str(np.array(texts)),
        lambda texts: repr(list(np.array(texts))),
        lambda texts: repr({"text": np.array(texts, object), "label": np.array(list("ABC"))}),
        lambda texts: repr([{"text": text} for text in texts]),
        lambda texts: [f"({x}) {text}" for x, text in zip("abc", texts, strict=True)],
        lambda texts: [f"{x}. {text}" for x, text in zip("123", texts, strict=True)],
        lambda texts: {"options": dict(zip("ABC", texts, strict=True))},
        lambda texts: {f"option{k + 1}": text for k, text in enumerate(texts)},
    ],
)
def test_forms_of_options(options):
    rows = read(quiz(options, lambda k, _: "ABC"[k])).rows
    assert (rows[4].fields["options"], letters(rows)) == ("A. it's\nB. a, b\nC. tea 4", "ABC" * 4)


@pytest.mark.parametrize(
    "answer",
    [
        lambda k, _: str(k),
        lambda k, _: f"{k + 1}.0",
        lambda k, _: [k],
        lambda k, _: f"({'abc'[k]})",
        lambda k, _: f"Option {'ABC'[k]}",
        lambda k, texts: f"{'ABC'[k]}. {texts[k]}",
        lambda k, texts: texts[k] if k else "A",
    ],
)
def test_forms_of_answers(answer):
    assert letters(read(quiz(list, answer)).rows) == "ABC" * 4


def test_initials_in_a_few_rows_are_not_lettering():
    records = quiz(list, lambda k, _: k)
    records[0]["choices"] = ["A. Ames", "B. Bell", "C. Cole"]
    assert read(records).rows[0].fields["options"].startswith("A. A. Ames")


def test_numbers_as_options():
    assert letters(read(sums(str)).rows) == "ABC" * 4
    for records in (sums(int), sums(str, repr)):
        with pytest.raises(InputError, match=r"--answer-as text.*--answer-as from-0"):
            read(records)
        assert letters(read(records, answer_as="text").rows) == "ABC" * 4
        assert letters(read(records, answer_as="from-0").rows) == "CAB" * 2 + "ABC" * 2


def test_one_wrong_answer_does_not_change_the_reading():
    records = sums(str)
    records[5]["choices"] = ["7", "8", "9"]
    with pytest.raises(InputError, match="row 5: the answer '1' is not one of its options"):
        read(records)


def test_other_files_follow_the_pool():
    def gold(*answers):
        records = [{"question": "q", "choices": ["2", "x", "y"], "answer": a} for a in answers]
        return letters(task.examples(read_table(records, "test")))

    task = read(quiz(list, lambda k, _: k + 1)).task
    assert (gold(1, 2), gold("x", "y")) == ("AB", "BC")
    for answers in ((0,), (0, 1)):
        with pytest.raises(InputError, match="the answer '0' is not one of its options"):
            gold(*answers)


def test_the_same_options_in_every_row():
    def same(_):
        return {"A": "low", "B": "mid", "C": "high"}

    assert read(quiz(same, lambda k, _: "ABC"[k])).task.multiple_choice
    assert read(quiz(lambda _: ["low", "mid", "high"], lambda k, _: k)).task.multiple_choice
    by_text = quiz(lambda _: ["low", "mid", "high"], lambda k, _: ["low", "mid", "high"][k])
    assert read(by_text).task.labels == ("low", "mid", "high")


@pytest.mark.parametrize("labels", [("x", "y", "z"), ("0", "1", "2")])
def test_lettered_columns_may_be_no_options(labels):
    records = [
        {"text": f"t{n}", "label": labels[n % 3], "a": n, "b": 0.5, "c": 1} for n in range(9)
    ]
    assert read(records).task.labels == labels


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        (quiz(list, lambda k, _: k), {"metric": "exact"}, "leave out --metric"),
        (quiz(list, lambda k, _: k), {"answer_as": "letter"}, "not one of its options"),
        (quiz(list, lambda k, _: k), {"answer_as": "number"}, "unknown answer_as"),
        (quiz(list, lambda k, _: k % 2 + 1), {}, "from-0.*from-1"),
        (quiz(lambda texts: {"picks": texts}, lambda k, _: k), {}, "'picks'.*rename it"),
        (quiz(list, lambda k, _: [0, k]), {}, "row 1 has several labels"),
        (quiz(", ".join, lambda k, texts: texts[k]), {}, "write each cell as a list"),
        (quiz(lambda t: dict(zip("ABC", t, strict=True)), lambda k, _: "xyz"[k]), {}, "not one"),
    ],
)
def test_unclear_quizzes_are_refused(records, settings, message):
    with pytest.raises(InputError, match=message):
        read(records, **settings)
