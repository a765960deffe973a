"""Real vLLM, as a child process and as a server on loopback, against the Hugging Face engine."""

import os
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
from support import EXAMPLE, example_rows, few_shot, wait_for

import ameicl
from ameicl.engine.backends.vllm_local import environment
from ameicl.engine.job import Job, Labels, length, pack

MODEL = "distilbert/distilgpt2"
KEY = "sesame"
pytestmark = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def reference():
    return ameicl.load_engine(MODEL, "hf", "float32")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With a short queue, and sampling defaults that reach its log-probabilities."""
    log = tmp_path_factory.mktemp("vllm") / "log"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = (
        f"--model {MODEL} --host 127.0.0.1 --port {port} --dtype float32 --block-size 32 "
        f"--enforce-eager --api-key {KEY} --max-num-seqs 64 --max-num-queued-reqs 64 "
        "--logprobs-mode processed_logprobs "
        '--override-generation-config {"repetition_penalty":1.5,"top_k":3}'
    )
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *options.split()]
    process = subprocess.Popen(
        command, env=environment(), stdout=log.open("w"), stderr=subprocess.STDOUT
    )

    def answers():
        assert process.poll() is None, log.read_text()[-3000:]
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(answers, 600)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_API_KEY", KEY)
            with ameicl.load_engine(
                engine=f"http://127.0.0.1:{port}/v1", revision="main"
            ) as loaded:
                yield loaded
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def local():
    before = dict(os.environ)
    with ameicl.load_engine(MODEL, "vllm", "float32") as loaded:
        assert dict(os.environ) == before
        yield loaded


@pytest.fixture(params=["local", "server"])
def engine(request):
    return request.getfixturevalue(request.param)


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


def test_more_prompts_than_the_server_queues(server, reference):
    job = Job([pack([n, n + 1]) for n in range(300)], [Labels.of_tokens([5, 6])] * 300)
    np.testing.assert_allclose(server.run(job).logprobs, reference.run(job).logprobs, atol=1e-3)


def test_a_whole_valuation_runs_the_same_experiment(server, reference, monkeypatch):
    # A readout on hidden states would doubt other labels, and so steer the search otherwise.
    monkeypatch.setattr(reference, "has_hidden_states", False)
    pool, dev = example_rows()[:24], example_rows("dev")[:6]
    got, expected = (ameicl.value(pool, dev, engine=each) for each in (server, reference))
    assert got.prompt == expected.prompt
    np.testing.assert_allclose(got.values.generalization, expected.values.generalization, atol=0.05)
    assert got.values.robustness.corr(expected.values.robustness) > 0.99
    assert ameicl.value(pool, dev, engine=server, budget=25_000).tokens <= 25_000


SCRIPT = """
import sys

import psutil

import ameicl
from ameicl.engine.hf.engine import HFEngine

print("started")
load = HFEngine.load


def watched(*arguments, **options):
    print("children beside the robustness pass:", len(psutil.Process().children(recursive=True)))
    return load(*arguments, **options)


HFEngine.load = watched
result = ameicl.value(sys.argv[1], model=sys.argv[2], engine="vllm", budget=20_000, progress=False)
print(result.about["engine"].split()[0], result.values.robustness.notna().any())
"""


def test_a_script_needs_no_main_guard_and_vllm_ends_before_the_robustness_pass(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", EXAMPLE / "train.csv", MODEL]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    first, *loads, last = done.stdout.splitlines()
    assert (first, last) == ("started", "vllm True")
    assert set(loads) == {"children beside the robustness pass: 0"}
