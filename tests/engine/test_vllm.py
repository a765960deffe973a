"""Real vLLM, in process and as a server on loopback, against the Hugging Face engine."""

import os
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
from support import example_rows, few_shot, wait_for

import ameicl
from ameicl.engine.job import Job, Labels, length, pack

MODEL = "distilbert/distilgpt2"
KEY = "sesame"
pytestmark = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def reference():
    return ameicl.load_engine(MODEL, "hf", "float32")


def _server(log):
    from ameicl.engine.backends.vllm_local import environment

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        MODEL,
        "--host",
        "127.0.0.1",
    ]
    command += [
        "--port",
        str(port),
        "--dtype",
        "float32",
        "--block-size",
        "32",
        "--enforce-eager",
        "--api-key",
        KEY,
    ]
    process = subprocess.Popen(
        command, env=os.environ | environment(), stdout=log.open("w"), stderr=subprocess.STDOUT
    )

    def answers():
        assert process.poll() is None, log.read_text()[-3000:]
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(answers, 300)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_API_KEY", KEY)
            yield ameicl.load_engine(engine=f"http://127.0.0.1:{port}/v1")
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module", params=["in process", "server"])
def engine(request, tmp_path_factory):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if request.param == "server":
        yield from _server(tmp_path_factory.mktemp("vllm") / "log")
    else:
        with ameicl.load_engine(MODEL, "vllm", "float32") as loaded:
            yield loaded


def test_scores_match_and_hit_the_cache(engine, reference):
    prefixes, queries = few_shot(3, 12, shots=6)
    labels = [" billing", " lost_or_stolen_card", " lost_parcel", " zyxqv"]
    (job,) = engine.jobs(prefixes, queries, labels[:1])
    readings = engine.run(job)
    blocks = sum(length(engine.encoder.encode(prefix)) // engine.block_size for prefix in prefixes)
    assert readings.cached_tokens > 0.8 * blocks * engine.block_size * (len(queries) - 1) > 0
    assert readings.computed_tokens <= engine.cost(job)
    got, expected = (each.score(prefixes, queries[:3], labels) for each in (engine, reference))
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-3)


def test_more_labels_than_one_request_takes(engine, reference):
    job = Job([pack(range(100, 140))], [Labels.of_tokens(range(0, 30_000, 100))], top=True)
    got, expected = engine.run(job).arrays, reference.run(job).arrays
    for name in ("logprobs", "top_token", "top_logprob"):
        np.testing.assert_allclose(got[name], expected[name], atol=1e-3)


def test_a_whole_valuation_runs_the_same_experiment(engine, reference):
    pool, dev = example_rows()[:24], example_rows("dev")[:6]
    got, expected = (ameicl.value(pool, dev, engine=each) for each in (engine, reference))
    assert got.prompt == expected.prompt
    np.testing.assert_allclose(got.values.generalization, expected.values.generalization, atol=0.05)
    assert got.values.robustness.corr(expected.values.robustness) > 0.5
    assert ameicl.value(pool, dev, engine=engine, budget=25_000).tokens <= 25_000


def test_without_local_weights_values_are_clean_and_say_so(engine, monkeypatch):
    if not engine.spec.is_remote:
        pytest.skip("only a server can run without local weights")
    monkeypatch.setattr("ameicl.engine.checkpoint.has_local_weights", lambda *_: False)
    result = ameicl.value(example_rows()[:12], example_rows("dev")[:3], engine=engine)
    assert result.values.robustness.isna().all()
    assert "clean scores only" in repr(result)
