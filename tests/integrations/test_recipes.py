"""The lines in docs/exports.md give the figures that a run reports."""

import json
import re
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from support import ROOT
from talker import LABELS, PLAIN, WORDS, generated, rows, talker, talking_engine

import ameicl

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "exports.md").read_text()
KINDS = "ABCDEFF"
TEST = rows(7, 150, KINDS)
FIGURES = ("accuracy", "accuracy_with_offsets", "generated_accuracy")


def blocks(heading):
    section = re.search(rf"^#+ {heading}\n(.*?)^##", PAGE, re.S | re.M)[1]
    return re.findall(r"```python\n(.*?)```", section, re.S)


def following(result, lines, url=""):
    """The names that the page's lines define."""
    code, names = "\n".join([*blocks("Reproduce the reported figures"), *lines]), {}
    code = code.replace("runs/tickets", str(result.path))
    exec(code.replace("http://localhost:8000", url), names)
    return names


def reply(body):
    """A chat completion from transformers, with vLLM's `prompt_logprobs`."""
    model, tokenizer = talker()
    ids = tokenizer.apply_chat_template(
        body["messages"],
        add_generation_prompt=body.get("add_generation_prompt", True),
        continue_final_message=body.get("continue_final_message", False),
    )["input_ids"]
    assert body["temperature"] == 0
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    content = generated(ids, body["max_tokens"])
    if "response_format" in body:
        schema = body["response_format"]["json_schema"]["schema"]
        [(name, allowed)] = schema["properties"].items()
        content = json.dumps({name: allowed["enum"][-1]})
    top = [
        {"token": tokenizer.decode(token), "logprob": logprob.item()}
        for logprob, token in zip(*logprobs[-1].topk(body.get("top_logprobs", 0)), strict=True)
    ]
    read = [{token: {"logprob": logprobs[at, token].item()}} for at, token in enumerate(ids[1:])]
    choice = {"message": {"content": content}, "logprobs": {"content": [{"top_logprobs": top}]}}
    return {"choices": [choice], "prompt_logprobs": [None, *read]}


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/chat/completions"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply(body)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def value(chat, shots=3, one_token=False):
        return ameicl.value(
            rows(30, 0, KINDS),
            rows(70, 40, KINDS),
            TEST,
            engine=talking_engine(),
            out=tmp_path_factory.mktemp("run"),
            chat=chat,
            template=None if chat else PLAIN,
            shots=shots,
            budget=80_000,
            labels=dict(zip(LABELS, "crh", strict=True)) if one_token else None,
        )

    return value


def assert_reproduced(result, names, figures=FIGURES):
    answers = [names["answers"](row["text"]) for row in TEST]
    gold = [result.task.label_words.get(row["label"], row["label"]) for row in TEST]
    for figure in figures:
        right = sum(each[figure] == label for each, label in zip(answers, gold, strict=True))
        assert 100 * right / len(TEST) == pytest.approx(result.about["test"][figure]), figure


@pytest.mark.parametrize(("chat", "shots"), [(True, 3), (True, 0), (False, 3)])
def test_with_transformers(chat, shots, run):
    result = run(chat, shots)
    assert result.program.layout.label_of == dict(zip(WORDS, LABELS, strict=True))
    figures = FIGURES if chat else FIGURES[::2]  # the plain run keeps no offsets
    assert len({0, *(result.about["test"][figure] for figure in figures)}) == len(figures) + 1
    assert_reproduced(result, following(result, blocks("With transformers")), figures)


@pytest.mark.parametrize("shots", [3, 0])
def test_with_a_chat_endpoint(shots, run, url):
    result = run(True, shots)
    names = following(result, blocks("With a chat endpoint")[:1], url)
    assert_reproduced(result, names)
    assert names["constrained"]("1 E") == result.task.labels[-1]


def test_with_an_endpoint_that_gives_only_the_likeliest_tokens(run, url):
    result = run(True, one_token=True)
    names = following(result, blocks("With a chat endpoint"), url)
    assert_reproduced(result, names, ["accuracy"])
