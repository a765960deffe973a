"""Send a running server 10,000 valid and invalid requests, check each answer, and watch its memory.

ameicl serve --model distilbert/distilgpt2 --dtype float32
python scripts/soak.py http://localhost:8000 sst2/train.jsonl
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from ameicl import Settings
from ameicl.bench.speed.loads import Loads
from ameicl.engine.factory import EngineSpec

ROUNDS, REQUESTS, CLIENTS = 10, 1000, 32
PREFIXES = 400  # more than the server's cache holds
FAULTS: list[dict[str, Any]] = [
    {"labels": []},
    {"labels": [""]},
    {"queries": ["word " * 3000]},
    {"queries": "not a list"},
    {"gold": [99]},
    {"temperature": 1},
    {"prefixes": ["a"] * 2000, "queries": ["b"] * 2000},
]


def resident_mb(client: httpx.Client) -> int:
    families = {f.name: f for f in text_string_to_metric_families(client.get("/metrics").text)}
    return round(families["process_resident_memory_bytes"].samples[0].value / 1e6)


def main(url: str, data: str) -> None:
    client = httpx.Client(base_url=url, timeout=600)
    model = client.get("/v1/models").json()["data"][0]["id"]
    spec = EngineSpec(model, "hf", "float32")
    load = Loads(data, spec, Settings()).draw(PREFIXES, 6)
    with spec.opened() as engine:
        expected = engine.score(load.prefixes, load.queries, load.labels).logprobs

    def is_right(seed: int) -> bool:
        rng = np.random.default_rng(seed)
        prefix, asked = rng.integers(PREFIXES), rng.permutation(6)[: rng.integers(1, 3)]
        body = {
            "prefixes": [load.prefixes[prefix]],
            "queries": [load.queries[query] for query in asked],
            "labels": load.labels,
        }
        if rng.random() < 0.2:
            return client.post("/score", json=body | rng.choice(FAULTS)).is_client_error
        if rng.random() < 0.3:
            body["gold"] = [0] * len(asked)
        got = client.post("/score", json=body).raise_for_status().json()["logprobs"]
        return np.allclose(got[0], expected[prefix, asked], rtol=0, atol=1e-3)

    with ThreadPoolExecutor(CLIENTS) as threads:
        for sent in range(REQUESTS, (ROUNDS + 1) * REQUESTS, REQUESTS):
            wrong = REQUESTS - sum(threads.map(is_right, range(sent - REQUESTS, sent)))
            print(f"{sent:6} requests: {wrong} wrong, {resident_mb(client)} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
