"""Nothing that is not a class becomes one, and no column of meaning is dropped."""

import pandas as pd
import pytest

from ameicl import InputError, Settings
from ameicl.cli.main import run
from ameicl.data.table import read_table
from ameicl.programs.layout import Layout, with_defaults
from ameicl.run.inputs import read_inputs

BIRDS = "wren robin finch crow swift heron stork raven egret snipe crane tern".split()  # noqa: SIM905


def read(source, test=None, **settings):
    return read_inputs(source, None, test, Settings(**settings)).splits


def pool(*labels, **columns):
    """Twelve rows that take the labels in turn. A column is a format string of `bird` and `n`."""
    return [
        {name: form.format(bird=bird, n=n) for name, form in columns.items()}
        | ({} if columns else {"text": f"a {bird} sang"})
        | {"label": labels[n % len(labels)]}
        for n, bird in enumerate(BIRDS)
    ]


def query(splits, chat=False):
    return Layout(with_defaults(splits.task, chat), chat, True).body(splits.rows[0])


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        ((["up"], ["down"], []), {}),
        (("['up']", '["down"]', "[]"), {}),
        (("1.0", "0.0", ""), {"labels": {0: "down", 1: "up"}}),
        ((1, 0, -1), {"labels": {"0.0": "down", 1: "up", -1: None}}),
        ((1, -1, None), {"labels": {-1: "down", 1: "up"}}),
    ],
)
def test_cells_that_stand_for_a_label_or_for_none(cells, settings):
    splits = read(pool(*cells), **settings)
    assert [example.label for example in splits.rows[:3]] == ["up", "down", None]
    assert (splits.task.labels, splits.counts["unlabelled"]) == (("down", "up"), 4)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ((-1, 1), ("-1", "1")),
        ((-2, -1, 0), ("-1", "-2", "0")),
        (("1.0", "1", "2.0"), ("1", "2")),
        (("1.0", "1.5"), ("1.0", "1.5")),
        (("[draft]", "C#", "food, drink", "food"), ("[draft]", "C#", "food", "food, drink")),
    ],
)
def test_real_classes_stay(cells, classes):
    assert read(pool(*cells)).task.labels == classes


@pytest.mark.parametrize(
    ("cells", "labels", "message"),
    [
        ((["a"], ["a", "b"]), None, "row 1 has several labels"),
        (("['a']", "['a' 'b']"), None, "row 1 has several labels"),
        (("a", "b", "a|b"), None, "row 2 has several labels"),
        (("a, b", "b, a"), None, "several labels"),
        (("a", "b", {"choices": ["a", "b"]}), None, "row 2 has several labels"),
        ((0, 1, -1), None, "--labels='-1='"),
        (("0.0", "1.0", "n/a"), None, "--labels='n/a='"),
        (("a", "b", "nan"), None, "--labels='nan='"),
        ((0, 1, -1), {0: "no", 1: "yes"}, "no word for the code -1"),
        ((1, 2), {0: "no", 1: "yes"}, "no word for the code 2"),
        (("n", "y"), {0: "no", 1: "yes"}, "maps '0', '1', but the labels are 'n', 'y'"),
    ],
)
def test_doubtful_labels_are_refused(cells, labels, message):
    with pytest.raises(InputError, match=message):
        read(pool(*cells), labels=labels)


def test_a_map_may_merge_classes_or_serve_the_test_file(caplog):
    assert read(pool(1, 2, 3), labels={3: "2"}).task.labels == ("1", "2")
    assert read(pool(-1, 0, 1), labels={-1: "-1"}).task.labels == ("-1", "0", "1")
    read(pool("no", "yes"), pool(0, 1), labels={0: "no", 1: "yes"})
    assert not caplog.text
    read(pool("n", "y"), labels={"n": "no", "yy": "yes"})
    assert "'yy', which no row has" in caplog.text
    assert "no word for 'y'" in caplog.text


def test_the_command_takes_an_empty_word(tmp_path, capsys):
    pd.DataFrame(pool(0, -1)).to_csv(path := tmp_path / "a.csv")
    assert run(["value", str(path), "--model", "unused", "--labels=-1=", "--dry-run"]) == 1
    assert "has 1 different labels" in capsys.readouterr().err


def test_answers_that_look_like_lists_can_be_free_text():
    assert read(pool("[1, 2]", "[3]"), metric="exact").rows[0].label == "[1, 2]"


@pytest.mark.parametrize(
    ("columns", "shown"),
    [
        (
            {"question": "Who sang?", "context": "A {bird} sang."},
            "Context: A wren sang.\nQuestion: Who sang?",
        ),
        (
            {"hypothesis": "It flies.", "premise": "See the {bird}."},
            "Premise: See the wren.\nHypothesis: It flies.",
        ),
        ({"Body": "It {n}", "Title": "Rare {bird}"}, "Title: Rare wren\nBody: It 0"),
        (
            {
                "id": "T-{n}",
                "text": "a {bird}",
                "subject": "bird_{bird}",
                "seen": "Monday the {n} of May 2020 at 10:{n} pm",
                "by": "Mary Ann {bird} Smith",
                "url": "https://example.com/a/{bird}",
                "licence": "free for all to use in any way at all",
                "copy": "a {bird}",
            },
            "Text: a wren",
        ),
    ],
)
def test_every_part_of_the_input_is_shown(columns, shown):
    assert query(read(pool("a", "b", **columns))) == shown + "\nLabel:"


@pytest.mark.parametrize("note", ["the {bird} was heard", "昨天我们在河边看到了一只鸟 {bird}"])
def test_other_running_text_is_asked_about(note):
    records = pool("a", "b", text="a {bird}", note=note)
    with pytest.raises(InputError, match="text in both 'text' and 'note'") as error:
        read(records)
    offered = str(error.value).split("--template ")[1].strip("'").replace("\\n", "\n")
    assert records[0]["note"] in query(read(records, template=offered))
    assert query(read(records, text_column="text")) == "Text: a wren\nLabel:"


@pytest.mark.parametrize(
    "columns", [{"id": "{bird}"}, {"ticket": "T-10{n}"}, {"channel": "web"}, {}], ids=str
)
def test_new_rows_without_text_are_refused(columns):
    records = pool("a", "b", **columns) if columns else [{"label": "a"}]
    with pytest.raises(InputError, match="no text column 'text'"):
        read(pool("a", "b")).task.examples(read_table(records, "input"), labelled=False)


def test_new_rows_need_every_part_of_the_input():
    task = read(pool("a", "b", question="Who sang?", context="A {bird} sang.")).task
    for only, missing in (("question", "context"), ("context", "question")):
        with pytest.raises(InputError, match=f"no column '{missing}'"):
            task.examples(read_table([{only: "some words"}], "input"))


def test_ids_are_no_labels():
    with pytest.raises(InputError, match="holds the label"):
        read([{"id": n, "text": bird} for n, bird in enumerate(BIRDS)])


VERDICTS = ["accept"] * 9 + ["reject", "reject", "ignore"]


def test_prodigy_verdicts():
    records = [r | {"answer": v} for r, v in zip(pool("a", "b"), VERDICTS, strict=True)]
    options = [{"id": 7, "text": "b"}, {"id": 8, "text": "a"}]
    chosen = [
        {"text": r["text"], "options": options, "accept": [8 - n % 2], "answer": r["answer"]}
        for n, r in enumerate(records)
    ]
    for splits in map(read, (records, chosen)):
        assert [e.label for e in splits.rows] == [*"ababababa", None, None, None]
        assert splits.counts == {"rejected": 2, "skipped": 1, "held out for dev": 3}
    assert read(records, label_column="answer").task.labels == ("accept", "reject")


def test_label_studio_annotations():
    def vote(label, **flags):
        return {"result": [{"from_name": "mood", "value": {"choices": [label]}}], **flags}

    given = [[vote("ab"[n % 2])] for n in range(7)] + [
        [vote("b"), vote("b")],
        [vote("b"), vote("a", ground_truth=True)],
        [vote("a"), vote("b")],
        [vote("a", was_cancelled=True)],
        [],
    ]
    tasks = [{"id": n, "data": {"text": BIRDS[n]}, "annotations": a} for n, a in enumerate(given)]
    splits = read(tasks)
    assert [e.label for e in splits.rows] == [*"ababababa", None, None, None]
    assert splits.counts == {"unlabelled": 1, "disputed": 1, "skipped": 1, "held out for dev": 3}
    assert splits.task.examples(read_table(tasks[-1:], "input"))[0].text == "tern"


def test_chat_messages():
    def chat(*turns):
        roles = ["system", "user", "assistant", "user"]
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}

    splits = read([chat("Sort.", bird, "ab"[n % 2]) for n, bird in enumerate(BIRDS)])
    assert (splits.task.instruction, splits.task.labels) == ("Sort.", ("a", "b"))
    (new,) = splits.task.examples(read_table([chat("Sort.", [{"text": "owl"}])], "input"))
    assert (new.fields, new.label) == ({"text": "owl"}, None)
    varied = read([chat(f"Find the {bird}.", "Here", "ab"[n % 2]) for n, bird in enumerate(BIRDS)])
    assert query(varied) == "System: Find the wren.\nText: Here\nLabel:"
    with pytest.raises(InputError, match="row 0: a conversation must be one user message"):
        read([chat("Sort.", "owl", "a", "and this?")])
