"""Exports load in the real libraries, and the report in a real browser, with text kept as text."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from support import example_rows

import ameicl
from ameicl.cli.main import run
from ameicl.engine.base import Request
from ameicl.run.result import Run
from ameicl.scoring.metrics import load_metric

HOSTILE = "={x} {{y}} {% z %} </script><img src=x onerror=alert(1)>"
QUERY = "is {this} {{ kept }}?"


@pytest.fixture(scope="module")
def result(tiny_engine, tmp_path_factory):
    codes = {"billing": "1", "shipping": "0", "technical": "{t}"}
    rows = [
        {"my text": f"{HOSTILE} {row['text']}", "label": codes[row["label"]]}
        for row in example_rows()
    ]
    options = {
        "template": "{{# {my text}\nTeam:",
        "instruction": "Sort {them} {{ all }}.",
        "budget": 60_000,
    }
    return ameicl.value(rows, engine=tiny_engine, out=tmp_path_factory.mktemp("run"), **options)


@pytest.fixture(scope="module")
def whole(result):
    assert HOSTILE in result.prompt
    return f"{result.prompt}{{# {QUERY}\nTeam:"


def test_text(result, whole, capsys):
    assert run(["export", str(result.path), "--format", "text"]) == 0
    assert capsys.readouterr().out.format(my_text=QUERY) == whole


def test_messages(result):
    from openai.types.chat import ChatCompletionMessageParam
    from pydantic import TypeAdapter

    system, *turns = json.loads(ameicl.export(result, "messages"))
    TypeAdapter(list[ChatCompletionMessageParam]).validate_python([system, *turns])
    shown = "".join(
        f"{q['content']} {a['content']}\n" for q, a in zip(turns[::2], turns[1::2], strict=True)
    )
    assert f"{system['content']}\n\n{shown}" == result.prompt


def checked_body(result):
    """The exported request, which has only the fields and types that the openai package knows."""
    from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
    from pydantic import TypeAdapter

    body = json.loads(ameicl.export(result, "openai"))
    adapter = TypeAdapter(CompletionCreateParamsNonStreaming)
    checked = adapter.validate_python(body)
    assert checked | {"messages": list(checked["messages"])} == body
    return body


def test_openai(result):
    from jsonschema import Draft202012Validator

    body = checked_body(result)
    *shown, query = body["messages"]
    assert shown == result.messages
    assert query["content"].format(my_text=QUERY) == f"{{# {QUERY}\nTeam:"
    assert (body["model"], body["temperature"]) == (result.about["model"]["name"], 0)
    allows = Draft202012Validator(body["response_format"]["json_schema"]["schema"]).is_valid
    assert all(allows({"label": label}) for label in result.task.labels)
    assert not any(map(allows, [{"label": "other"}, {}, {"label": "1", "why": ""}]))


def test_openai_leaves_free_text_free(tiny_engine):
    found = free_text_run(tiny_engine, "loglik")
    body = checked_body(found)
    assert "response_format" not in body
    assert (body["max_tokens"], body["stop"]) == (found.about["answer_tokens"], ["\n"])


def changed(result, shots=3, **fields):
    """The run with other words for its labels, and its first `shots` demonstrations."""
    examples = replace(result.record.examples, prompt=result.demonstrations[:shots])
    record = replace(result.record, words=("nil", "one up", "tech"), examples=examples, **fields)
    layout = Run(record, "").program.layout
    return Run(record, layout.prefix(examples.prompt))


@pytest.mark.parametrize("shots", [0, 3])
def test_every_format_is_in_the_labels_words(result, shots, tiny_engine, harness, tmp_path):
    from langchain_core.prompts import FewShotPromptTemplate

    found = changed(result, shots)
    whole = ameicl.export(found, "text").format(my_text=QUERY)
    said = [found.record.words[found.task.index[e.label]] for e in found.demonstrations]
    assert re.findall("Team: (.*)", whole) == said
    chain = FewShotPromptTemplate(**json.loads(ameicl.export(found, "langchain")))
    assert chain.format(my_text=QUERY) == whole
    body = checked_body(found)
    assert [turn["content"] for turn in body["messages"][2::2]] == said
    assert '"enum": ["nil", "one up", "tech"]' in json.dumps(body)
    assert [turn.split("\n")[1] for turn in dspy_turns(found, tmp_path)[1][2::2]] == said
    answers = [found.task.labels[1], "one up"]
    for sample in harness(found, [{"my_text": QUERY, "answer": x} for x in answers])[1]:
        assert_scored_as(sample, tiny_engine, whole, [" nil", " one up", " tech"])
        assert int(sample["target"]) == 1


def test_openai_opens_the_query_with_an_instruction_that_has_no_turn(result):
    found = changed(result, 0, settings=replace(result.record.settings, chat=True))
    [query] = checked_body(found)["messages"]
    expected = f"{found.task.instruction}\n\n{{# {QUERY}\nTeam:"
    assert query["content"].format(my_text=QUERY) == expected


def test_langchain(result, whole):
    from langchain_core.prompts import FewShotPromptTemplate

    assert (
        FewShotPromptTemplate(**json.loads(ameicl.export(result, "langchain"))).format(
            my_text=QUERY
        )
        == whole
    )


def dspy_turns(result, folder, signature=None):
    """The inputs of the loaded predictor, and the turns that it makes of the demonstrations."""
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import dspy
    from dspy.adapters.base import prompt_to_openai_messages

    (path := folder / "prompt.json").write_text(ameicl.export(result, "dspy"))
    predictor = dspy.Predict(signature or json.loads(path.read_bytes())["signature"]["string"])
    predictor.load(path)
    inputs = dict.fromkeys(predictor.signature.input_fields, QUERY)
    prompt = dspy.ChatAdapter().format(predictor.signature, predictor.demos, inputs)
    return list(inputs), [turn["content"] for turn in prompt_to_openai_messages(prompt)]


@pytest.fixture(scope="module")
def choices(tiny_engine):
    rows = [
        {"question": f"q{n}?", "options": [f"o{n}{x}" for x in "xyz"], "answer": "ABC"[n % 3]}
        for n in range(30)
    ]
    return ameicl.value(rows, engine=tiny_engine, shots=3, budget=30_000)


@pytest.fixture(scope="module")
def pairs(tiny_engine):
    rows = [{"from": f"f{n}", "fields": f"g{n}", "label": "ab"[n % 2]} for n in range(30)]
    template = "{from} or {fields}:"
    return ameicl.value(rows, engine=tiny_engine, template=template, shots=2, budget=20_000)


@pytest.mark.parametrize("signature", [None, "text -> answer"])
@pytest.mark.parametrize(
    ("run_name", "own_inputs"),
    [
        ("result", ["my_text"]),
        ("choices", ["text_in", "options"]),
        ("pairs", ["from_in", "fields_in"]),
    ],
)
def test_dspy_keeps_every_field_of_every_example(
    run_name, own_inputs, signature, request, tmp_path
):
    found = request.getfixturevalue(run_name)
    inputs, turns = dspy_turns(found, tmp_path, signature)
    assert inputs == (["text"] if signature else own_inputs)
    assert (found.task.instruction or "Answer with one of") in turns[0]
    for example, asked, answered in zip(
        found.demonstrations, turns[1:-1:2], turns[2::2], strict=True
    ):
        assert [asked.count(value) for value in example.fields.values()] == [1] * len(own_inputs)
        assert f"## answer ## ]]\n{example.label}\n" in answered


@pytest.fixture
def harness(tiny_folder, tmp_path, monkeypatch):
    """Runs an export in lm-eval, and returns its figures and its samples."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    def evaluate(result, records):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "task.yaml").write_text(ameicl.export(result, "lm-eval"))
        (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, records)))
        found = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": tiny_folder, "dtype": "float32", "add_bos_token": True},
            ["ameicl_prompt"],
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
        )
        return found["results"]["ameicl_prompt"], found["samples"]["ameicl_prompt"]

    return evaluate


def assert_scored_as(sample, engine, text, labels):
    assert ["".join(pair) for pair in sample["arguments"]] == [text + label for label in labels]
    theirs = [logprob for logprob, _ in sample["filtered_resps"]]
    np.testing.assert_allclose(theirs, engine.score([text], [""], labels).logprobs[0, 0], atol=1e-3)


def test_lm_eval(result, whole, tiny_engine, harness):
    _, (sample,) = harness(result, [{"my_text": QUERY, "answer": "1"}])
    assert_scored_as(sample, tiny_engine, whole, [f" {label}" for label in result.task.labels])
    assert int(sample["target"]) == result.task.labels.index("1")


def test_lm_eval_on_a_bare_text_of_digits(tiny_engine, harness):
    rows = [{"text": str(n * 37), "label": ("even", "odd")[n % 2]} for n in range(30)]
    found = ameicl.value(rows, engine=tiny_engine, template="{text}", shots=2, budget=20_000)
    _, (sample,) = harness(found, [{"text": 12, "answer": "even"}])
    assert_scored_as(sample, tiny_engine, f"{found.prompt}12", [" even", " odd"])


def test_lm_eval_offers_a_row_only_its_own_letters(choices, tiny_engine, harness):
    fields = {"text": "which?", "options": "A. one\nB. two"}
    _, (sample,) = harness(choices, [fields | {"answer": "B"}])
    text = ameicl.export(choices, "text").format(**fields)
    assert_scored_as(sample, tiny_engine, text, [" A", " B"])
    assert int(sample["target"]) == 1


def free_text_run(engine, metric, test=None):
    rows = [{"text": f"day {n}", "label": f"it is the day after {n}"} for n in range(14)]
    options = {"metric": metric, "shots": 2, "budget": 40_000}
    return ameicl.value(rows[:10], rows[10:], test, engine=engine, **options)


def test_lm_eval_gives_the_runs_log_likelihood(tiny_engine, harness):
    test = [{"text": f"date {n}", "answer": f"2020-01-1{n}"} for n in range(3)]
    found = free_text_run(tiny_engine, "loglik", test)
    figures, _ = harness(found, test)
    assert figures["loglik,none"] == pytest.approx(found.about["test"]["accuracy"], abs=0.01)


@pytest.mark.parametrize("metric", ["exact", "bleu", "rouge"])
def test_lm_eval_gives_the_runs_own_metric(metric, tiny_engine, harness):
    found = free_text_run(tiny_engine, metric)
    texts = [f"night {n}" for n in range(6)]
    prompts = (ameicl.export(found, "text").format(text=text) for text in texts)
    request = Request("", list(prompts), [(" ?",)] * len(texts))
    written = tiny_engine.generate([request], found.about["answer_tokens"]).texts
    # A random model is never right, so the references are made from what it writes.
    answers = [f"{w} and so on" if n % 2 else w.replace(" ", "  ") for n, w in enumerate(written)]
    answers = [answer.strip() or "nothing" for answer in answers]
    expected = np.mean(list(map(load_metric(metric), written, answers)))
    figures, _ = harness(
        found, [{"text": text, "answer": a} for text, a in zip(texts, answers, strict=True)]
    )
    assert 0 < expected < 100
    assert figures[f"{metric},none"] == pytest.approx(expected)


def test_lm_eval_refuses_a_python_metric(tiny_engine):
    found = free_text_run(tiny_engine, lambda got, wanted: len(got))
    with pytest.raises(ameicl.InputError, match="cannot call this run's metric"):
        ameicl.export(found, "lm-eval")


def test_values_stay_text_in_a_spreadsheet_and_a_notebook(result):
    assert not re.search(r'(^|,)"?=', (result.path / "values.csv").read_text(), re.M)
    assert ameicl.Result.load(result.path).values.text[0].startswith(HOSTILE)
    assert "<img" not in result._repr_html_()
    assert "&lt;img" in result._repr_html_()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_chromium(result, tmp_path):
    assert run(["report", str(result.path)]) == 0
    page = (result.path / "report.html").read_text()
    assert not re.search(r'(src|href)="?(https?:)?//', page)
    worst = result.values.dropna().sort_values("value").iloc[0]
    script = f"""<script>
      const first = () => by("rows").rows[0].cells[1].textContent, found = [by("rows").rows.length];
      by("order").value = "worst"; by("order").onchange(); found.push(first());
      by("search").value = {json.dumps(worst.text[-25:].upper())}; by("search").oninput();
      found.push(by("rows").rows.length, by("prompt").textContent, document.images.length);
      found.push(document.querySelectorAll("svg").length);
      document.title = encodeURIComponent(JSON.stringify(found));
    </script>"""
    (path := tmp_path / "page.html").write_text(page.replace("</body>", f"{script}</body>"))
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    dom = subprocess.run(
        ["chromium", *flags, "--dump-dom", path.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    found = json.loads(unquote(re.search("<title>(.*?)</title>", dom.stdout)[1]))
    assert found == [25, worst.text, 1, result.prompt, 0, 3]
