"""A real Ollama and a real llama-server on loopback. `scripts/test --servers` installs them."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from support import wait_for

import ameicl

SERVERS = Path(os.environ.get("AMEICL_TEST_SERVERS", "missing"))
MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
LABELS = ["very good", "very bad"]
PROMPT = [
    {"role": "system", "content": "Label each message. Reply with one of: very good, very bad."},
    {"role": "user", "content": "great"},
    {"role": "assistant", "content": "very good"},
]
ROWS = [
    {"text": text, "label": label}
    for pair in (("great", "awful"), ("lovely", "boring"), ("superb", "terrible"), ("fun", "dull"))
    for text, label in zip(pair, LABELS, strict=True)
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SERVERS.is_dir(), reason="needs scripts/test --servers"),
]


@contextmanager
def running(start, log):
    """`start` gives the command and the environment for a port."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command, environment = start(port)

    def is_up():
        assert server.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/v1/models").is_success

    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        wait_for(is_up)
        yield f"http://127.0.0.1:{port}", environment
    finally:
        server.terminate()
        server.wait()


@contextmanager
def ollama(folder):
    program = SERVERS / "ollama/bin/ollama"

    def start(port):
        own = {"HOST": f"127.0.0.1:{port}", "MODELS": str(SERVERS / "models"), "NO_CLOUD": "1"}
        own = {f"OLLAMA_{name}": value for name, value in own.items()}
        return [program, "serve"], os.environ | own | {"HOME": str(folder)}

    with running(start, folder / "ollama.log") as (url, environment):
        if "smol" not in httpx.get(f"{url}/api/tags").text:
            from huggingface_hub import snapshot_download

            files = ["*.json", "*.txt", "model.safetensors"]
            shutil.copytree(snapshot_download(MODEL, allow_patterns=files), folder / "weights")
            recipe = f"FROM weights\nPARAMETER num_thread 1\nPARAMETER num_ctx {CONTEXT}\n"
            (folder / "Modelfile").write_text(recipe)
            subprocess.run([program, "create", "smol"], env=environment, cwd=folder, check=True)
        yield url


@contextmanager
def llama_cpp(folder):
    if not list(SERVERS.glob("models/manifests/*")):
        with ollama(folder):  # which converts the weights
            pass
    converted = max(SERVERS.glob("models/blobs/*"), key=lambda path: path.stat().st_size)
    programs, weights = SERVERS / "llama.cpp/bin", folder / "smol.gguf"
    # This build runs 8-bit weights three times as fast.
    quantize = [programs / "llama-quantize", converted, weights, "Q8_0", "1"]
    subprocess.run(quantize, check=True, capture_output=True)

    def start(port):
        options = f"--host 127.0.0.1 --port {port} -t 1 -c {CONTEXT} -np 1 --alias smol"
        program = programs / "llama-server"
        return [program, "-m", weights, "--chat-template", "chatml", *options.split()], None

    with running(start, folder / "llama.log") as (url, _):
        yield url


@pytest.fixture(scope="session")
def exact():
    with ameicl.load_engine(MODEL, "hf", "float32") as engine:
        return engine.score([PROMPT], ["awful"], LABELS).logprobs


@pytest.fixture(scope="module", params=[ollama, llama_cpp])
def url(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("server")) as url:
        yield url


@pytest.mark.usefixtures("exact")  # so that no server waits while that model loads
def test_a_valuation_its_predictions_and_its_export(url, tmp_path):
    from openai import OpenAI

    options = {"model": "smol", "engine": url, "shots": 2, "instruction": "Rate it."}
    with pytest.raises(ameicl.InputError, match="least that works") as caught:
        ameicl.value(ROWS[:6], ROWS[6:], budget=1, **options)
    budget = int(str(caught.value).split()[-1])
    result = ameicl.value(ROWS[:6], ROWS[6:], budget=budget, out=tmp_path, **options)
    assert 0 < result.record.tokens <= budget
    assert result.values.value.notna().all()
    is_ollama = result.record.engine.startswith("Ollama")
    assert ("top 20 " if is_ollama else "top 200 ") in result.record.engine
    assert ("constraint" if is_ollama else "prefill") in result.record.engine
    assert is_ollama or result.record.cached_tokens > result.record.tokens / 2

    with ameicl.load_engine("smol", url) as engine:
        found = ameicl.predict(result, ROWS[6:], engine, mode="prompt")
    good, bad = (row["p_very good"] for row in found.records)
    assert good != bad  # the labels share their first token

    body = json.loads(ameicl.export(result, "openai"))
    body["messages"][-1]["content"] = body["messages"][-1]["content"].format(text="splendid")
    with OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        answer = client.chat.completions.create(**body).choices[0].message.content
    assert json.loads(answer)["label"] in result.task.labels


def test_scores_are_those_of_the_model_and_no_prompt_is_cut(exact, url):
    with ameicl.load_engine("smol", url) as engine:
        assert CONTEXT - 100 < engine.info.context < CONTEXT
        assert np.abs(engine.score([PROMPT], ["awful"], LABELS).logprobs - exact).max() < 0.4
        long = [PROMPT[0], {"role": "user", "content": "cat " * CONTEXT}, PROMPT[2]]
        with pytest.raises(ameicl.EngineError, match="context"):
            engine.score([long], ["awful"], LABELS)
