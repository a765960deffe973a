"""Engines behind a URL: an ameicl server, or a vLLM server."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ameicl.engine.backends.connection import Connection
from ameicl.engine.backends.vllm_remote import VLLMServerEngine
from ameicl.engine.base import Engine, ModelInfo
from ameicl.engine.checkpoint import Checkpoint
from ameicl.engine.encoding import Encoder
from ameicl.engine.job import WIDTH, Job, Readings, shared_lengths, unpack
from ameicl.errors import EngineError, InputError


class RemoteEngine(Engine):
    """`ameicl serve`. Text is tokenised here, with the server's own tokenizer."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        about = connection.request("/engine").json()
        self.info = ModelInfo(**about["info"])
        self.has_hidden_states = about["has_hidden_states"]
        self.batch_tokens = about["batch_tokens"]
        self._request_tokens = min(
            about["limits"]["request_tokens"], about["limits"]["body_bytes"] // 8
        )
        self._request_scores = about["limits"]["request_scores"]
        backend = Tokenizer.from_str(about["tokenizer"])
        self.encoder = Encoder(
            PreTrainedTokenizerFast(tokenizer_object=backend, **about["tokenizer_options"])
        )
        self.name = f"ameicl server at {connection.url}, running {about['name']}"

    def _parts(self, job: Job) -> Iterator[range]:
        step = max(1, self._request_scores // (job.width + 1024 * job.hidden))
        for calls in job.slices(self._request_tokens):
            yield from (calls[at : at + step] for at in range(0, len(calls), step))

    def _cost(self, job: Job) -> int:
        bodies = (_body(job.take(calls)) for calls in self._parts(job))
        return sum(reply["tokens"] for reply in self._connection.post_all("/cost/tokens", bodies))

    def _run(self, job: Job) -> Readings:
        parts = list(self._parts(job))
        replies = self._connection.post_all("/score/tokens", (_body(job.take(p)) for p in parts))
        return Readings.merge(list(zip(parts, map(_readings, replies), strict=True)))

    def close(self) -> None:
        self._connection.close()


def _body(job: Job) -> dict[str, Any]:
    sets = {labels: index for index, labels in enumerate(dict.fromkeys(job.labels))}
    shared = shared_lengths(job.contexts)
    return {
        "calls": [
            {"shared": n, "tokens": unpack(ids[n * WIDTH :]), "labels": sets[labels]}
            for n, ids, labels in zip(shared, job.contexts, job.labels, strict=True)
        ],
        "label_sets": [{"tokens": list(map(unpack, s.tokens)), "skip": s.skip} for s in sets],
        "gold": None if job.gold is None else [int(gold) for gold in job.gold],
        "normalize": job.normalize,
        "top": job.top,
        "hidden": job.hidden,
    }


def _readings(reply: dict[str, Any]) -> Readings:
    arrays = {name: np.array(rows) for name, rows in reply["arrays"].items()}
    # JSON has no infinity, so a label that a call lacks arrives as null.
    logprobs = arrays["logprobs"].astype(float)
    arrays["logprobs"] = np.where(np.isnan(logprobs), -np.inf, logprobs)
    return Readings(arrays, reply["computed_tokens"], reply["cached_tokens"])


def connect(
    url: str, model: str | None, revision: str | None, trust_remote_code: bool, **options: Any
) -> Engine:
    """Recognise the server at `url`. `options` are `concurrency`, `timeout` and `retries`."""
    connection = Connection(url, **options)
    try:
        cards = connection.request("/v1/models", retries=1).json()["data"]
        names = [card["id"] for card in cards]
    except (ValueError, KeyError, TypeError) as error:
        raise EngineError(f"{connection.url} is neither an ameicl nor a vLLM server") from error
    matching = [card for card in cards if model in (None, card["id"], card.get("root"))]
    if not matching:
        raise InputError(f"{connection.url} serves {', '.join(names)}, not {model}")
    card = matching[0]
    if card.get("owned_by") == "ameicl":
        return RemoteEngine(connection)
    try:
        checkpoint = Checkpoint.open(card.get("root") or card["id"], revision, trust_remote_code)
    except InputError:  # the root may be a folder on the server's machine
        checkpoint = Checkpoint.open(card["id"], revision, trust_remote_code)
    return VLLMServerEngine(connection, card, checkpoint)
