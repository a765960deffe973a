"""`ameicl serve --run`, as a real process."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import example_rows, serving

import ameicl

pytestmark = pytest.mark.slow
TEXTS = [row["text"] for row in example_rows("test")[:12]]


@pytest.fixture(scope="module")
def client(tiny_run, tmp_path_factory):
    log = tmp_path_factory.mktemp("classify") / "log"
    with (
        serving(log, "--run", tiny_run.path, AMEICL_API_KEY="sesame") as (url, _),
        httpx.Client(
            base_url=url, headers={"Authorization": "Bearer sesame"}, timeout=120
        ) as opened,
    ):
        yield opened


@pytest.mark.parametrize("mode", ["best", "prompt", "neighbours", "readout"])
def test_concurrent_answers_equal_those_of_predict(client, tiny_run, tiny_engine, mode):
    found = ameicl.predict(tiny_run, [{"text": text} for text in TEXTS], tiny_engine, mode=mode)

    def ask(text):
        return client.post("/classify", json={"texts": [text, ""], "mode": mode}).json()

    with ThreadPoolExecutor(12) as threads:
        for reply, expected in zip(threads.map(ask, TEXTS), found.records, strict=True):
            answer, empty = reply["predictions"]
            assert (reply["mode"], answer["label"], empty["label"]) == (
                found.mode,
                expected["prediction"],
                None,
            )
            shares = {label: expected[f"p_{label}"] for label in tiny_run.task.labels}
            assert answer["probabilities"] == pytest.approx(shares, abs=1e-3)


def test_refusals(client):
    assert client.post("/classify", json={"rows": [{"id": "7", "text": "late"}]}).status_code == 200
    assert httpx.post(f"{client.base_url}/classify", json={"texts": TEXTS}).status_code == 401
    for body, status, message in (
        ({}, 400, "either texts or rows"),
        ({"texts": ["a"], "mode": "vote"}, 400, "no mode 'vote'"),
        ({"texts": ["a"] * 10_001}, 422, "10000"),
        ({"texts": ["a" * 1_000_000]}, 400, "cannot fit"),
    ):
        reply = client.post("/classify", json=body)
        assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True)
