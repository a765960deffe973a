"""A vLLM server that the user runs."""

import hashlib
import math
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

import numpy as np

from ameicl.engine.backends.connection import Connection, Overloaded
from ameicl.engine.backends.next_token import Answers, NextTokenEngine, Request
from ameicl.engine.base import ModelInfo
from ameicl.engine.encoding import Encoder
from ameicl.engine.fingerprint import Fingerprint, probe
from ameicl.engine.job import length, unpack
from ameicl.errors import EngineError

_PROMPTS_PER_REQUEST = 128  # the server takes 1,024; fewer keep a retry cheap
_NO_CACHE = 1 << 30  # a block that no prompt fills
# Under `--logprobs-mode processed_logprobs`, the server's sampling defaults would move the scores.
_NO_SAMPLING = {
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
}


@dataclass(frozen=True)
class Card:
    """An entry of /v1/models."""

    id: str
    root: str  # what the server loaded: a Hugging Face id, or a folder on its own machine
    parent: str | None  # the base model of a LoRA adapter
    context: int | None
    owner: str | None

    @classmethod
    def all_of(cls, reply: dict[str, Any]) -> list["Card"]:
        if not reply["data"]:
            raise ValueError("no models")
        return [
            cls(
                str(card["id"]),
                str(card.get("root") or card["id"]),
                card.get("parent"),
                card.get("max_model_len"),
                card.get("owned_by"),
            )
            for card in reply["data"]
        ]


class VLLMServerEngine(NextTokenEngine):
    batch_tokens = 1 << 16

    def __init__(
        self, connection: Connection, served_name: str, info: ModelInfo, encoder: Encoder
    ) -> None:
        self._connection = connection
        self._model = served_name
        self.info, self.encoder = info, encoder
        self.name = f"vllm server at {connection.url}"
        self._prompts = _PROMPTS_PER_REQUEST
        self._turns = Lock()
        self._settings: set[str] = set()  # of the servers that have answered since the last probe
        self._fingerprint = self._latest = self._probe()
        self.info = replace(info, revision=self._fingerprint.after(info.revision))
        metrics = self._metrics()
        block = re.search(r'^vllm:cache_config_info\{(?:.*,)?block_size="(\d+)"', metrics, re.M)
        caching = 'enable_prefix_caching="True"' in metrics
        self.block_size = int(block[1]) if block and caching else _NO_CACHE

    def _metrics(self) -> str:
        try:
            return self._connection.request("/metrics", retries=0).text
        except EngineError:  # a gateway may hide them
            return ""

    def _counts(self) -> tuple[int, int]:
        """Tokens that the server has looked up in its prefix cache, and found there."""
        metrics = self._metrics()

        def total(name: str) -> int:
            found = re.findall(rf"^vllm:prefix_cache_{name}_total\{{.*\}} (\S+)", metrics, re.M)
            return round(sum(map(float, found)))

        return total("queries"), total("hits")

    def _probe(self) -> Fingerprint:
        self._settings.clear()
        readings = self._read(probe(self.encoder), lambda asked: Answers(self._send(asked), 0))
        # The likeliest token has at least an even share, and the others no more than it leaves.
        top = readings.arrays["top_logprob"]
        shares = [
            np.logaddexp.reduce(np.unique([*row, best]))
            for row, best in zip(readings.logprobs, top, strict=True)
        ]
        if top.min() < -math.log(self.info.vocab) - 0.01 or max(shares) > 0.01:
            raise EngineError(
                f"{self._connection.url} answers with logits, not log-probabilities; "
                "start it with --logprobs-mode raw_logprobs, vLLM's default"
            )
        return Fingerprint.of(readings.logprobs, max(self._settings))

    def _check_unchanged(self) -> None:
        """Raise unless the model that we connected to gave the answers since the last probe."""
        answered = self._settings - {self._latest.settings}
        self._latest = self._probe()
        if answered - {self._latest.settings} or not self._fingerprint.repeats(self._latest):
            self._latest = self._fingerprint
            raise EngineError(
                f"{self._connection.url} now runs other weights or another dtype as "
                f"{self._connection.redact(self._model)}; start it as it was to resume"
            )

    def _ask(self, requests: list[Request]) -> Answers:
        before, prompts = self._counts(), self._prompts
        self._settings.clear()
        logprobs = self._send(requests)
        queried, hits = (now - then for now, then in zip(self._counts(), before, strict=True))
        self._check_unchanged()
        if self._prompts == prompts:  # nothing was refused, so the queue may have room for more
            self._prompts = min(2 * prompts, _PROMPTS_PER_REQUEST)
        # The counters cover all of the server's clients, so they are ours only if they add up.
        alone = queried == sum(length(ids) for ids, _ in requests)
        return Answers(logprobs, hits if alone else self._expected_hits(requests))

    def _send(self, requests: list[Request]) -> list[dict[int, float]]:
        by_tokens: dict[tuple[int, ...], list[int]] = {}
        for index, (_, tokens) in enumerate(requests):
            by_tokens.setdefault(tokens, []).append(index)
        batches = sorted(
            indices[start : start + _PROMPTS_PER_REQUEST]
            for indices in by_tokens.values()
            for start in range(0, len(indices), _PROMPTS_PER_REQUEST)
        )
        replies = self._connection.map(self._fit, ([requests[i] for i in b] for b in batches))
        logprobs: list[dict[int, float]] = [{} for _ in requests]
        for batch, reply in zip(batches, replies, strict=True):
            for index, found in zip(batch, reply, strict=True):
                if not found.keys() >= set(requests[index][1]):
                    raise EngineError(
                        f"{self._connection.url} ignores logprob_token_ids; use vLLM 0.32+"
                    )
                logprobs[index] = found
        return logprobs

    def _fit(self, batch: list[Request]) -> list[dict[int, float]]:
        """Send a batch in parts that the server's queue has room for."""
        logprobs: list[dict[int, float]] = []
        while (done := len(logprobs)) < len(batch):
            size = self._prompts
            try:
                # Single prompts take turns, so that none uses up its retries behind the others.
                with self._turns if size == 1 else nullcontext():
                    logprobs += self._complete(batch[done : done + size], divisible=size > 1)
            except Overloaded:
                self._prompts = min(self._prompts, size // 2)
        return logprobs

    def _complete(self, part: list[Request], divisible: bool) -> list[dict[int, float]]:
        def parse(reply: dict[str, Any]) -> list[dict[int, float]]:
            settings = reply.get("system_fingerprint")
            self._settings.add(
                hashlib.sha256(settings.encode()).hexdigest()[:8] if settings else ""
            )
            found = {c["index"]: c["logprobs"]["top_logprobs"][0] for c in reply["choices"]}
            return [
                {int(k.removeprefix("token_id:")): float(v) for k, v in found[index].items()}
                for index in range(len(part))
            ]

        body = {
            "model": self._model,
            "prompt": [unpack(ids) for ids, _ in part],
            "max_tokens": 1,
            "logprobs": 1,
            "logprob_token_ids": part[0][1],
            "return_tokens_as_token_ids": True,
            **_NO_SAMPLING,
        }
        return self._connection.read("/v1/completions", parse, body, divisible=divisible)

    def close(self) -> None:
        self._connection.close()
