"""The user's own prompt is read as people save it, and scored as they would send it."""

import json

import numpy as np
import pytest
from support import plain_scores
from talker import LABELS, WORDS, talker, talking_engine

from ameicl.data.task import Example, Task
from ameicl.engine.encoding import unmark
from ameicl.errors import InputError
from ameicl.programs.baseline import baseline_program, read_baseline
from ameicl.programs.layout import Layout
from ameicl.scoring.apply import apply
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store

QUERY = Example(0, {"text": "q {x}", "options": "A. a", "to": "t"}, "card", "q {x}")
MESSAGES = [
    {"role": "system", "content": "Sort {all}."},
    {"role": "user", "content": [{"type": "text", "text": "one"}]},
    {"role": "assistant", "content": "card"},
]
ASKING = [*MESSAGES, {"role": "user", "content": "Now: {text}"}]


def program_of(source, chat, template=None, system_role=True):
    task = Task(template or ("{text}" if chat else "T: {text}\nL:"), LABELS, instruction="Ours.")
    layout = Layout(task, chat, chat and system_role, WORDS)
    return baseline_program(read_baseline(source), layout, 1, talking_engine())


def read_by_the_model(program):
    request = talking_engine().spell(program.layout.request([], [QUERY]))
    return unmark(request.prefix + request.queries[0])


@pytest.mark.parametrize(
    ("source", "chat", "expected"),
    [
        ('As {"a": {b}}\n{text}\nKind:\n', False, 'As {"a": {b}}\nq {x}\nKind:'),
        ("Is {{ text }} so? ", False, "Is q {x} so?"),
        ("Sort {these}.", False, "Sort {these}.\n\nT: q {x}\nL:"),
        ("T: one\nL: card\n", False, "T: one\nL: card\nT: q {x}\nL:"),
        ("Sort these.\n", True, "<s>Sort these.\nq {x}>"),
        ("Sort: {text}\n", True, "<s>Sort: q {x}>"),
        (MESSAGES, True, "<s>Sort {all}.\none>card</s>q {x}>"),
        (json.dumps({"messages": ASKING}), True, "<s>Sort {all}.\none>card</s>Now: q {x}>"),
        (ASKING, False, "Sort {all}.\n\none card\nNow: q {x}"),
    ],
)
def test_the_model_reads_the_users_prompt(source, chat, expected):
    assert read_by_the_model(program_of(source, chat)) == expected


def test_a_model_without_a_system_role_still_reads_the_instruction():
    program = program_of(ASKING, True, system_role=False)
    assert read_by_the_model(program) == "<s>Sort {all}.\n\none>card</s>Now: q {x}>"


@pytest.mark.parametrize(
    ("source", "expected"), [("{text} ?", "q {x}\nA. a ?"), ("{options} / {text}", "A. a / q {x}")]
)
def test_no_field_of_a_row_is_lost(source, expected):
    assert read_by_the_model(program_of(source, False, "{text}|{options}")) == expected


def test_it_is_scored_in_the_users_own_spellings():
    program = program_of("Kinds: {a}\n{text}=", False)
    outcome = apply(ProgramScorer(talking_engine(), Store(None)), program, [QUERY])
    answers = [" card\n", " card_lost", " ReportFraud"]
    expected = plain_scores(*talker(), ["Kinds: {a}\n"], ["q {x}="], answers)[0]
    np.testing.assert_allclose(outcome.logits, expected, atol=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["Trié:\n{text}\n", json.dumps(ASKING, indent=1)])
def test_a_file_as_windows_saves_it(text, encoding, tmp_path):
    (path := tmp_path / "my prompt.txt").write_text(text, encoding, newline="\r\n")
    assert read_baseline(path) == read_baseline(str(path)) == read_baseline(text)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no such prompt.txt", "cannot read the baseline no such"),
        ("prompts/mine", "cannot read"),
        (" \n", "empty"),
        ([], "must be a list"),
        ('[{"role": "user", "content": "a"},]', "not valid JSON"),
        ([{"role": "tool", "content": "a"}], "message 1 needs a role"),
        ([*MESSAGES, {"role": "user", "content": None}], "message 4 needs"),
        ([*ASKING, MESSAGES[2]], "message 4 has {text}"),
        ("word " * 600, "no room for a row"),
        ("<s>Sort.\none>card</s>{text}>", "control tokens"),
    ],
)
def test_a_baseline_that_cannot_be_used_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        program_of(source, True)
