"""A real server process on loopback, with real clients."""

import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from support import ROOT, example_rows, few_shot, serving, tiny_tokenizer, wait_for

import ameicl
from ameicl.cli.main import run

LABELS = [" billing", " shipping problem"]
SMALL = {"prefixes": ["Ticket: "], "queries": ["late\nTeam:"], "labels": LABELS}
LARGE = {
    "prefixes": [f"{n} " * 40 for n in range(300)],
    "queries": [f"{n} " * 8 for n in range(300)],
    "labels": [" a"],
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def url(tiny_folder, log):
    with serving(
        log, "--model", tiny_folder, "--dtype", "float32", "--max-body-bytes", "2000000"
    ) as (address, _):
        yield address


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, timeout=120) as opened:
        yield opened


def metric(client, name):
    found = re.search(rf"^{re.escape(name)} (\S+)", client.get("/metrics").text, re.M)
    return float(found[1]) if found else 0.0


def computed(client):
    return metric(client, 'ameicl_tokens_total{source="computed"}')


def test_native_scores_and_the_prefix_cache(client, tiny_engine):
    prefixes, queries = few_shot()
    body = {"prefixes": prefixes, "queries": queries[:1], "labels": LABELS, "gold": [1]}
    first, second = (client.post("/score", json=body).json() for _ in range(2))
    expected = tiny_engine.score(**body)
    for reply in (first, second):
        np.testing.assert_allclose(reply["logprobs"], expected.logprobs, atol=1e-3)
        np.testing.assert_allclose(reply["direction"], expected.direction, atol=1e-3)
    assert second["computed_tokens"] < first["computed_tokens"] / 2


def test_layers_and_their_means_come_through_the_server(url, tiny_engine):
    prefixes, queries = few_shot()
    (requests,) = tiny_engine.requests(prefixes, queries, LABELS)
    with ameicl.load_engine(engine=url) as engine:
        assert engine.layers == tiny_engine.layers
        got, expected = (e.read(requests, layers=(1,), pooled=True) for e in (engine, tiny_engine))
    for name in ("states", "mean_states"):
        np.testing.assert_allclose(got.arrays[name], expected.arrays[name], atol=1e-3)


def test_a_valuation_against_the_server_matches_a_local_one(url, files, tiny_engine):
    with ameicl.load_engine(engine=url) as engine:
        remote = ameicl.value(files[0], engine=engine)
        assert ameicl.value(files[0], engine=engine, budget=30_000).tokens <= 30_000
    local = ameicl.value(files[0], engine=tiny_engine)
    assert remote.prompt == local.prompt
    pd.testing.assert_frame_equal(remote.values, local.values, atol=0.05)
    with pytest.raises(ameicl.InputError, match="not other"):
        ameicl.load_engine("other", url)


def test_sglang_and_vllm_endpoints(client, tiny_engine):
    tokens = [
        tiny_tokenizer()(label, add_special_tokens=False)["input_ids"][0]
        for label in (" billing", " shipping")
    ]
    expected = np.exp(
        tiny_engine.score(["my card"], [" was late", " ok"], [" billing", " shipping"]).logprobs[0]
    )
    body = {"query": "my card", "items": [" was late", " ok"], "label_token_ids": tokens}
    np.testing.assert_allclose(
        client.post("/v1/score", json=body).json()["scores"], expected, rtol=1e-3
    )
    swapped = body | {"query": " ok", "items": "my card", "item_first": True, "apply_softmax": True}
    shares = expected / expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        client.post("/v1/score", json=swapped).json()["scores"], shares[1:], rtol=1e-3
    )
    assert client.post("/v1/score", json=body | {"items": []}).json()["scores"] == []
    data = client.post("/generative_scoring", json=body).json()["data"]
    np.testing.assert_allclose([entry["score"] for entry in data], shares[:, 0], rtol=1e-3)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_lm_eval_gets_what_its_own_model_gives(
    url, client, tiny_run, tiny_folder, tmp_path, monkeypatch, batch_size
):
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    rows = example_rows("test")[batch_size : batch_size + 7]
    Path("task.yaml").write_text(ameicl.export(tiny_run, "lm-eval"))
    Path("test.jsonl").write_text(
        "\n".join(json.dumps({"text": r["text"], "answer": r["label"]}) for r in rows)
    )

    def evaluate(kind, **arguments):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        found = lm_eval.simple_evaluate(
            kind,
            arguments,
            ["ameicl_prompt"],
            batch_size=batch_size,
            device="cpu",
            task_manager=manager,
        )
        answers = [sample["filtered_resps"] for sample in found["samples"]["ameicl_prompt"]]
        return found["results"]["ameicl_prompt"]["acc,none"], np.array(answers, float)

    before = computed(client)
    ours = evaluate("local-completions", base_url=f"{url}/v1/completions", model=tiny_folder)
    theirs = evaluate("hf", pretrained=tiny_folder, dtype="float32", add_bos_token=False)
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3)
    texts = [tiny_run.prompt, *(f"Text: {row['text']}\nLabel: a b c" for row in rows)]
    each_once = sum(map(len, tiny_tokenizer()(texts)["input_ids"]))
    assert computed(client) - before < 1.25 * each_once


def test_the_documented_lm_eval_arguments_fit_a_long_prompt_to_the_window(url, tiny_folder):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    documented = re.search(r"base_url=\S+", (ROOT / "docs" / "serving.md").read_text())[0]
    here = {"http://localhost:8000": url, "openai-community/gpt2": tiny_folder, "1024": "512"}
    arguments = re.sub("|".join(here), lambda match: here[match[0]], documented)
    model = LocalCompletionsAPI.create_from_arg_string(arguments, {"max_retries": 1})
    request = Instance("loglikelihood", {}, ("my card " * 600, " billing"), 0)
    ((logprob, _),) = model.loglikelihood([request])
    assert logprob < 0


def test_concurrent_requests_share_batches_and_fail_alone(client, tiny_engine, log):
    prefixes, queries = few_shot(4, 32)
    expected = tiny_engine.score(prefixes, queries, LABELS).logprobs

    def ask(n):
        query = "secret words " * 300 if n % 5 == 0 else queries[n % 32]
        labels = LABELS[: 1 + n % 2]
        return client.post(
            "/score", json={"prefixes": [prefixes[n % 4]], "queries": [query], "labels": labels}
        )

    before = metric(client, "ameicl_batches_total")
    with ThreadPoolExecutor(32) as threads:
        replies = list(threads.map(ask, range(200)))
    for n, reply in enumerate(replies):
        if n % 5 == 0:
            assert (reply.status_code, "holds 512" in reply.text) == (400, True)
        else:
            np.testing.assert_allclose(
                reply.json()["logprobs"][0][0], expected[n % 4, n % 32, : 1 + n % 2], atol=1e-3
            )
    assert metric(client, "ameicl_batches_total") - before < 160
    assert "secret" not in log.read_text()


def test_a_large_request_yields_and_stops_when_its_client_leaves(url, client):
    before = computed(client)
    with closing(HTTPConnection(url.removeprefix("http://"))) as other:
        other.request("POST", "/score", json.dumps(LARGE), {"Content-Type": "application/json"})
        wait_for(lambda: computed(client) > before)
        assert client.post("/score", json=SMALL).status_code == 200
        assert metric(client, "ameicl_queued_requests") >= 1
    wait_for(lambda: metric(client, "ameicl_queued_requests") == 0, 5)
    client.post("/score", json=SMALL)
    settled = computed(client)
    time.sleep(0.5)
    assert computed(client) == settled
    assert settled - before < 300 * 300  # each of its calls takes a token at least


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/score", SMALL | {"queries": ["a" * 2_100_000]}, 413, "2,000,000 bytes"),
        (
            "/score",
            {"prefixes": ["a"] * 2000, "queries": ["b"] * 2000, "labels": ["c"]},
            413,
            "4,000,000 scores",
        ),
        (
            "/score",
            {"prefixes": ["1 " * 200] * 900, "queries": ["b"] * 900, "labels": ["c"]},
            413,
            "tokens",
        ),
        ("/score", SMALL | {"labels": []}, 422, "labels"),
        ("/score", SMALL | {"gold": [2]}, 400, "gold label 2"),
        ("/v1/score", {"query": "a", "items": [[1]], "label_token_ids": [1]}, 400, "both be text"),
        ("/v1/score", {"items": ["a"], "label_token_ids": [700]}, 400, "beyond the vocabulary"),
        (
            "/generative_scoring",
            {"query": [5] * 600, "items": [[1]], "label_token_ids": [1]},
            400,
            "holds 512",
        ),
        ("/v1/completions", {"prompt": "a", "max_tokens": 16}, 422, "max_tokens"),
    ],
)
def test_refusals_name_the_cause(client, path, body, status, message):
    reply = client.post(path, json=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("host", "status"),
    [("rebound.example", 403), ("[", 403), ("[::1]:80", 200), ("LOCALHOST", 200)],
)
def test_only_a_loopback_host_name_is_answered(client, host, status):
    assert client.get("/v1/models", headers={"Host": host}).status_code == status


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(url, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{url}/openapi.json",
        "--checks",
        "not_a_server_error",
    ]
    done = subprocess.run(
        [*command, "--max-examples", "60", "--seed", "0"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]


def test_the_key_the_queue_and_sigterm(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("AMEICL_API_KEY", raising=False)
    assert run(["serve", "--model", tiny_folder, "--host", "0.0.0.0"]) == 1
    assert "AMEICL_API_KEY" in capsys.readouterr().err
    arguments = ("--model", tiny_folder, "--max-queue", "1")
    with (
        serving(tmp_path / "log", *arguments, AMEICL_API_KEY="sesame") as (url, process),
        ThreadPoolExecutor(1) as threads,
    ):
        assert httpx.get(f"{url}/health").status_code == 200
        with pytest.raises(ameicl.EngineError, match="refused the API key"):
            ameicl.load_engine(engine=url)
        monkeypatch.setenv("AMEICL_API_KEY", "sesame")
        ameicl.load_engine(engine=url).close()
        client = httpx.Client(base_url=url, headers={"Authorization": "Bearer sesame"}, timeout=120)
        accepted = threads.submit(
            client.post, "/score", json=LARGE | {"prefixes": LARGE["prefixes"][:30]}
        )
        wait_for(lambda: computed(client))
        assert client.post("/score", json=SMALL).status_code == 429
        process.send_signal(signal.SIGTERM)
        assert np.shape(accepted.result().json()["logprobs"]) == (30, 300, 1)
        process.wait(30)
