"""The engine for chat endpoints, against a stand-in for what hosted services do."""

import json
import logging
import threading
import time
import traceback
from contextlib import contextmanager
from itertools import groupby

import httpx
import numpy as np
import pytest
from chat_stand_in import Chat, error
from stand_ins import listening

import ameicl
from ameicl.engine.backends.connection import OPENAI_URL, key_variables
from ameicl.engine.base import Request, Turn

SECRET = "zebra7quartz"
PROMPT = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "yes"}]


@contextmanager
def connected(chat, **options):
    with listening(chat) as url, ameicl.load_engine("chat", url + chat.base, **options) as engine:
        yield engine


def shares(weights, labels, **abilities):
    """The labels' probabilities under a model with these weights, and the engine's name."""
    chat = Chat(lambda m: {"Cat": 1} if "animal" in str(m) else weights, **abilities)
    with connected(chat) as engine:
        return np.exp(engine.score([PROMPT], ["two"], labels).logprobs[0, 0]), engine.name


@pytest.mark.parametrize("top", [20, 8, 5])
def test_as_many_log_probabilities_as_the_server_allows_are_used(top):
    found, name = shares({"yes": 0.5, " Yes": 0.2, "no": 0.3}, ["no", "yes", "maybe"], top=top)
    assert f"top {top} log-probabilities" in name
    assert found[:2] == pytest.approx([0.3 * 0.99, 0.7 * 0.99])
    last_listed = 0.01 * 0.5 ** (top - 3)
    assert last_listed / 4 < found[2] < last_listed


@pytest.mark.parametrize("abilities", [{"prefill": True}, {}, {"schema": False}])
@pytest.mark.parametrize(
    "weights",
    [
        {"very good": 0.2, "very bad": 0.7, "neutral": 0.1},
        {"good": 0.6, "good enough": 0.3, "bad": 0.1},
        {"good": 0.2, "good enough": 0.7, "bad": 0.1},
    ],
)
def test_labels_that_share_the_written_token_are_told_apart(weights, abilities):
    found, _ = shares(weights, list(weights), **abilities)
    assert found.argmax() == np.argmax(list(weights.values()))
    if weights.get("good") != 0.6:  # there the turn ends, for which this server gives no figures
        assert found == pytest.approx(list(weights.values()), abs=0.02)


@pytest.mark.parametrize(("abilities", "way"), [({"prefill": True}, "prefill"), ({}, "constraint")])
def test_labels_that_share_another_token_are_told_apart_by_a_second_request(abilities, way):
    weights = {"very good": 0.1, "very bad": 0.3, "neutral": 0.1, "Well": 0.5}
    found, name = shares(weights, list(weights)[:3], **abilities)
    assert way in name
    assert found == pytest.approx([0.1, 0.3, 0.1], abs=0.01)


@pytest.mark.parametrize("abilities", [{"top": 0}, {"ignores_logprobs": True}])
@pytest.mark.parametrize(
    ("written", "labels", "wanted"),
    [
        ("**Not spam**.", ["spam", "not spam"], 1),
        ("It is not spam", ["spam", "not spam"], 1),
        ("10", ["1", "10"], 1),
        ("B. Paris", ["A", "B"], 1),
        ("a fine answer is B", ["A", "B"], 1),
        ("Отказ", ["согласие", "отказ"], 1),
        ("a", ["A", "a"], 1),
        ("Either yes or no", ["yes", "no"], None),
        ("nothing", ["yes", "no"], None),
    ],
)
def test_without_log_probabilities_the_written_answer_counts(written, labels, wanted, abilities):
    found, name = shares({written: 1}, labels, **abilities)
    assert "generated answers" in name
    assert (found > 0).all()
    assert (found.argmax() if np.ptp(found) else None) == wanted


@pytest.mark.parametrize(
    ("efforts", "sent", "logprobs"),
    [(("none", "low"), "none", "top"), (("minimal", "low"), "minimal", "none"), ((), None, "none")],
)
def test_a_reasoning_model_thinks_as_little_as_it_can(efforts, sent, logprobs):
    chat = Chat(efforts=efforts, system_role=False)
    with connected(chat) as engine:
        scores = engine.score([PROMPT], ["two"], ["no", "yes"])
        assert (engine.logprobs, engine.has_system_role) == (logprobs, False)
    assert scores.logprobs.argmax() == 1
    assert chat.calls[0].get("reasoning_effort") == sent
    assert scores.computed_tokens == chat.served[-1][1]  # with the reasoning tokens


def test_refusals_and_filtered_prompts_give_equal_finite_scores():
    def filtered(body):
        return "blocked" in str(body) and error(400, "Filtered.", "prompt", "content_filter")

    chat = Chat(lambda m: None if "refused" in str(m) else {"yes": 1}, before=filtered)
    with connected(chat) as engine:
        scores = engine.score([PROMPT], ["refused", "blocked", "fine"], ["no", "yes"]).logprobs[0]
        request = Request((Turn("system", "x"),), ["refused", "fine"], [("?",)] * 2)
        assert engine.generate([request], 4).texts == ["", "yes"]
    assert np.isfinite(scores).all()
    assert [bool(np.ptp(row)) for row in scores] == [False, False, True]


def test_calls_under_one_prompt_go_together_after_the_first_and_a_few_at_a_time():
    events, lock = [], threading.Lock()

    def slowly(body):
        for change in (1, -1):
            with lock:
                events.append((body["messages"][0]["content"], change))
            time.sleep(0.03 * (change > 0))

    prompts = [[{"role": "user", "content": text}, PROMPT[1]] for text in "abab"]
    with connected(chat := Chat(), concurrency=3) as engine:
        engine.probe()
        chat.before = slowly
        engine.score(prompts, list("uvwxyz"), ["no", "yes"])
    assert len(chat.calls) == 12  # repeated calls are sent once
    assert 1 < np.cumsum([change for _, change in events]).max() <= 3
    for text in "ab":
        assert [change for seen, change in events if seen == text][:2] == [1, -1]
    with connected(chat := Chat(), concurrency=1) as engine:
        engine.score(prompts, list("uvw"), ["no", "yes"])
    assert len(list(groupby(body["messages"][0]["content"] for body in chat.calls))) == 2


def test_a_rate_limit_holds_back_every_thread_for_as_long_as_it_asks():
    times = []

    def limited(body):
        times.append(time.monotonic())
        if len(times) == 2:
            return error(429, "Rate limit reached", Retry_After="0.8")
        return time.sleep(0.2 * (len(times) == 3))

    with connected(chat := Chat(), concurrency=2, retries=0) as engine:
        engine.probe()
        chat.before = limited
        engine.score([PROMPT], list("uvwxy"), ["no", "yes"])
    assert len(chat.calls) == 5
    assert times[3] - times[1] >= 0.8


@pytest.mark.parametrize(
    "answer",
    [error(429, "No credit", code="insufficient_quota"), error(429, "Later", Retry_After="86400")],
)
def test_a_limit_that_waiting_will_not_lift_ends_the_run_at_once(answer):
    chat = Chat(before=lambda body: answer)
    with connected(chat) as engine, pytest.raises(ameicl.EngineError, match="429"):
        engine.probe()
    assert sum(path.endswith("completions") for path, _ in chat.seen) == 1


def test_a_prompt_that_the_server_cut_is_an_error():
    long = [{"role": "user", "content": "word " * 50}, PROMPT[1]]
    with connected(Chat(reads=2)) as engine, pytest.raises(ameicl.EngineError, match="read only"):
        engine.score([long], ["two"], ["no", "yes"])


def test_answers_of_another_model_are_refused():
    with connected(chat := Chat()) as engine:
        engine.probe()
        chat.snapshot = "chat-2026-06-01"
        with pytest.raises(ameicl.EngineError, match="chat-2026-06-01"):
            engine.score([PROMPT], ["two"], ["no", "yes"])


def test_the_budget_holds_for_text_with_far_more_tokens_than_it_seems():
    with connected(chat := Chat(), budget=1500) as engine, pytest.raises(ameicl.EngineError):
        engine.score([PROMPT], [f"{n}" + "!" * 200 for n in range(20)], ["no", "yes"])
    assert 1000 < chat.tokens <= 1500


def test_ollamas_cloud_models_are_paid_for_even_on_loopback():
    chat, tag = Chat(), {"name": "chat:latest", "digest": "0a1b", "remote_host": "chat.invalid"}

    def ollama(path, *rest):
        return (200, {"models": [tag]}) if path == "/api/tags" else chat(path, *rest)

    with (
        listening(ollama) as url,
        ameicl.load_engine("chat", url) as engine,
        pytest.raises(ameicl.InputError, match="state a budget"),
    ):
        engine.probe()
    assert not chat.served


def test_a_cut_off_answer_that_comes_as_an_error_is_taken_for_reasoning():
    def cut_off(body):
        words = "Could not finish the message because max_tokens or model output limit was reached."
        is_short = not chat.refusal(body) and body["max_completion_tokens"] < 40
        return is_short and error(400, words)

    with connected(chat := Chat(efforts=("low",), before=cut_off)) as engine:
        assert engine.score([PROMPT], ["two"], ["no", "yes"]).logprobs.argmax() == 1
        assert chat.snapshot in engine.info.revision


def test_a_base_other_than_v1_and_a_missing_name():
    with connected(Chat(base="/v1beta/openai")) as engine:
        assert engine.score([PROMPT], ["two"], ["no", "yes"]).logprobs.argmax() == 1
    with listening(Chat()) as url, pytest.raises(ameicl.InputError, match=r"--model.*chat, big"):
        ameicl.load_engine(engine=url)


@pytest.mark.parametrize("is_its_url", [False, True])
def test_openai_variables_go_only_to_their_own_url(is_its_url, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", SECRET)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Key: {SECRET}")
    monkeypatch.setenv("VLLM_API_KEY", "for-vllm")
    with listening(chat := Chat()) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1" if is_its_url else f"{url}/other/v1")
        with ameicl.load_engine("chat", url) as engine:
            engine.probe()
    assert "for-vllm" not in json.dumps(chat.seen)
    assert (SECRET in json.dumps(chat.seen)) == is_its_url
    assert chat.seen[-1][1].get("authorization") == (f"Bearer {SECRET}" if is_its_url else None)


def test_openais_key_is_looked_for_only_at_its_exact_address(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert key_variables(OPENAI_URL + "/") == ("OPENAI_API_KEY", "AMEICL_API_KEY")
    for old, new in (("https", "http"), (".com", ".com.invalid"), (".com", ".com:8443")):
        assert "OPENAI_API_KEY" not in key_variables(OPENAI_URL.replace(old, new))
    monkeypatch.setenv("OPENAI_BASE_URL", "https://chat.invalid/v1")
    assert "OPENAI_API_KEY" not in key_variables(OPENAI_URL)


@pytest.mark.parametrize("is_vllm", [True, False])
def test_vllms_key_goes_only_to_a_server_that_asks_as_vllm_does(is_vllm, monkeypatch):
    sent, refusal = [], {"error": "Unauthorized"} if is_vllm else error(401, "No key")[1]

    def handle(transport, request):  # in place of a connection
        sent.append(request.headers.get("Authorization"))
        return httpx.Response(401, json=refusal)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    monkeypatch.setenv("VLLM_API_KEY", SECRET)
    with pytest.raises(ameicl.EngineError, match="refused the API key"):
        ameicl.load_engine("chat", "https://chat.invalid/v1")
    assert (f"Bearer {SECRET}" in sent) == is_vllm


def test_a_redirect_is_not_followed(monkeypatch):
    monkeypatch.setenv("AMEICL_API_KEY", SECRET)
    with listening(other := Chat()) as elsewhere:
        moved = 307, {}, {"Location": f"{elsewhere}/v1/chat/completions"}
        chat = Chat(before=lambda body: moved)
        with connected(chat) as engine, pytest.raises(ameicl.EngineError, match="307"):
            engine.probe()
    assert chat.seen[-1][1]["authorization"] == f"Bearer {SECRET}"
    assert not other.seen


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_an_echoed_key_is_never_shown(status, caplog, monkeypatch):
    monkeypatch.setenv("AMEICL_API_KEY", SECRET)
    caplog.set_level(logging.DEBUG)
    chat = Chat(before=lambda body: error(status, f"Bad key {SECRET}", X_Request_Id=SECRET))
    with connected(chat, retries=0) as engine, pytest.raises(ameicl.EngineError) as caught:
        engine.probe()
    assert SECRET not in caplog.text + "".join(traceback.format_exception(caught.value))
