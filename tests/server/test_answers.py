"""What the endpoints answer, held to the plain model and to the rules of vLLM and SGLang."""

import copy

import numpy as np
import pytest
import torch
from starlette.testclient import TestClient
from support import tiny_model, tiny_tokenizer

from ameicl.server.app import create_app
from ameicl.server.limits import Limits

TOKENS = {"calls": [{"shared": 0, "tokens": [5], "labels": 0}], "label_sets": [{"tokens": [[6]]}]}
SCORE = {"prefixes": ["a"], "queries": ["b"], "labels": [" c", " d"]}
SCORING = {"query": "<s>user</s>my card", "items": [" is late</s>"], "label_token_ids": [7, 8]}
COMPLETION = {"prompt": "<s>user</s>my card", "echo": True, "logprobs": 1, "max_tokens": 1}


def connected(engine):
    return TestClient(create_app(engine, Limits()), "http://localhost")


@pytest.fixture(scope="module")
def client(tiny_engine):
    with connected(tiny_engine) as opened:
        yield opened


@torch.no_grad()
def plain_logprobs(ids):
    return tiny_model("llama")(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


def ids_of(text, special=True):
    return tiny_tokenizer().encode(text, add_special_tokens=special)


@pytest.mark.parametrize("item_first", [False, True])
@pytest.mark.parametrize(("query", "item"), [("<s>user</s>my card", " is</s>"), ("a</", "s>b")])
def test_control_tokens_and_repeated_labels(client, query, item, item_first):
    body = {"query": query, "items": [item], "label_token_ids": [9, 8, 9], "apply_softmax": True}
    body["item_first"] = item_first
    order = -1 if item_first else 1
    p = np.exp(plain_logprobs(ids_of("".join([query, item][::order])))[-1, [9, 8, 9]])
    (scores,) = client.post("/v1/score", json=body).json()["scores"]
    np.testing.assert_allclose(scores, p / p.sum(), rtol=1e-3)
    first, second = [ids_of(query), ids_of(item, False)][::order]
    p = np.exp(plain_logprobs(first + second)[-1, [9, 8]])
    (entry,) = client.post("/generative_scoring", json=body).json()["data"]
    assert entry["score"] == pytest.approx(p[0] / p.sum(), rel=1e-3)


@pytest.mark.parametrize("special", [True, False])
def test_completions_read_control_tokens(client, special):
    ids = ids_of(COMPLETION["prompt"], special)
    expected = plain_logprobs(ids)
    body = COMPLETION | {"add_special_tokens": special}
    (choice,) = client.post("/v1/completions", json=body).json()["choices"]
    listed = choice["logprobs"]
    wanted = [*expected[range(len(ids) - 1), ids[1:]], expected[-1].max()]
    np.testing.assert_allclose(listed["token_logprobs"][1:], wanted, atol=1e-3)
    assert choice["text"] == COMPLETION["prompt"] + tiny_tokenizer().decode(expected[-1].argmax())
    assert listed["text_offset"][-1] == len("".join(listed["tokens"][:-1]))
    assert listed["tokens"][1] in listed["top_logprobs"][1]


@pytest.mark.parametrize(
    ("path", "body", "answer"),
    [
        ("/v1/completions", COMPLETION, "choices"),
        ("/v1/score", SCORING, "scores"),
        ("/generative_scoring", SCORING, "data"),
    ],
)
def test_only_fields_that_would_change_the_answer_are_errors(client, path, body, answer):
    harmless = {"top_p": 1, "stop": None, "n": 1, "presence_penalty": 0.0, "logit_bias": {}}
    harmless |= {"stream": False, "suffix": None, "temperature": None, "user": "u", "top_k": 5}
    client.post(path, json=body)  # so that both answers come from the same cache
    assert (
        client.post(path, json=body | harmless).json()[answer]
        == client.post(path, json=body).json()[answer]
    )
    changing = {"stop": ["a"], "n": 2, "presence_penalty": 1, "logit_bias": {"5": 9}, "typo": 1}
    for name, value in (changing | {"stream": True, "temperature": 0.7}).items():
        reply = client.post(path, json=body | {name: value})
        assert (reply.status_code, name in reply.json()["error"]["message"]) == (422, True)


def test_the_openai_client_scores_a_prompt_at_any_temperature(client):
    from openai import OpenAI

    openai = OpenAI(base_url="http://localhost/v1", api_key="none", http_client=client)
    reply = openai.completions.create(
        model="any", prompt="my card", max_tokens=0, echo=True, logprobs=0, temperature=1, top_p=1
    )
    assert reply.choices[0].logprobs.tokens == [
        tiny_tokenizer().decode(i) for i in ids_of("my card")
    ]


@pytest.mark.parametrize("path", ["/score/tokens", "/cost/tokens"])
def test_an_answer_names_the_model_that_gave_it(client, path):
    assert client.post(path, json=TOKENS).json()["info"] == client.get("/engine").json()["info"]


def test_a_score_of_minus_infinity_is_json(tiny_engine):
    def run(job):
        readings = tiny_engine.run(job)
        readings.logprobs[:, 0] = -np.inf
        return readings

    engine = copy.copy(tiny_engine)
    engine.run = run
    with connected(engine) as client:
        ((scores,),) = client.post("/score", json=SCORE).json()["logprobs"]
        assert (scores[0], scores[1] < 0) == (None, True)
        assert client.post("/score/tokens", json=TOKENS).json()["arrays"]["logprobs"] == [[None]]
        (choice,) = client.post("/v1/completions", json=COMPLETION).json()["choices"]
        assert choice["logprobs"]["token_logprobs"][1] == -9999
        assert client.post("/generative_scoring", json=SCORING).json()["data"][0]["score"] == 0
        alone = client.post("/generative_scoring", json=SCORING | {"label_token_ids": [7]})
        assert "probability of 0" in alone.json()["error"]["message"]


@pytest.mark.parametrize("step", ["check", "run"])
def test_an_unexpected_failure_is_json_and_quotes_no_text(tiny_engine, caplog, step):
    def fail(job):
        raise KeyError("private words")

    engine = copy.copy(tiny_engine)
    setattr(engine, step, fail)
    with connected(engine) as client:
        reply = client.post("/score", json=SCORE)
    assert (reply.status_code, "KeyError" in reply.json()["error"]["message"]) == (500, True)
    assert "private" not in reply.text + caplog.text
