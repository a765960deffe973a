"""Huge and malformed bodies, sent to a real server with its default limits."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from support import serving

KEY = "open-sesame"
MANY = 2_000_000
SCORE = {"prefixes": ["a"], "queries": ["b"], "labels": ["c"]}
SCORING = {"query": [1], "items": [[2]], "label_token_ids": [3]}
CALL = {"shared": 0, "tokens": [1], "labels": 0}
TOKENS = {"calls": [CALL], "label_sets": [{"tokens": [[1]]}]}
PATHS = [
    *("/score", "/score/tokens", "/cost/tokens", "/v1/score", "/generative_scoring"),
    *("/v1/completions", "/tokenize", "/detokenize"),
]
HUGE = {
    "integers as queries": ("/score", lambda: SCORE | {"queries": [1] * MANY}, 422, "queries.0"),
    "texts as gold": ("/score", lambda: SCORE | {"gold": [""] * MANY}, 422, "gold.0"),
    "unknown fields": ("/score", lambda: dict.fromkeys(range(MANY // 4), 0), 422, "500,000 fields"),
    "a float among ids": ("/v1/completions", lambda: {"prompt": [1] * MANY + [0.5]}, 422, "prompt"),
    "floats in an item": ("/v1/score", lambda: SCORING | {"items": [[0.5] * MANY]}, 422, "items"),
    "a null query": ("/generative_scoring", lambda: SCORING | {"query": [None] * MANY}, 422, "que"),
    "empty calls": ("/score/tokens", lambda: TOKENS | {"calls": [{}] * (MANY // 2)}, 422, "calls"),
    "negative ids": (
        "/cost/tokens",
        lambda: TOKENS | {"calls": [CALL | {"tokens": [-1] * MANY}]},
        422,
        "calls.0.tokens.0",
    ),
    "texts as ids": ("/detokenize", lambda: {"tokens": ["a"] * MANY}, 422, "tokens.0"),
    "empty lists": ("/tokenize", lambda: {"prompt": [[]] * 4 * MANY}, 413, "lists or objects"),
    "too many ids": ("/detokenize", lambda: {"tokens": [1] * 5 * MANY}, 413, "values"),
    # Commas and brackets inside a text are not counted as values.
    "a long text": ("/tokenize", lambda: {"prompt": '\\",[' * 3_000_000}, 400, "context window"),
}


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with (
        serving(log, "--model", tiny_folder, AMEICL_API_KEY=f" {KEY}\r") as (url, process),
        httpx.Client(base_url=url, headers=headers, timeout=60) as client,
    ):
        yield client, process
    assert KEY not in log.read_text()


def message(reply, status):
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert len(reply.content) < 1000
    return reply.json()["error"]["message"]


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads memory from /proc")
@pytest.mark.parametrize("case", HUGE)
def test_a_huge_invalid_body_is_refused_cheaply(server, case):
    client, process = server
    path, make, status, cause = HUGE[case]
    content = json.dumps(make(), separators=(",", ":"))
    before, waits = peak_megabytes(process), []
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(client.post, path, content=content)
        while not (waits and reply.done()):
            start = time.monotonic()
            assert client.get("/health").status_code == 200
            waits.append(time.monotonic() - start)
    assert cause in message(reply.result(), status)
    assert peak_megabytes(process) - before < 300
    assert max(waits) < 5


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"\xff\xfe", b"[" * 100_000, rb'{"model": "\ud83d"}', b'{"seed": NaN}'],
    ids=["empty", "cut", "binary", "nested", "surrogate", "nan"],
)
def test_a_body_that_is_not_json(server, path, content):
    assert "not valid JSON" in message(server[0].post(path, content=content), 422)


def test_other_errors_have_the_same_shape(server):
    client, _ = server
    assert client.post("/score", content=b"\xef\xbb\xbf" + json.dumps(SCORE).encode()).is_success
    assert "body" in message(client.post("/score", content="null"), 422)
    plain = client.post("/score", json=SCORE, headers={"Content-Type": "text/plain"})
    assert "Content-Type" in message(plain, 422)
    assert "Not Found" in message(client.post("/v1/chat/completions", json={}), 404)
    assert "Not Allowed" in message(wrong_method := client.get("/score"), 405)
    assert wrong_method.headers["Allow"] == "POST"
    assert KEY not in message(client.get("/engine", headers={"Authorization": "Bearer x"}), 401)
