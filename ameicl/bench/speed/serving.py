"""Many clients send small requests that share a few prefixes, to servers that the user runs."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from ameicl.bench.measure import timed
from ameicl.bench.speed.loads import Loads
from ameicl.engine.backends.connection import Connection
from ameicl.engine.job import Job, unpack
from ameicl.engine.tokens import with_tokenizer
from ameicl.errors import EngineError

_PREFIXES = 8
_QUERIES_PER_REQUEST = 4


def _send(
    clients: Sequence[Connection], model: str, bodies: list[dict[str, Any]]
) -> tuple[np.ndarray, np.ndarray]:
    """Each request's seconds, and the first label's probability for each query."""
    waiting = iter(enumerate(bodies))
    seconds, scores = np.zeros(len(bodies)), np.zeros((len(bodies), _QUERIES_PER_REQUEST))

    def work(client: Connection) -> None:
        for index, body in waiting:
            start = time.perf_counter()
            data = client.request("/generative_scoring", body | {"model": model}).json()["data"]
            seconds[index] = time.perf_counter() - start
            scores[index] = [entry["score"] for entry in data]

    with ThreadPoolExecutor(len(clients)) as threads:
        list(threads.map(work, clients))
    return seconds, scores.ravel()


def serving(
    loads: Loads, urls: Sequence[str], clients: int, requests: int, repeats: int
) -> list[dict[str, Any]]:
    """ameicl and vLLM both answer /generative_scoring, so both get the very same requests."""
    rates: dict[str, list[float]] = {}
    latencies: dict[str, list[float]] = {}
    with loads.spec.opened() as opened, ExitStack() as stack:
        engine = with_tokenizer(opened, "this benchmark")
        connections = {
            url: [stack.enter_context(closing(Connection(url))) for _ in range(clients)]
            for url in urls
        }
        for repeat in range(-1, repeats):  # the first warms up
            load = loads.draw(_PREFIXES, requests * _QUERIES_PER_REQUEST)
            labels = load.job(loads.encoder).labels[0]
            bodies, contexts = [], []
            for index in range(requests):
                prefix = engine.encoder.start(
                    engine.encoder.encode(load.prefixes[index % _PREFIXES])
                )
                items = list(map(engine.encoder.encode, load.queries[index::requests]))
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
            seconds, expected = timed(partial(engine.run, job))
            results = {"in process": (seconds, np.zeros(0))}
            for url, own in connections.items():
                card = own[0].request("/v1/models").json()["data"][0]
                seconds, (waits, scores) = timed(partial(_send, own, card["id"], bodies))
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
