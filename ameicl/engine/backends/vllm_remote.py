"""A vLLM server that the user runs."""

import re
from typing import Any

from ameicl.engine.backends.connection import Connection
from ameicl.engine.backends.next_token import Answers, NextTokenEngine, Request
from ameicl.engine.checkpoint import Checkpoint
from ameicl.engine.encoding import Encoder
from ameicl.engine.job import length, unpack
from ameicl.errors import EngineError

_PROMPTS_PER_REQUEST = 128  # the server takes 1,024; fewer keep a retry cheap
_NO_CACHE = 1 << 30  # a block that no prompt fills


class VLLMServerEngine(NextTokenEngine):
    batch_tokens = 1 << 16

    def __init__(
        self, connection: Connection, card: dict[str, Any], checkpoint: Checkpoint
    ) -> None:
        """`card` is the model's entry in /v1/models; `checkpoint` supplies the tokenizer."""
        self._connection = connection
        self._model = card["id"]
        self.info = checkpoint.info("server", card.get("max_model_len"))
        self.encoder = Encoder(checkpoint.tokenizer)
        self.name = f"vllm server at {connection.url}"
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

    def _ask(self, requests: list[Request]) -> Answers:
        by_tokens: dict[tuple[int, ...], list[int]] = {}
        for index, (_, tokens) in enumerate(requests):
            by_tokens.setdefault(tokens, []).append(index)
        batches = sorted(
            indices[start : start + _PROMPTS_PER_REQUEST]
            for indices in by_tokens.values()
            for start in range(0, len(indices), _PROMPTS_PER_REQUEST)
        )
        bodies = (
            {
                "model": self._model,
                "prompt": [unpack(requests[i][0]) for i in batch],
                "max_tokens": 1,
                "temperature": 0,
                "logprobs": 1,
                "logprob_token_ids": requests[batch[0]][1],
                "return_tokens_as_token_ids": True,
            }
            for batch in batches
        )
        before = self._counts()
        replies = self._connection.post_all("/v1/completions", bodies)
        queried, hits = (now - then for now, then in zip(self._counts(), before, strict=True))
        logprobs: list[dict[int, float]] = [{} for _ in requests]
        for batch, reply in zip(batches, replies, strict=True):
            for choice in reply["choices"]:
                found = choice["logprobs"]["top_logprobs"][0]
                logprobs[batch[choice["index"]]] = {
                    int(name.removeprefix("token_id:")): value for name, value in found.items()
                }
        if any(not got.keys() >= set(r[1]) for got, r in zip(logprobs, requests, strict=True)):
            raise EngineError(f"{self._connection.url} ignores logprob_token_ids; use vLLM 0.32+")
        # The counters cover all of the server's clients, so they are ours only if they add up.
        alone = queried == sum(length(ids) for ids, _ in requests)
        return Answers(logprobs, hits if alone else self._expected_hits(requests))

    def close(self) -> None:
        self._connection.close()
