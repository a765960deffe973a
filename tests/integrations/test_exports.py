"""Exports load in the real libraries, and the report in a real browser, with text kept as text."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest
from support import example_rows

import ameicl
from ameicl.cli.main import run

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


def test_langchain(result, whole):
    from langchain_core.prompts import FewShotPromptTemplate

    assert (
        FewShotPromptTemplate(**json.loads(ameicl.export(result, "langchain"))).format(
            my_text=QUERY
        )
        == whole
    )


def test_dspy(result, tmp_path, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import dspy
    from dspy.adapters.base import prompt_to_openai_messages

    (path := tmp_path / "prompt.json").write_text(ameicl.export(result, "dspy"))
    predictor = dspy.Predict("my_text -> answer")
    predictor.load(path)
    prompt = dspy.ChatAdapter().format(predictor.signature, predictor.demos, {"my_text": QUERY})
    turns = prompt_to_openai_messages(prompt)
    assert result.task.instruction in turns[0]["content"]
    for example, asked, answered in zip(
        result.demonstrations, turns[1:-1:2], turns[2::2], strict=True
    ):
        assert example.fields["my text"] in asked["content"]
        assert example.label in answered["content"]


def test_lm_eval(result, whole, tiny_folder, tiny_engine, tmp_path, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.yaml").write_text(ameicl.export(result, "lm-eval"))
    (tmp_path / "test.jsonl").write_text(json.dumps({"my_text": QUERY, "answer": "1"}))
    found = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": tiny_folder, "dtype": "float32", "add_bos_token": True},
        ["ameicl_prompt"],
        device="cpu",
        task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
    )
    (sample,) = found["samples"]["ameicl_prompt"]
    labels = [f" {label}" for label in result.task.labels]
    assert [tuple(pair) for pair in sample["arguments"]] == [(whole, label) for label in labels]
    assert int(sample["target"]) == result.task.labels.index("1")
    theirs = [logprob for logprob, _ in sample["filtered_resps"]]
    np.testing.assert_allclose(
        theirs, tiny_engine.score([whole], [""], labels).logprobs[0, 0], atol=1e-3
    )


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
