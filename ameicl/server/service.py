"""What every endpoint needs: the engine, its queue, the limits and the metrics."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ameicl.engine.job import Ids, Job, Readings, pack
from ameicl.engine.prefix_map import PrefixMap
from ameicl.engine.tokens import TokenEngine
from ameicl.errors import InputError
from ameicl.server.batcher import Batcher
from ameicl.server.bodies import SMALL_BODY
from ameicl.server.limits import Limits, Refused

T = TypeVar("T")
_ECHO_CACHE_TOKENS = 1 << 20


class Metrics:
    def __init__(self) -> None:
        self.registry = r = CollectorRegistry()
        ProcessCollector(registry=r)
        self.requests = Counter(
            "ameicl_requests", "Requests answered", ["path", "status"], registry=r
        )
        self.seconds = Histogram("ameicl_request_seconds", "Time to answer", ["path"], registry=r)
        self.queued = Gauge("ameicl_queued_requests", "Accepted and not yet answered", registry=r)
        self.batches = Counter("ameicl_batches", "Jobs given to the engine", registry=r)
        self.tokens = Counter("ameicl_tokens", "Prompt tokens", ["source"], registry=r)

    def count_batch(self, readings: Readings) -> None:
        self.batches.inc()
        self.tokens.labels("computed").inc(readings.computed_tokens)
        self.tokens.labels("cached").inc(readings.cached_tokens)


class Service:
    def __init__(self, engine: TokenEngine, limits: Limits) -> None:
        self.engine = engine
        self.encoder = engine.encoder
        self.limits = limits
        self.metrics = Metrics()
        self.batcher = Batcher(engine, self.metrics.count_batch)
        self.echoes: PrefixMap[Any] = PrefixMap(_ECHO_CACHE_TOKENS)
        probe = self.encoder.tokenizer("a", return_special_tokens_mask=True)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        self._opening = pack(ids[: added.index(0)])
        self._closing = pack(ids[len(ids) - added[::-1].index(0) :])

    def framed(self, ids: Ids) -> Ids:
        """With all that the tokenizer adds to a text, even if it starts with such a token."""
        return self._opening + ids + self._closing

    def foreign_ids(self, piece: str | Sequence[int], add_special_tokens: bool = False) -> Ids:
        """A prompt as vLLM and SGLang read it: a special token's spelling is that token."""
        if not isinstance(piece, str):
            return self.ids(piece)
        self.check_texts([piece])
        ids = self.encoder.encode(self.encoder.mark_special(piece))
        return self.framed(ids) if add_special_tokens else ids

    async def prepare(self, request: Request, work: Callable[[], T]) -> T:
        """Tokenise a large request in a thread, so that the server keeps answering."""
        small = len(await request.body()) < SMALL_BODY
        return work() if small else await asyncio.to_thread(work)

    def admit(self, tokens: int, scores: int) -> None:
        """Call before building a job of this size."""
        for count, limit, what in (
            (scores, self.limits.request_scores, "scores"),
            (tokens, self.limits.request_tokens, "tokens"),
        ):
            if count > limit:
                raise Refused(
                    413, f"the request comes to {count:,} {what}, and the limit is {limit:,}"
                )

    def ids(self, tokens: Sequence[int]) -> Ids:
        if tokens and max(tokens) >= self.engine.info.vocab:
            raise InputError(
                f"token id {max(tokens)} is beyond the vocabulary of {self.engine.info.vocab}"
            )
        return pack(tokens)

    def check_texts(self, texts: Iterable[str]) -> None:
        """Refuse, without tokenising it, a text that cannot fit whatever its tokens are."""
        longest = max(map(len, texts), default=0)
        if longest > self.engine.info.context * self.encoder.longest_token:
            raise InputError(
                f"a text of {longest:,} characters cannot fit the context window of "
                f"{self.engine.info.context} tokens"
            )

    async def run(self, job: Job) -> Readings:
        if len(job) < 1024:
            self.engine.check(job)
        else:
            await asyncio.to_thread(self.engine.check, job)
        return await self.batcher.run(job)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
