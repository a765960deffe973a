"""Many clients send small requests that share a few prefixes, to servers that the user runs."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from ameicl.bench.loads import Loads
from ameicl.bench.measure import timed
from ameicl.engine.connection import Connection
from ameicl.engine.job import Job, unpack
from ameicl.errors import EngineError

_PREFIXES = 8
_QUERIES_PER_REQUEST = 4


def _send(
    server: Connection, card: dict[str, Any], bodies: list[dict[str, Any]], clients: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each request's seconds, and the first label's probability for each query."""

    def one(body: dict[str, Any]) -> tuple[float, list[float]]:
        start = time.perf_counter()
        data = server.request("/generative_scoring", body | {"model": card["id"]}).json()["data"]
        return time.perf_counter() - start, [entry["score"] for entry in data]

    with ThreadPoolExecutor(clients) as threads:
        seconds, scores = zip(*threads.map(one, bodies), strict=True)
    return np.array(seconds), np.ravel(scores)


def serving(
    loads: Loads, urls: Sequence[str], clients: int, requests: int, repeats: int
) -> list[dict[str, Any]]:
    """ameicl and vLLM both answer /generative_scoring, so both get the very same requests."""
    rates: dict[str, list[float]] = {}
    latencies: dict[str, list[float]] = {}
    with loads.spec.opened() as engine:
        for repeat in range(-1, repeats):  # the first warms up
            count = clients if repeat < 0 else requests
            load = loads.draw(_PREFIXES, count * _QUERIES_PER_REQUEST)
            labels = load.job(loads.encoder).labels[0]
            bodies, contexts = [], []
            for index in range(count):
                prefix = engine.encoder.start(
                    engine.encoder.encode(load.prefixes[index % _PREFIXES])
                )
                items = list(map(engine.encoder.encode, load.queries[index::count]))
                contexts += [prefix + item for item in items]
                bodies.append(
                    {
                        "query": unpack(prefix),
                        "items": list(map(unpack, items)),
                        "label_token_ids": labels.fork_tokens,
                        "apply_softmax": False,
                    }
                )
            job = Job(contexts, [labels.of_tokens(labels.fork_tokens)] * len(contexts))
            seconds, expected = timed(lambda: engine.run(job))  # noqa: B023
            results = {"in process": (seconds, np.zeros(0))}
            for url in urls:
                with closing(Connection(url)) as server:
                    card = server.request("/v1/models").json()["data"][0]
                    seconds, (waits, scores) = timed(lambda: _send(server, card, bodies, clients))  # noqa: B023
                if (error := np.abs(np.log(scores) - expected.logprobs[:, 0]).mean()) > 0.3:
                    raise EngineError(
                        f"{url} disagrees with the engine by {error:.2f} in log-probability"
                    )
                results[f"{card['owned_by']} server {urls.index(url) + 1}"] = (seconds, waits)
            for name, (seconds, waits) in results.items() if repeat >= 0 else ():
                rates.setdefault(name, []).append(len(job) / seconds)
                latencies.setdefault(name, []).extend(1000 * waits)
    return [
        {
            "model": loads.spec.model,
            "peer": name,
            "clients": clients,
            "queries_per_s": np.median(rates[name]),
            "slowest": min(rates[name]),
            "fastest": max(rates[name]),
            **{
                f"p{q}_ms": np.percentile(latencies[name], q) if latencies[name] else None
                for q in (50, 99)
            },
        }
        for name in rates
    ]
